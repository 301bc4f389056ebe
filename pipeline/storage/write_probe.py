"""Finds out whether the broker can still write. With a full disk it goes on answering reads, and so looks healthy."""

import logging
import re
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import anyio

from ..broker.connection import ApiError, Unavailable
from ..broker.layout import Streams
from ..broker.stream import RESTART_ADVICE, Stream

log = logging.getLogger(__name__)

_INTERVAL_S = 5.0
_INTERVAL_WHILE_FAILING_S = 1.0
# More than a disk block, so that it cannot fit in what a file has already been given.
_PROBE = bytes(5000)
_WRITE_ERROR = re.compile(r"no space left|quota exceeded|file too large|read-only file system|input/output error")


class WriteProbe:
    def __init__(self, streams: Streams) -> None:
        self._streams, self._connection = streams, streams.connection
        self.fault: str | None = None
        """What is wrong and what to do. It is set after two failures in a row, since an election causes one."""

    async def serve(self) -> None:
        found = None
        while True:
            await anyio.sleep(_INTERVAL_WHILE_FAILING_S if found else _INTERVAL_S)
            previous, found = found, await self.check() if self._connection.connected else None
            if previous and found and not self.fault:
                log.error("%s", found)
            self.fault = found if previous else None

    async def check(self) -> str | None:
        for stream in self._streams.by_kind.values():
            # After a failed write, a current broker ignores that stream's writes, and gives the cause only to a delete.
            delete_nothing = self._connection.api(f"STREAM.MSG.DELETE.{stream.name}", {"seq": 0})
            if fault := await self._try(stream, delete_nothing):
                return fault
        jobs = self._streams.jobs
        return await self._try(jobs, jobs.publish(self._connection.subjects.write_probe, _PROBE))

    async def _try(self, stream: Stream, call: Awaitable[dict[str, Any]]) -> str | None:
        try:
            if seq := (await call).get("seq"):
                with suppress(ApiError):
                    await stream.delete(seq)
        except Unavailable:
            return f"The broker does not serve {stream.name}: {RESTART_ADVICE}."
        except ApiError as error:
            if _WRITE_ERROR.search(str(error)):
                return f"The broker cannot write to {stream.name}: {RESTART_ADVICE}."
        return None
