"""The artifact store: keeps bytes, and checks who reads them."""
