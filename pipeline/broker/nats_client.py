"""nats-py's client, with its private hooks overridden. `tests/test_private_hooks.py` checks that a release has them."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg

_BLANKS = " \t\r\n\v\f"
_BLANK = re.compile(r"\s")
RawListener = Callable[[bytes, bytes, bytes, bytes | None], None]
"""It takes a message's subject, reply subject, body and header block, as they came."""


def header_block(headers: dict[str, str]) -> bytes:
    block = "".join(["NATS/1.0\r\n", *[f"{name}: {value}\r\n" for name, value in headers.items()], "\r\n"])
    if not block.count("\r") == block.count("\n") == len(headers) + 2:
        raise ValueError("a header has a line break")
    return block.encode()


class NatsClient(Client):
    def __init__(self, on_failed_listener: Callable[[str], None]) -> None:
        super().__init__()
        self._on_failed_listener = on_failed_listener
        self.listeners: dict[int, Callable[[Msg], None]] = {}
        """Callbacks by subscription id. The read loop calls them directly, which saves a queue and a task switch."""
        self.raw_listeners: dict[int, RawListener] = {}
        """The same for the messages that come with every event, which are not worth parsing in full."""

    def publish_now(self, subject: str, reply: str, headers: bytes, data: bytes) -> bool:
        """Queue a message more cheaply than `publish`. Returns False where that must refuse it, or wait for room."""
        assert self._flush_queue is not None
        sizes = f"{len(headers)} {len(headers) + len(data)}" if headers else len(data)
        line = f"{'HPUB' if headers else 'PUB'} {subject} {reply} {sizes}\r\n"
        has_blanks = not subject or _BLANK.search(subject + reply)
        command = b"".join((line.encode(), headers, data, b"\r\n"))
        if has_blanks or self._pending_data_size + len(command) > self._max_pending_size:
            return False
        self._pending.append(command)
        self._pending_data_size += len(command)
        if self._flush_queue.empty():
            self._flush_queue.put_nowait(asyncio.get_running_loop().create_future())
        return True

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        if (listener := self.raw_listeners.get(sid)) is None:
            await super()._process_msg(sid, subject, reply, data, headers)
            return
        try:
            listener(subject, reply, data, headers)
        except Exception:  # noqa: BLE001 - It would end the read loop, and leave the connection deaf.
            self._on_failed_listener(subject.decode(errors="replace"))

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Any:
        # The server passes on subjects that are not UTF-8, and one such would stop nats-py's read loop.
        if not (subject.isascii() and reply.isascii()):
            subject, reply = (each.decode(errors="replace").encode() for each in (subject, reply))
        message = super()._build_message(sid, subject, reply, data, headers)
        if listener := self.listeners.get(sid):
            try:
                listener(message)
            except Exception:  # noqa: BLE001 - The same.
                self._on_failed_listener(message.subject)
            return None
        return message

    async def _attempt_reconnect(self) -> None:
        # nats-py waits until the old transport has sent its buffer, which a silent broker never lets it do.
        if writer := getattr(self._transport, "_io_writer", None):
            writer.transport.abort()
        await super()._attempt_reconnect()

    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        lines = [line.partition(":") for line in raw.decode(errors="replace").split("\r\n")]
        return {name.strip(_BLANKS): value.strip(_BLANKS) for name, colon, value in lines if colon}
