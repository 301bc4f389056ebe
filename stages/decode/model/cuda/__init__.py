"""The model on an NVIDIA GPU. Triton is imported only once its kernels are wanted."""
