"""Headrace: LLM inference as a stream pipeline over NATS.

The names here, and those of `headrace.parsers`, are the public API.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .pipeline.client import *  # noqa: F403
else:
    # The client is imported on first use, because every stage and each of its children imports this package too.
    def __getattr__(name: str) -> object:
        if name[0].isupper() or name == "__all__":
            from .pipeline import client

            if hasattr(client, name):
                return getattr(client, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
