"""Tensor parallelism: the decode process is rank 0, and runs every step together with followers that it owns."""
