"""The bridge: speaks HTTP to browsers and trusts nothing they send."""
