"""`toolbus demo`: a small shop, and a tour of the bus that checks what it claims."""
