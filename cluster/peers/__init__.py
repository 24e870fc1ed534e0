"""Finding, trusting and calling other nodes."""
