"""The actors. They share nothing but NATS."""
