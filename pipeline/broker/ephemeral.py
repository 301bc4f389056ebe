"""The in-memory consumers through which a stream is read in bulk. The broker deletes one that is left idle."""

import json
import secrets
from typing import Any

import anyio

from .connection import REQUEST_TIMEOUT_S, Connection
from .stored import Stored

MAX_PULL = 4096
MAX_PULL_BYTES = 8 * 2**20


def creation_of(stream: str, name: str, subject: str | None, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The API path and body that create a consumer of one subject, or of the whole stream."""
    config = {"name": name, "filter_subject": subject or "", "ack_policy": "explicit"} | options
    body = {"stream_name": stream, "config": config | {"mem_storage": True, "num_replicas": 1}}
    return ".".join(filter(None, ("CONSUMER.CREATE", stream, name, subject))), body


def start_after(seq: int) -> dict[str, Any]:
    return {"deliver_policy": "by_start_sequence", "opt_start_seq": seq + 1}


class PullConsumer:
    """No call here is retried."""

    def __init__(self, connection: Connection, stream: str, after: int) -> None:
        self._connection, self._stream, self._name = connection, stream, secrets.token_hex(8)
        self._delivered = 0
        self.after = after
        """The stream's sequence of the last message that was pulled."""

    async def create(self, subject: str | None, *, headers_only: bool, idle_s: int) -> int:
        """Returns how many messages the consumer has."""
        # With acks, nats-server 2.9 would keep a deleted consumer's list of pending messages in memory.
        options = {"ack_policy": "none", "inactive_threshold": idle_s * 10**9, "headers_only": headers_only}
        path, body = creation_of(self._stream, self._name, subject, start_after(self.after) | options)
        return int((await self._connection.api(path, body))["num_pending"])

    async def delete(self) -> None:
        await self._connection.api(f"CONSUMER.DELETE.{self._stream}.{self._name}")

    async def pull(self, limit: int, max_bytes: int = MAX_PULL_BYTES) -> list[Stored]:
        """The next messages, up to the first that does not arrive."""
        batch: list[Stored] = []
        wanted, done, inbox = min(limit, MAX_PULL), anyio.Event(), self._connection.new_inbox()

        def collect(subject: bytes, reply: bytes, data: bytes, headers: bytes | None) -> None:
            seq, position, stored_at = _metadata_in(reply) if reply else (0, 0, 0.0)  # A status has no reply subject.
            if in_order := position == self._delivered + 1:
                batch.append(Stored(seq, subject.decode(errors="replace"), data, stored_at, headers or b""))
                self._delivered, self.after = position, seq
            if not in_order or len(batch) == wanted:
                done.set()

        async with self._connection.listen_raw(inbox, collect):
            body = json.dumps({"batch": wanted, "max_bytes": max_bytes, "no_wait": True}).encode()
            await self._connection.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._stream}.{self._name}", body, reply=inbox)
            with anyio.move_on_after(REQUEST_TIMEOUT_S):
                await done.wait()
        return batch


def _metadata_in(reply: bytes) -> tuple[int, int, float]:
    """A delivery's sequences in its stream and its consumer, and when it was stored."""
    tokens = reply.split(b".")
    seq, position, nanoseconds = tokens[5:8] if len(tokens) == 9 else tokens[7:10]  # The long form names the account.
    return int(seq), int(position), int(nanoseconds) / 1e9
