"""Release 1's names for `output_format`, kept for programs that build an `Engine`."""

from .output_format import OutputFormat as Dialect
from .output_format import resolve_output_format as resolve_dialect

__all__ = ["Dialect", "resolve_dialect"]
