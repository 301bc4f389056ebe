"""What each stage does to a request. Nothing here knows NATS."""
