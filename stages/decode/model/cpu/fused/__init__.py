"""Runs a decoder's whole step in one call to the C kernels, as a list of operations that is built from its modules."""
