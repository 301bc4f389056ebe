"""Turns hidden states into tokens."""
