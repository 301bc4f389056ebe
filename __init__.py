"""Headrace: LLM inference as a stream pipeline over NATS."""
