"""Tokens in, channel events out. No I/O and no torch. A plugin needs the two names below and nothing else."""

from .formats import ReasoningFormat, register

__all__ = ["ReasoningFormat", "register"]
