"""Turning a Python function into a tool."""
