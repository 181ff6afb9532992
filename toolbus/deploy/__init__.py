"""Finding, configuring and running nats-server."""
