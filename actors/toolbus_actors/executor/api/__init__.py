"""The requests that the leading executor answers."""
