"""The records of a request's `tokens` log, which decides who owns the request and how it ends."""

from .base import Value


class TokenLogprobs(Value):
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """(token id, log probability), likeliest first."""
