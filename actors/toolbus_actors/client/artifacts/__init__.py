"""The client's side of the artifact store."""
