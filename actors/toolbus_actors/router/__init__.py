"""The router: the one door for callers. It checks scope and input."""
