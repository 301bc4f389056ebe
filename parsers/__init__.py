"""Tokens in, channel events out. No I/O and no torch."""
