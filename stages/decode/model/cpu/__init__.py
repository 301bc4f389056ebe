"""The CPU backend: weights as stored, float32 arithmetic, and C kernels where they can be built."""
