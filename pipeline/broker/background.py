"""Keeps a stage's background tasks going. An error that ended one would end the stage, with every request it holds."""

import logging
import math
from collections.abc import Awaitable, Callable

import anyio

from ...schemas.errors import SetupError, leaves_of
from .connection import ApiError
from .layout import NO_STREAM

log = logging.getLogger(__name__)

_PAUSE_S = 1.0
_FAILURES_TO_EXIT = 5
_COUNTED_S = 60.0


async def keep_running(task: Callable[[], Awaitable[None]], what: str, failures_to_exit: float = math.inf) -> None:
    """Run the task until it returns, and start it again after an error. `what` names its work in the log."""
    failed_at: list[float] = []
    while True:
        try:
            return await task()
        except Exception as error:
            now = anyio.current_time()
            failed_at = [*(at for at in failed_at if now - at < _COUNTED_S), now]
            if len(failed_at) >= failures_to_exit or any(map(_ends_the_stage, leaves_of(error))):
                raise
            log.exception("%s failed, and starts again", what)
        await anyio.sleep(_PAUSE_S)


async def keep_running_or_exit(task: Callable[[], Awaitable[None]], what: str) -> None:
    """For a task that serving depends on. While it keeps failing, the stage must not go on and pass for healthy."""
    await keep_running(task, what, _FAILURES_TO_EXIT)


def _ends_the_stage(error: BaseException) -> bool:
    """Only the operator can mend a wrong set-up, and only a stage that is starting creates a missing stream."""
    return isinstance(error, SetupError) or (isinstance(error, ApiError) and error.code == NO_STREAM)
