"""Reading and writing one JetStream stream. Unless it says otherwise, a call retries while the broker is down.

Invariant: of all appends that name the same last sequence, at most one is stored, so a retry never stores a copy.
"""

import base64
import logging
import math
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import anyio

from ...schemas.subjects import StreamKind
from .connection import ApiError, Connection, Unavailable, retry_until_available
from .ephemeral import MAX_PULL, MAX_PULL_BYTES, PullConsumer
from .room import NoRoom, Room
from .stored import Stored as Stored

log = logging.getLogger(__name__)
T = TypeVar("T")

PART_BYTES = 512 * 1024
NO_MESSAGE = 10037
_NO_SEQUENCE = 10043
_DELETE_FAILED = 10057
_NOT_LAST = 10071
_WRONG_LAST_SEQUENCE = frozenset({_NOT_LAST, 10164})
_EXPECTED_LAST = "Nats-Expected-Last-Subject-Sequence"
# A stream, an account or a disk is full. A cluster of 2.9 gives no code when it cannot write its own log.
_FULL = frozenset({0, 10002, 10023, 10077})
# A bulk read needs a consumer, which in a cluster costs as much as dozens of single reads.
_SINGLE_READS = 32
# A page this short is read singly, because nats-server 2.9.10 never frees a consumer, and some callers poll.
_SHORT_PAGE = 256
_SINGLE_READS_BYTES = 2**20
_DELETES_AT_ONCE = 128
_SILENCE_TO_LOG_S = 15.0
RESTART_ADVICE = "if its disk is or was full, free some space and restart nats-server"


class Conflict(Exception):
    """A compare-and-set failed. `tail` is the subject's last message now, or None if it has none."""

    def __init__(self, tail: Stored | None) -> None:
        self.tail = tail


