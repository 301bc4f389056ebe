"""The operator's choices about how a model is run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    max_model_len: int
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dtype: str = "auto"
    """`auto`, `float32`, `float16` or `bfloat16`."""
    quantization: str | None = None
    """`int8` or `int4`: the type to which a 16-bit checkpoint is quantized on loading."""
    compute_dtype: str = "auto"
    """`auto`, the fastest arithmetic within the stated accuracy, or `float32`."""
    kv_cache_bytes: int | None = None
    """By default, a share of the device's free memory."""
    memory_share: float | None = None
    """The share of a GPU's memory to use in all (0.9). On the CPU, the KV cache's share of free memory (0.25)."""
    max_num_seqs: int = 64
    """The most rows in a step."""
    tensor_parallel_size: int = 1
    threads: int | None = None
    """By default, one for each core that the process may use."""
    kernels: bool = True
    """If false, the model runs on torch's operators alone."""
