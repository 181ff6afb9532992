"""Reading stored events, and delivering them to durable handlers."""
