"""Compile: a constraint becomes a grammar that has been built and tried in a child process, or a failure."""
