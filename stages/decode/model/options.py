"""The operator's choices about how a model is run."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    max_model_len: int
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    dtype: str = "auto"
    """`auto`, `float32`, `float16` or `bfloat16`."""
    kv_cache_bytes: int | None = None
    """By default, a share of the device's free memory."""
    threads: int | None = None
    """By default, one for each core that the process may use."""
    kernels: bool = True
    """Off, the model runs on torch's operators alone."""
