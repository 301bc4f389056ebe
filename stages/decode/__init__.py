"""Decode: jobs become tokens."""
