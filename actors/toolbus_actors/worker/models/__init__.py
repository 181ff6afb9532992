"""Serving a model as one or more capabilities."""
