"""Decides which tokens a request may take next, from its grammar and its reasoning format."""
