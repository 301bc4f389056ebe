"""The CPU backend: packed weights and C kernels, or torch's operators where the kernels cannot be built."""
