"""Finds the request that keeps killing admission or detokenize, among all those that die with it.

A request that has been delivered often is a suspect. Its risky step runs while no other does, between the writing of a
mark and its removal, so a mark that is still there means that this very step killed a worker. Decode, whose steps run
whole batches, keeps such a count in the `tokens` log instead.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from ...schemas.errors import RequestError, Stage
from ...schemas.work import Trial
from ..broker.connection import ApiError, retry_until_available
from ..broker.stream import Stream
from .history import DEATHS_TO_SUSPECT, LONE_DEATHS_TO_CONDEMN
from .log import kills_workers


class Quarantine:
    def __init__(self, jobs: Stream, stage: Stage) -> None:
        self._jobs, self._stage = jobs, stage
        self._floor = anyio.Lock(fast_acquire=True)

    async def stand_back(self) -> None:
        """Wait out a trial, so that a death is never laid to the wrong request."""
        if self._floor.locked():
            async with self._floor:
                pass

    @asynccontextmanager
    async def around(self, step: str, run: str, attempt: int) -> AsyncIterator[None]:
        """Raises `RequestError`, and does not enter, once the step has killed often enough."""
        if attempt <= DEATHS_TO_SUSPECT:
            await self.stand_back()
            yield
            return
        subject = self._jobs.connection.subjects.of("job", "trial", run, self._stage, step)
        async with self._floor:
            mark = await self._jobs.last(subject)
            deaths = Trial.model_validate_json(mark.data).deaths + 1 if mark else 0
            if deaths >= LONE_DEATHS_TO_CONDEMN:
                raise RequestError("internal", self._stage, kills_workers(self._stage).message)
            with suppress(ApiError):  # No waiting for room: it is our own work that makes room in this stream.
                await retry_until_available(lambda: self._jobs.connection.call(subject, Trial(deaths=deaths).encode()))
            try:
                yield
            finally:
                with anyio.move_on_after(1, shield=True):
                    await self._jobs.delete_subject(subject)
