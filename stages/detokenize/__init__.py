"""Tokens to events: reasoning, content and tool calls, at a constant cost a token."""

from .detokenizer import Detokenizer

__all__ = ["Detokenizer"]
