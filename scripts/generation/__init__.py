"""What `scripts/generate` runs."""
