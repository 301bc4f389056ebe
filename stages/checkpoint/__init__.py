"""A model's files, on disk or on the hub, as safetensors or GGUF. Nothing here imports torch."""

from .checkpoint import Checkpoint

__all__ = ["Checkpoint"]
