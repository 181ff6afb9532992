"""The authorizer: answers allow, ask or deny."""
