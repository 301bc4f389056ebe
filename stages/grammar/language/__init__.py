"""Grammars as terms: read from patterns and EBNF, and printed for either backend."""
