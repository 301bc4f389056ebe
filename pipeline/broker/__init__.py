"""Streams, queues and readers on NATS JetStream. No other package imports nats-py."""
