"""`toolbus doctor`: whether a bus can serve calls safely, and what to do if not."""
