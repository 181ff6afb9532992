"""Backing a bus up, and restoring it without running anything twice."""
