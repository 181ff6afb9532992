"""JSON Schema: checking a schema, checking a value against one, and filling in defaults."""
