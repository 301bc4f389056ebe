"""Compile: a constraint becomes a vetted grammar, or a failure."""
