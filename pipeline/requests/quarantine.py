"""Finds a poison request: one that keeps crashing admission or detokenize, and takes other requests down with it.

Invariant: a quarantined step runs alone, between the storing of a marker and its deletion. So a marker that a later
delivery finds proves that this very step crashed a worker. Decode applies the same limits to the claims in the request
log. These two stages cannot count there, because an append would fence the decode worker out.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from ...schemas.errors import POISON_MESSAGE, RequestError, Stage
from ...schemas.work import QuarantineMarker
from ..broker.connection import ApiError, retry_until_available
from ..broker.stream import Stream
from .state import CRASHES_ALONE_TO_POISON, CRASHES_TO_QUARANTINE


class Quarantine:
    def __init__(self, jobs: Stream, stage: Stage) -> None:
        self._jobs, self._stage = jobs, stage
        self._lock = anyio.Lock(fast_acquire=True)

    async def wait_until_empty(self) -> None:
        """Wait while a quarantined step runs, so that a crash is never blamed on the wrong request."""
        if self._lock.locked():
            async with self._lock:
                pass

    @asynccontextmanager
    async def around(self, step: str, run: str, attempt: int) -> AsyncIterator[None]:
        """Guard a step. Each earlier delivery counts as a crash. Raises `RequestError` for a poison request."""
        if attempt - 1 < CRASHES_TO_QUARANTINE:
            await self.wait_until_empty()
            yield
            return
        subject = self._jobs.connection.subjects.quarantine_marker(run, self._stage, step)
        async with self._lock:
            found = await self._jobs.last(subject)
            crashes = QuarantineMarker.model_validate_json(found.data).deaths + 1 if found else 0
            if crashes >= CRASHES_ALONE_TO_POISON:
                raise RequestError("internal", self._stage, POISON_MESSAGE)
            marker = QuarantineMarker(deaths=crashes).encode()
            with suppress(ApiError):  # If the stream is full, go on: only finishing requests makes room in it.
                await retry_until_available(lambda: self._jobs.publish(subject, marker))
            try:
                yield
            finally:
                with anyio.move_on_after(1, shield=True) as before_an_exit:
                    await self._jobs.delete_subject(subject)
                if before_an_exit.cancelled_caught:  # A marker that outlasted a broker's outage would count as a crash.
                    await self._jobs.delete_subject(subject)
