"""CEL, the language of conditions and amounts in a policy file."""
