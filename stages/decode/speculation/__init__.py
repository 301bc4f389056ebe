"""Speculative decoding: proposes draft tokens, and decides when they are worth verifying."""
