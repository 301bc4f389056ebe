"""Limits on how many parts a body has. They are checked before the parts are built, or before they are validated.

A body's size alone does not bound its cost: three bytes make an empty object, and a template may take time that grows
with the square of the number of messages.
"""

from typing import Any

from .errors import RequestError

MAX_PARTS = 100_000
"""Objects, arrays and keys together."""
MAX_MESSAGES = 4096
MAX_FIELDS = 256


def check_parts(body: bytes) -> None:
    if _count_parts(body) <= MAX_PARTS:
        return
    # Without its escapes, the body's quotes are exactly the ends of its strings.
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
    if _count_parts(b"".join(pieces[::2])) > MAX_PARTS:
        raise RequestError("too_large", "admission", f"The body has over {MAX_PARTS} objects, arrays and keys.")


def check_counts(fields: dict[str, Any]) -> None:
    if len(fields) > MAX_FIELDS:
        raise RequestError("too_large", "admission", f"The body has over {MAX_FIELDS} fields.")
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_MESSAGES:
        message = f"`messages` has over {MAX_MESSAGES} messages. Leave out the oldest, or join some."
        raise RequestError("too_large", "admission", message, "messages")


def _count_parts(text: bytes) -> int:
    return text.count(b"{") + text.count(b"[") + text.count(b":")
