"""Layers that carry a state from token to token, in place of keys and values."""
