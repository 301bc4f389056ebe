"""The one subpackage that knows NATS."""
