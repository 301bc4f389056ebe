"""The OpenAI-compatible HTTP gateway. It is a client of the stages, and needs no model files. Start at `worker`."""
