"""Detokenize: tokens become events and a checked result."""
