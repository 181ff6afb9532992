"""Thin leaves that join other libraries to the bus. Each needs its own extra."""
