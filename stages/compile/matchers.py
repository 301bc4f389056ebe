"""Release 1's path to `Matchers`, kept for programs that build an `Engine`."""

from ..grammar.matchers import Matchers

__all__ = ["Matchers"]
