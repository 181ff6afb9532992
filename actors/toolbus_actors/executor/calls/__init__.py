"""Unfinished calls: their queues, lanes and timers, and the callers who wait for them."""
