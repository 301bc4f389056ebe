"""Rebuilds a request's events from its result, for a reader that needs only the answer. No I/O."""

from ...schemas.events import Accepted, Content, Error, Event, Reasoning, ToolCallDelta
from ...schemas.results import Message, Result


def events_of(result: Result) -> list[Event]:
    """They have the same text and ending as the stored ones had, but other boundaries and no logprobs."""
    message, events = result.message or Message(), list[Event]()
    if message.reasoning:
        events.append(Reasoning(text=message.reasoning))
    if message.content:
        events.append(Content(text=message.content))
    for index, call in enumerate(message.tool_calls or ()):
        function = call.function
        events.append(ToolCallDelta(index=index, arguments=function.arguments, call_id=call.id, name=function.name))
    if events or not result.error:
        events.insert(0, Accepted(prompt_tokens=result.usage.prompt_tokens))
    if result.error:
        events.append(Error(**result.error.model_dump()))
    else:
        events.append(result.as_done())
    return [event.model_copy(update={"id": result.id, "seq": seq}) for seq, event in enumerate(events)]
