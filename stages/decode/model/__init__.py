"""The model under the engine: transformers' definitions, run as one packed batch over a paged key/value cache."""

from .load import load_model
from .options import ModelOptions

__all__ = ["ModelOptions", "load_model"]
