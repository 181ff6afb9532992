"""`toolbus demo --web`: a shop assistant in the browser."""
