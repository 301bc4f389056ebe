"""Reads a model from GGUF files, without torch."""

from .model import GgufModel
from .tensors import GgufTensor

__all__ = ["GgufModel", "GgufTensor"]
