"""Sets aside a stored message that cannot be parsed, so that it is not tried again for ever."""

import logging
from contextlib import suppress

from ..observability.metrics import SET_ASIDE
from .connection import ApiError, Unavailable
from .stream import PART_BYTES, Stream

log = logging.getLogger(__name__)


async def set_aside(source: Stream, seq: int, subject: str, data: bytes) -> None:
    """Keep a copy in the jobs stream, if that has room, until it ages out. The caller removes the original."""
    copy = source.connection.subjects.set_aside(source.kind, seq)
    # A request's or a cancel's body is a user's text, which a purge could not find there.
    if source.kind in ("work", "timers"):
        with suppress(ApiError, Unavailable):
            await Stream(source.connection, "jobs").publish(copy, data[:PART_BYTES])
    log.error("set aside message %d of %s, on %r: it or its records cannot be parsed", seq, source.name, subject[:300])
    SET_ASIDE.labels(source.kind).inc()
