"""What may be deleted of a request that has ended, and in which order.

1. Its log goes once its terminal event is stored. An empty subject fences every earlier writer, and from then on the
   result says that the id is used.
2. Its events may go once its log and its job have, because until then a worker could write the first or the last again.
3. Its result stays, unless it is a refusal: an `overloaded` error without any text.
"""

import re
import time

from ..broker.layout import Streams
from ..broker.stream import Stored
from ..requests.events import REFUSAL_HEADER, is_terminal
from .early_cancels import EarlyCancels
from .sweep import Group, Rules

# Every record and event begins with these fields, and a user's text cannot hold them with their quotes unescaped.
_LOG_START = re.compile(rb'\{"v":\d+,"type":"(early_cancel"|open".*"cancelled":false\}$)', re.DOTALL)
_LOG_END = re.compile(rb'\{"v":\d+,"type":"end"')
_FIRST_EVENT = re.compile(rb'\{"v":\d+,"id":"[\w-]+","type":"\w+","seq":0\b')
# A result this old whose request has no event at all has lost them, and is not waiting for its first.
_SETTLED_S = 60.0


def for_logs(streams: Streams, early_cancels: EarlyCancels) -> Rules:
    async def may_go(log: Group) -> bool:
        if last_event := await streams.out.last(streams.out.subject(*log.address)):
            return is_terminal(last_event.data)
        # Without a result the log is the only copy of the answer, however old it is.
        is_settled = time.time() - log.ended_at >= _SETTLED_S
        return is_settled and bool(await streams.results.last(streams.results.subject(*log.address)))

    return Rules(
        is_first=lambda message: bool(_LOG_START.match(message.data)),
        is_last=lambda message: bool(_LOG_END.match(message.data)),
        may_go=may_go,
        on_message=early_cancels.note,
    )


def for_events(streams: Streams, *, only_refusals: bool) -> Rules:
    async def may_go(events: Group) -> bool:
        log = await streams.tokens.last(streams.tokens.subject(*events.address))
        return not (log or await streams.jobs.last(streams.jobs.subject(*events.address)))

    return Rules(
        is_first=lambda message: bool(_FIRST_EVENT.match(message.data)),
        is_last=lambda message: is_terminal(message.data),
        may_go=may_go,
        is_wanted=_is_refusal if only_refusals else lambda _: True,
    )


def for_refusals(streams: Streams) -> Rules:
    async def may_go(result: Group) -> bool:
        return not await streams.tokens.last(streams.tokens.subject(*result.address))

    return Rules(lambda _: True, lambda _: True, may_go, is_wanted=_is_refusal, headers_only=True)


def _is_refusal(message: Stored) -> bool:
    return message.header(REFUSAL_HEADER) is not None
