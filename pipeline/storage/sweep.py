"""Reads a stream once from its oldest message, and offers each request's messages for deletion after its last one.

Invariant: a request's last message is deleted only when its others are gone. So until a subject is empty its last
sequence never goes back, and a writer that was fenced stays fenced.
"""

import heapq
import itertools
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field

import anyio

from ..broker.pager import Pager
from ..broker.room import MESSAGE_OVERHEAD_BYTES
from ..broker.stream import Stored, Stream

# Beyond this many, the oldest unfinished requests are forgotten, and read again by their subject when they end.
_MAX_UNFINISHED = 20_000
_MAX_POSTPONED = 4096
_BATCH = 256
_CHECKS_AT_ONCE = 16
_RETRY_DELAYS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60)
_RESTART_INTERVAL_S = 600.0


def size_of(message: Stored) -> int:
    """About what a message takes in its stream. It may have been read without its body."""
    return MESSAGE_OVERHEAD_BYTES + (len(message.data) or int(message.header("Nats-Msg-Size") or 0))


@dataclass(slots=True)
class Group:
    """One request's messages in a stream."""

    subject: str
    is_whole: bool
    seqs: "array[int]" = field(default_factory=lambda: array("Q"))
    size: int = 0
    ended_at: float = 0.0
    tries: int = 0

    @property
    def address(self) -> tuple[str, str]:
        """The tenant and the id."""
        *_, tenant, id = self.subject.split(".")
        return tenant, id


@dataclass(frozen=True)
class Rules:
    is_first: Callable[[Stored], bool]
    is_last: Callable[[Stored], bool]
    may_go: Callable[[Group], Awaitable[bool]]
    """If not, the group is offered again later."""
    is_wanted: Callable[[Stored], bool] = lambda _: True
    """Asked of a request's last message. If not, the request's messages stay."""
    on_message: Callable[[Stored], None] = lambda _: None
    headers_only: bool = False


class Sweep:
    def __init__(self, stream: Stream, rules: Rules) -> None:
        self._stream, self._rules = stream, rules
        self._pager, self._cursor = Pager(stream, headers_only=rules.headers_only), 0
        self._unread: deque[Stored] = deque()
        self._unfinished: OrderedDict[str, Group] = OrderedDict()
        self._postponed: list[tuple[float, int, Group]] = []
        self._restart_at: float | None = None
        self.is_behind = False
        """Whether the last call left work that can be done at once."""

    async def delete_some(self, *, last_seq: int, min_age_s: float, max_bytes: float) -> list[Group]:
        """Delete a batch of the requests that ended first, and return them. `last_seq` is the stream's."""
        if self._cursor > last_seq:
            # The stream was made anew, or a broker lost its end. The sequences that were read may come to name other
            # messages, and deleting one that does not exist yet makes a cluster of 2.9 reset every replica.
            self._start_again()
        if not self._unread and len(self._postponed) < _MAX_POSTPONED:
            await self._read(last_seq)
        batch, size = [], 0
        for group in itertools.islice(self._offers(time.time() - min_age_s), _BATCH):
            batch.append(group)
            if (size := size + group.size) >= max_bytes:
                break
        going = await self._those_that_may_go(batch)
        await self._stream.delete_all(sorted(seq for group in going for seq in group.seqs[:-1]))
        await self._stream.delete_all([group.seqs[-1] for group in going])
        self.is_behind = bool(going) or (self.is_behind and not self._unread and self._cursor < last_seq)
        return going

    def _start_again(self) -> None:
        self._cursor, self._restart_at, self._postponed = 0, None, []
        self._unread.clear()
        self._unfinished.clear()

    async def _read(self, last_seq: int) -> None:
        if self._cursor == last_seq and time.time() >= (self._restart_at or 2**63):
            self._start_again()  # A group was given up, and may be free to go by now.
        if self._cursor < last_seq:
            self._unread += await self._pager.page(self._cursor, last_seq)
            if self._unread:
                self._cursor = self._unread[-1].seq
            elif not await self._stream.next_of_any_subject(self._cursor):
                self._cursor = last_seq
        self.is_behind = bool(self._unread)

    def _offers(self, ended_before: float) -> Iterator[Group]:
        while self._postponed and self._postponed[0][0] <= time.time():
            yield heapq.heappop(self._postponed)[2]
        while self._unread and (stored_at := self._unread[0].stored_at) <= ended_before:
            message = self._unread.popleft()
            self._rules.on_message(message)
            group = self._unfinished.pop(message.subject, None) or Group(message.subject, self._rules.is_first(message))
            group.seqs.append(message.seq)
            group.size, group.ended_at = group.size + size_of(message), stored_at
            if not self._rules.is_last(message):
                self._unfinished[message.subject] = group
                if len(self._unfinished) > _MAX_UNFINISHED:
                    self._unfinished.popitem(last=False)
            elif self._rules.is_wanted(message):
                yield group

    async def _those_that_may_go(self, batch: list[Group]) -> list[Group]:
        going, shared = [], iter(batch)

        async def check() -> None:
            for group in shared:
                if not await self._rules.may_go(group):
                    self._postpone(group)
                    continue
                if not group.is_whole:
                    await self._complete(group)
                going.append(group)

        async with anyio.create_task_group() as tasks:
            for _ in range(min(len(batch), _CHECKS_AT_ONCE)):
                tasks.start_soon(check)
        return going

    def _postpone(self, group: Group) -> None:
        if group.tries < len(_RETRY_DELAYS_S):
            heapq.heappush(self._postponed, (time.time() + _RETRY_DELAYS_S[group.tries], group.seqs[-1], group))
            group.tries += 1
        else:
            self._restart_at = self._restart_at or time.time() + _RESTART_INTERVAL_S

    async def _complete(self, group: Group) -> None:
        earlier = array("Q")
        async with aclosing(self._stream.read(group.subject)) as messages:
            async for stored in messages:
                if stored.seq >= group.seqs[0]:
                    break
                earlier.append(stored.seq)
        group.seqs = earlier + group.seqs
