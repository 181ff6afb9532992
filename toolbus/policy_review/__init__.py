"""Finding, before any call is made, the parts of a policy file that cannot work."""
