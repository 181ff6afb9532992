"""A message bus for the tool calls and model calls of AI agents."""
