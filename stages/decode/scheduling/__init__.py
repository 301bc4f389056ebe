"""Chooses the rows of each step, and gives them KV cache pages."""
