"""Keeps the streams from filling: what is deleted when, and which tenant holds how much."""
