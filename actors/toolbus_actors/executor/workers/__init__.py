"""The live copies of workers: what they serve, what they are given, and what they report."""
