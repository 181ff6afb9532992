"""What every actor stands on: the NATS link, credentials and settings."""