class Stream:
    def __init__(self, connection: Connection, kind: StreamKind) -> None:
        self.connection, self.kind = connection, kind
        self.name = connection.subjects.stream(kind)
        self.room = Room(self.info)
        self._complained_at = -math.inf

    def subject(self, *tokens: str | int) -> str:
        return self.connection.subjects.stored(self.kind, *tokens)

    async def publish(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> dict[str, Any]:
        """One attempt to store a message. Returns the receipt, or raises `Unavailable` or `ApiError`."""
        if self.connection.is_to_old_cluster:
            headers = await self._for_an_old_cluster(subject, headers or {})
        return await self.connection.call(subject, data, headers=headers)

    async def add(self, subject: str, data: bytes, headers: dict[str, str] | None = None) -> int:
        """Store a message at least once, and return its sequence. If the stream is full, wait for room."""
        return int((await self._store(subject, data, headers, math.inf))["seq"])

    async def append(
        self, subject: str, data: bytes, *, after: int, headers: dict[str, str] | None = None, wait_s: float = math.inf
    ) -> int:
        """Store a message exactly once if the subject's last sequence is `after` (0: empty), or raise `Conflict`.

        Raises `NoRoom` if the stream stays at its size limit for `wait_s`.
        """
        headers = {_EXPECTED_LAST: str(after), **(headers or {})}
        while True:
            try:
                receipt = await self._store(subject, data, headers, wait_s)
                if not receipt.get("duplicate"):
                    return int(receipt["seq"])
            except ApiError as error:
                if error.code not in _WRONG_LAST_SEQUENCE:
                    raise
            tail = await self.last(subject)
            if (tail.seq if tail else 0) == after:
                await anyio.sleep(0.01)  # A cluster also refuses while another write is not yet committed.
            elif tail and tail.seq > after and tail.data == data:
                return tail.seq  # The write was stored, and its receipt was lost.
            else:
                raise Conflict(tail)

    async def last(self, subject: str) -> Stored | None:
        return await self._get({"last_by_subj": subject})

    async def next(self, subject: str, after: int = 0) -> Stored | None:
        return await self._get({"next_by_subj": subject, "seq": after + 1})

    async def next_of_any_subject(self, after: int) -> Stored | None:
        return await self.next(self.subject(">"), after)

    async def read(self, subject: str, after: int = 0, *, max_bytes: int = MAX_PULL_BYTES) -> AsyncGenerator[Stored]:
        """The subject's messages after a sequence, of which it fetches up to `max_bytes` ahead.

        The last read asks the leader, since a replica may lag behind.
        """
        singles = 0
        while stored := await self.next(subject, after):
            yield stored
            after, singles = stored.seq, singles + 1
            if singles >= _SINGLE_READS:
                batch = await self._bulk_read(subject, after, False, max_bytes, MAX_PULL)
                for stored in batch:
                    yield stored
                after, singles = (batch[-1].seq, singles) if batch else (after, 0)

    async def delete(self, seq: int) -> bool:
        """Says whether this call was the one that deleted the message."""
        is_repeat = False

        async def delete_once() -> bool:
            nonlocal is_repeat
            if is_repeat:
                await self._check_reach(seq)
            is_repeat = True
            await self.connection.api(f"STREAM.MSG.DELETE.{self.name}", {"seq": seq, "no_erase": True})
            return True

        try:
            return await self._retry(delete_once)
        except ApiError as error:
            if error.code not in (_NO_SEQUENCE, _DELETE_FAILED):
                raise
            return False

    async def delete_all(self, seqs: Sequence[int]) -> None:
        """Delete messages, and return only when the broker has said of each that it is gone. May raise `ApiError`.

        A purge would take one call. But on nats-server 2.9 a purge by subject frees no disk and makes other consumers
        skip messages, and a purge by sequence never frees the subjects' memory.
        """
        subject = f"$JS.API.STREAM.MSG.DELETE.{self.name}"
        for start in range(0, len(seqs), _DELETES_AT_ONCE):
            left = list(seqs[start : start + _DELETES_AT_ONCE])

            async def delete_rest(left: list[int] = left) -> None:
                errors = await self.connection.call_many(subject, [b'{"seq":%d,"no_erase":true}' % seq for seq in left])
                left[:] = [seq for seq, error in zip(left, errors, strict=True) if not _says_gone(error)]
                if left:
                    await self._check_reach(max(left))
                    raise Unavailable("some messages were not deleted")

            await self._retry(delete_rest)

    async def delete_subject(self, subject: str, after: int = 0) -> list[Stored]:
        """Delete a subject's messages and return them. For a few, this is cheaper than a purge, which scans."""
        deleted: list[Stored] = []
        tail = await self.last(subject)
        # Oldest first: nats-server 2.9 no longer finds a subject's last message once a later one has been deleted.
        while tail and after < tail.seq and (stored := await self.next(subject, after)):
            await self.delete(stored.seq)
            deleted.append(stored)
            after = stored.seq
        return deleted

    async def purge(self, subject: str, *, before: int | None = None) -> int:
        limit = {} if before is None else {"seq": before}
        return int((await self.api("PURGE", {"filter": subject, **limit}, timeout=60))["purged"])

    async def info(self) -> dict[str, Any]:
        return await self.api("INFO")

    async def counts(self, subjects: str, *, timeout: float = 3) -> dict[str, int]:
        """How many messages each matching subject holds. A call that a dying leader drops takes the whole `timeout`."""
        found: dict[str, int] = {}
        offset = 0
        while True:
            page = await self.api("INFO", {"subjects_filter": subjects, "offset": offset}, timeout=timeout)
            listed = page["state"].get("subjects") or {}
            found |= listed
            offset += len(listed)
            if not listed or offset >= page.get("total", 0):
                return found

    async def put_parts(self, subject: str, data: bytes) -> tuple[int, ...]:
        """Store bytes of any size, in pieces that fit a message. Raises `NoRoom`."""
        await self.room.take(len(data), held=len(data))
        return tuple([await self.add(subject, data[at : at + PART_BYTES]) for at in range(0, len(data), PART_BYTES)])

    async def get_parts(self, subject: str, seqs: Sequence[int]) -> bytes | None:
        pieces = []
        for seq in seqs:
            stored = await self._get({"seq": seq})
            if stored is None or stored.subject != subject:
                return None
            pieces.append(stored.data)
        return b"".join(pieces)

    async def api(self, verb: str, body: dict[str, Any] | None = None, timeout: float = 3) -> dict[str, Any]:
        return await self._retry(lambda: self.connection.api(f"STREAM.{verb}.{self.name}", body, timeout=timeout))

    async def _retry(self, call: Callable[[], Awaitable[T]]) -> T:
        try:
            return await call()
        except Unavailable:
            silent_since = anyio.current_time()

        async def call_or_complain() -> T:
            nonlocal silent_since
            if not self.connection.connected:
                silent_since = anyio.current_time()
            elif anyio.current_time() - silent_since > _SILENCE_TO_LOG_S:
                self._complain("the broker is connected, but does not serve %s; %s", RESTART_ADVICE)
            return await call()

        return await retry_until_available(call_or_complain)

    async def _store(self, subject: str, data: bytes, headers: dict[str, str] | None, wait_s: float) -> dict[str, Any]:
        while True:
            try:
                return await self._retry(lambda: self.publish(subject, data, headers))
            except ApiError as error:
                if error.code not in _FULL:
                    raise
                if "maximum bytes" not in str(error):
                    self._complain("the broker cannot write to %s: %s", f"{error}; {RESTART_ADVICE}")
                elif (wait_s := wait_s - 0.25) < 0:
                    raise NoRoom from None
                else:
                    self._complain("%s is full; %s", "raise --storage-size with `headrace init`")
                await anyio.sleep(0.25)

    async def _for_an_old_cluster(self, subject: str, headers: dict[str, str]) -> dict[str, str]:
        """The headers of one attempt to write to a cluster older than 2.11.

        For each write that it replicated and then refused, a replica that restarts applies one of the newest writes a
        second time. If that is stored, the replica numbers all later messages differently, and deletes the wrong ones.
        So a write that is sure to be refused is not sent, and each write gets an id, by which a repeat is refused.
        """
        after = int(headers.get(_EXPECTED_LAST, -1))
        if after == 0 and await self.last(subject):  # The leader checks every other sequence before it replicates.
            raise ApiError(_NOT_LAST, "the subject is not empty")
        # The leader compares with what is committed, so two appends in flight both pass. A shared id stops the second.
        return {"Nats-Msg-Id": f"{self.name}.{after}" if after > 0 else secrets.token_hex(8)} | headers

    async def _check_reach(self, seq: int) -> None:
        """Stops the repeats of a delete past the end, for which a cluster of 2.9 resets the stream and is silent."""
        info = await self.info()
        if "cluster" in info and not info["cluster"].get("leader"):
            raise Unavailable("a replica answered, and it may lag")
        if seq > info["state"]["last_seq"]:
            raise ApiError(_NO_SEQUENCE, f"{self.name} ends before message {seq}")

    def _complain(self, message: str, detail: str) -> None:
        if anyio.current_time() - self._complained_at > 60:
            self._complained_at = anyio.current_time()
            log.error(message, self.name, detail)

    async def _get(self, which: dict[str, Any]) -> Stored | None:
        try:
            found = (await self.api("MSG.GET", which))["message"]
        except ApiError as error:
            if error.code != NO_MESSAGE:
                raise
            return None
        data, headers = (base64.b64decode(found.get(name, "")) for name in ("data", "hdrs"))
        return Stored(found["seq"], found["subject"], data, datetime.fromisoformat(found["time"]).timestamp(), headers)

    async def page(
        self,
        subject: str,
        after: int,
        *,
        headers_only: bool = False,
        max_bytes: int = MAX_PULL_BYTES,
        limit: int = MAX_PULL,
    ) -> list[Stored]:
        """The next messages without a gap, or fewer if the broker fails. With `headers_only`, some may lack a body."""
        batch, size, singles = list[Stored](), 0, limit if limit <= _SHORT_PAGE else _SINGLE_READS
        while len(batch) < singles and size < min(max_bytes, _SINGLE_READS_BYTES):
            if not (stored := await self.next(subject, after)):
                return batch
            batch.append(stored)
            after, size = stored.seq, size + len(stored.data)
        if len(batch) < limit and size < max_bytes:
            batch += await self._bulk_read(subject, after, headers_only, max_bytes - size, limit - len(batch))
        return batch

    async def _bulk_read(
        self, subject: str, after: int, headers_only: bool, max_bytes: int, limit: int
    ) -> list[Stored]:
        batch, consumer = list[Stored](), PullConsumer(self.connection, self.name, after)
        with suppress(Unavailable, ApiError):
            if pending := await consumer.create(subject, headers_only=headers_only, idle_s=10):
                batch = await consumer.pull(min(pending, limit), max_bytes)
            await consumer.delete()
        return batch


def _says_gone(error: Exception | None) -> bool:
    """Whether the answer to a delete means that the message is no longer stored."""
    if isinstance(error, ApiError):
        return error.code == _NO_SEQUENCE or any(words in str(error) for words in ("not found", "no message", "EOF"))
    return error is None
