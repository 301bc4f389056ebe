"""`headrace tail`."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import click

from ...schemas.events import Accepted, Content, Done, Error, Event, Reasoning, ReasoningEnd, ToolCallDelta
from ..client import EventsExpired, Handle
from ..client.from_result import events_of
from .common import printable
from .display import explain, show_request, write, write_json
from .session import STALL_NOTICE_S, Session, name_option, note, run_connected, tenant_flags


@click.command()
@click.argument("id", required=False, callback=name_option)
@click.option("--replay", is_flag=True, help="Begin with all that the tenant has stored, and not from now.")
@click.option("--results", is_flag=True, help="Print results, one JSON object a line, in place of events.")
@click.option("--json", "as_json", is_flag=True, help="Print the events, one JSON object a line.")
@click.option("--wait", is_flag=True, help="Wait for an ID of which the broker has nothing yet.")
@tenant_flags
def tail(id: str | None, replay: bool, wait: bool, results: bool, as_json: bool, **flags: Any) -> None:
    """Follow one request from its first event to its last, or without ID a whole tenant."""

    async def main(session: Session) -> None:
        client = session.client
        if id and results:
            write_json(await client.attach(id, wait=wait).result(check=False))
        elif id:
            await show_request(_events_with_notice(client.attach(id, wait=wait)), as_json=as_json)
        elif results:
            async for result in client.follow_results(replay=replay):
                write_json(result)
        else:
            async for event in client.follow(replay=replay):
                (write_json if as_json else _write_line)(event)

    run_connected(flags, main)


async def _events_with_notice(handle: Handle) -> AsyncIterator[Event]:
    """The events, with a notice if none comes soon: a wrong id or tenant would otherwise look like a slow request."""
    message = f"the tenant {handle.tenant} has no events for {handle.id} yet; waiting for them"
    notice = asyncio.get_running_loop().call_later(STALL_NOTICE_S, note, message)
    try:
        async for event in handle.events():
            notice.cancel()
            yield event
    except EventsExpired as error:
        if error.result is None:
            raise
        note(f"{error}, and follows")
        for event in events_of(error.result):
            yield event
    finally:
        notice.cancel()


def _write_line(event: Event) -> None:
    write(printable(f"{event.id} {event.seq} {event.type} {_detail(event)}").replace("\n", "\\n") + "\n")


def _detail(event: Event) -> str:
    match event:
        case Accepted():
            return f"{event.prompt_tokens} prompt tokens"
        case Reasoning() | Content():
            return json.dumps(event.text, ensure_ascii=False)
        case ReasoningEnd():
            return f"{event.cause}, {event.reasoning_tokens} tokens"
        case ToolCallDelta():
            return f"{event.name or ''}[{event.index}] {json.dumps(event.arguments, ensure_ascii=False)}"
        case Done():
            return f"{event.finish_reason}, {event.usage.completion_tokens} tokens"
        case Error():
            return explain(event)
        case _:
            return ""
