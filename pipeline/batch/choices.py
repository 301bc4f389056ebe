"""Runs all the choices of one call to their ends, for a line of a batch."""

from ...schemas.errors import Failure, failure
from ...schemas.events import Done, Error, Event
from ..api.openai.parser import Call
from ..client import Client, Handle, RequestFailed

CANCELLED = Failure(code="cancelled", stage="decode", message="The request was cancelled.", retryable=True)
"""A cancel was deliberate, so the run that meets it does not retry the line."""
EXPIRED = failure("internal", "detokenize", "The answer expired before the batch could collect it.")


async def run_choices(client: Client, call: Call, *, fresh: bool) -> tuple[list[Handle], list[list[Event]]]:
    """Each choice's events. If one fails, the later ones are cancelled, and this raises `RequestFailed`."""
    handles: list[Handle] = []
    try:
        for choice in call.choices:
            handles.append(await client.submit(call.request_body(choice), id=call.request_id(choice), fresh=fresh))
    except RequestFailed:
        for handle in handles:
            await handle.cancel()
        raise
    choices = []
    for number, handle in enumerate(handles):
        reading = handle._events_or_result(result_will_do=not call.logprobs)
        choices.append(events := [event async for event in reading])
        match events[-1]:
            case Error() as error:
                why = Failure.model_validate(error.model_dump())
            case Done(finish_reason="cancelled"):
                why = CANCELLED
            case _:
                continue
        for other in handles[number + 1 :]:
            await other.cancel()
        raise RequestFailed(why, await handle._result_so_far() if why.retryable else None)
    return handles, choices
