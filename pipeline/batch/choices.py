"""Runs all the choices of one call to their ends, for a line of a batch."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from ...schemas.errors import Failure, failure
from ...schemas.events import Done, Error, Event
from ..api.openai.parser import Call
from ..client import Client, Handle, RequestFailed

CANCELLED = Failure(code="cancelled", stage="decode", message="The request was cancelled.", retryable=True)
"""A cancel was deliberate, so the run that meets it does not retry the line."""
EXPIRED = failure("internal", "detokenize", "The answer expired before the batch could collect it.")


async def run_choices(
    client: Client,
    call: Call,
    take: Callable[[int, Event], Awaitable[None]],
    *,
    fresh: bool,
    pause: Callable[[], Awaitable[None]] | None = None,
) -> list[Handle]:
    """Gives `take` each choice's events, and awaits `pause` after each.

    If a choice fails, the later ones are cancelled, and this raises `RequestFailed`.
    """
    handles: list[Handle] = []
    try:
        for choice in call.choices:
            handles.append(await client.submit(call.request_body(choice), id=call.request_id(choice), fresh=fresh))
    except RequestFailed:
        for handle in handles:
            await handle.cancel()
        raise
    for number, handle in enumerate(handles):
        if not (why := await _follow(handle, call, partial(take, number), pause)):
            continue
        for other in handles[number + 1 :]:
            await other.cancel()
        raise RequestFailed(why, await handle._result_so_far() if why.retryable else None)
    return handles


async def _follow(
    handle: Handle, call: Call, take: Callable[[Event], Awaitable[None]], pause: Callable[[], Awaitable[None]] | None
) -> Failure | None:
    async with aclosing(handle._events_or_result(result_will_do=not call.logprobs)) as events:
        async for event in events:
            match event:
                case Error():
                    return Failure.model_validate(event.model_dump())
                case Done(finish_reason="cancelled"):
                    return CANCELLED
            await take(event)
            if isinstance(event, Done):
                break
            del event  # With logprobs it is large, and the pause may be long.
            if pause:
                await pause()
    return None
