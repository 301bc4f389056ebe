"""The quantized formats of safetensors checkpoints. Each module turns one layer's tensors into a `StoredMatrix`."""
