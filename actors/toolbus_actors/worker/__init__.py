"""The worker: runs tools and event handlers."""
