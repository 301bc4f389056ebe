"""A connection to the broker that reconnects for ever, and whose requests fail at once while it is down."""

import asyncio
import itertools
import json
import logging
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg as Msg
from nats.aio.subscription import Subscription

from ...schemas.errors import SetupError
from ...schemas.subjects import Subjects
from .auth import Auth

log = logging.getLogger(__name__)
T = TypeVar("T")

REQUEST_TIMEOUT_S = 3.0
# The same call may work in a moment: JetStream is starting, has no leader yet or is offline; or it is still storing a
# message with the same id (10158); or it has too many requests (10167).
_TRANSIENT_API_ERRORS = frozenset({10004, 10008, 10009, 10118, 10119, 10158, 10167})
_BLANKS = " \t\r\n\v\f"
_FORBIDDEN = re.compile(r'permissions violation for publish to "(.*)"', re.IGNORECASE)
# A client tries both, and most have the right to only one. It raises an error of its own if it has neither.
_WAYS_TO_REPLAY = ("$js.api.consumer.create.", ".control.replay.")
_INBOX = re.compile(r"(?=.{1,256}$)[\w-]+(\.[\w#/+=-]+)*", re.ASCII)


class Unavailable(Exception):
    """No answer came. A write may or may not have been stored."""


class NoResponders(Unavailable):
    """Nothing listens on the subject."""


class Forbidden(Unavailable):
    """The broker's permissions do not let this user publish to the subject."""


class ApiError(Exception):
    """JetStream answered with an error."""

    def __init__(self, code: int, description: str) -> None:
        super().__init__(f"{description} ({code})")
        self.code = code


def status_of(message: Msg) -> str | None:
    """The status code of a message from the server itself, as opposed to one that was published."""
    return message.headers.get("Status") if message.headers and not message.reply and not message.data else None


async def retry_until_available(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat an idempotent call until the broker answers."""
    pause_s = 0.05
    while True:
        try:
            return await call()
        except Unavailable:
            await anyio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)


class _Client(Client):
    """Overrides private hooks of nats-py. `tests/test_private_hooks.py` checks that a release still has them."""

    def __init__(self) -> None:
        super().__init__()
        self.listeners: dict[int, Callable[[Msg], None]] = {}
        """Callbacks by subscription id. The read loop calls them directly, which saves a queue and a task switch."""

    def _build_message(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: Any) -> Any:
        # The server passes on subjects that are not UTF-8, and one such would stop nats-py's read loop.
        if not (subject.isascii() and reply.isascii()):
            subject, reply = (each.decode(errors="replace").encode() for each in (subject, reply))
        message = super()._build_message(sid, subject, reply, data, headers)
        if listener := self.listeners.get(sid):
            try:
                listener(message)
            except Exception:  # noqa: BLE001 - It would end the read loop, and leave the connection deaf.
                _log_failed_handler(message)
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


class Connection:
    def __init__(self, auth: Auth, subjects: Subjects) -> None:
        self.auth = auth
        self.subjects = subjects
        self.reconnects = 0
        self.closed = anyio.Event()
        """Set when the connection is closed and will not reconnect, as after its credentials were revoked."""
        self.last_error: Exception | None = None
        """A subscription that the permissions forbid shows only here."""
        self._client = _Client()
        self._inbox = ""
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[str, asyncio.Future[Msg]]] = {}
        """By reply subject: the subject that was asked, and its answer."""

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def is_to_old_cluster(self) -> bool:
        """Whether the broker is part of a cluster, and older than 2.11."""
        info = self._client._server_info
        return "cluster" in info and info.get("version", "").startswith(("2.9.", "2.10."))

    def new_inbox(self) -> str:
        return self._client.new_inbox()

    def may_answer(self, question: Msg) -> bool:
        """Whether the reply subject is safe. The broker does not check it, so it could name a stream or the API."""
        return _INBOX.fullmatch(question.reply) is not None and question.reply.split(".")[0] != self.subjects.prefix

    async def publish(
        self, subject: str, data: bytes = b"", *, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        """Send without a receipt. While disconnected the message is dropped, since it would be stale on arrival."""
        # nats-py checks only the body's size. The server counts the headers too, and closes the connection if over.
        header_bytes = 12 + sum(len(f"{name}: {text}\r\n".encode()) for name, text in headers.items()) if headers else 0
        if len(data) + header_bytes > self.max_payload:
            raise ValueError(f"a message of {len(data)} bytes is over the broker's limit of {self.max_payload}")
        if self.connected:
            await self._client.publish(subject, data, reply, headers)

    async def request(
        self, subject: str, data: bytes, *, headers: dict[str, str] | None = None, timeout: float = REQUEST_TIMEOUT_S
    ) -> Msg:
        reply, answer = self._expect_answer(subject)
        timer = answer.get_loop().call_later(timeout, _fail, answer, "no answer in time")
        try:
            await self.publish(subject, data, reply=reply, headers=headers)
            message: Msg = await answer
        finally:
            timer.cancel()
            del self._waiting[reply]
        if status_of(message) == "503":
            raise NoResponders(subject)
        return message

    async def call(
        self, subject: str, data: bytes, *, headers: dict[str, str] | None = None, timeout: float = REQUEST_TIMEOUT_S
    ) -> dict[str, Any]:
        """A request that JetStream answers: a publish to a stream, or a call of its API."""
        answer: dict[str, Any] = json.loads((await self.request(subject, data, headers=headers, timeout=timeout)).data)
        if error := _error_in(answer):
            raise error
        return answer

    async def call_many(self, subject: str, bodies: Sequence[bytes]) -> list[Exception | None]:
        """Send several calls without waiting between them. Returns what `call` would have raised for each."""
        expected = [self._expect_answer(subject) for _ in bodies]
        try:
            for body, (reply, _) in zip(bodies, expected, strict=True):
                await self.publish(subject, body, reply=reply)
            await asyncio.wait([answer for _, answer in expected], timeout=REQUEST_TIMEOUT_S)
        finally:
            for reply, answer in expected:
                _fail(answer, "no answer in time")
                answer.exception()  # Or asyncio would log it as lost.
                del self._waiting[reply]
        return [
            Unavailable("no answer came")
            if answer.exception() or status_of(answer.result())
            else _error_in(json.loads(answer.result().data))
            for _, answer in expected
        ]

    async def api(
        self, path: str, body: dict[str, Any] | None = None, *, timeout: float = REQUEST_TIMEOUT_S
    ) -> dict[str, Any]:
        return await self.call(f"$JS.API.{path}", json.dumps(body).encode() if body else b"", timeout=timeout)

    @asynccontextmanager
    async def subscribe(
        self, subject: str, handle: Callable[[Msg], Awaitable[None]], *, queue: str = ""
    ) -> AsyncIterator[None]:
        """`handle` gets one message at a time, and must not wait for long. An error that it raises is logged."""

        async def logged(message: Msg) -> None:
            try:
                await handle(message)
            except Exception:  # noqa: BLE001 - It is logged.
                _log_failed_handler(message)

        subscription = await self._client.subscribe(subject, queue=queue, cb=logged)
        try:
            yield
        finally:
            await _unsubscribe(subscription)

    @asynccontextmanager
    async def listen(self, subject: str, take: Callable[[Msg], None]) -> AsyncIterator[None]:
        """A cheaper subscription. `take` must be quick, and bound what it keeps."""
        subscription = await self._listen(subject, take)
        try:
            yield
        finally:
            del self._client.listeners[subscription._id]
            await _unsubscribe(subscription)

    async def flush(self) -> None:
        """Wait until the server has what was sent so far, subscriptions included."""
        try:
            await self._client.flush(int(REQUEST_TIMEOUT_S))
        except nats.errors.Error as error:
            raise Unavailable("no answer in time") from error

    async def _open(self, name: str, wait_s: float, ping_s: int) -> None:
        options = self.auth.connect_options()
        try:
            with anyio.move_on_after(wait_s) as self._connecting:
                await self._client.connect(
                    **options,
                    name=name,
                    max_reconnect_attempts=-1,
                    reconnect_time_wait=0.25,  # type: ignore[arg-type]
                    ping_interval=ping_s,
                    # While a broker is silent, the default queue would fill and block the pings that find that out.
                    flusher_queue_size=0,
                    flush_timeout=REQUEST_TIMEOUT_S,
                    error_cb=self._on_error,
                    disconnected_cb=self._on_disconnect,
                    reconnected_cb=self._on_reconnect,
                    closed_cb=self._on_close,
                )
        except (nats.errors.Error, OSError, ValueError) as error:
            self.last_error = error
        if not self.connected:
            raise SetupError(f"cannot connect to NATS at {self.auth.public_url}: {_why(self.last_error)}")
        self._inbox = self._client.new_inbox()
        await self._listen(f"{self._inbox}.*", self._on_answer)

    async def _listen(self, subject: str, take: Callable[[Msg], None]) -> Subscription:
        async def handle(message: Msg) -> None:
            take(message)

        subscription = await self._client.subscribe(subject, cb=handle)
        self._client.listeners[subscription._id] = take
        return subscription

    async def _close(self) -> None:
        self.closed.set()
        with anyio.move_on_after(2, shield=True), suppress(nats.errors.Error, OSError):
            await self._client.close()

    def _expect_answer(self, subject: str) -> tuple[str, asyncio.Future[Msg]]:
        if not self.connected:
            raise Unavailable("not connected")
        reply, answer = f"{self._inbox}.{next(self._numbers)}", asyncio.get_running_loop().create_future()
        self._waiting[reply] = subject, answer
        return reply, answer

    def _on_answer(self, message: Msg) -> None:
        if (waiting := self._waiting.get(message.subject)) and not waiting[1].done():
            waiting[1].set_result(message)

    async def _on_error(self, error: Exception) -> None:
        if forbidden := _FORBIDDEN.search(str(error)):
            for subject, answer in self._waiting.values():
                if subject.lower() == forbidden[1].lower() and not answer.done():
                    answer.set_exception(Forbidden(subject))
            if any(way in forbidden[1].lower() for way in _WAYS_TO_REPLAY):
                return
        is_repeat = type(error) is type(self.last_error)
        self.last_error = error
        if not self._inbox and not isinstance(error, ConnectionError | TimeoutError) and _is_refusal(error):
            self._connecting.cancel()  # Retrying cannot fix wrong credentials or a wrong certificate.
        elif self._inbox and not is_repeat:
            log.warning("broker error: %s", error or type(error).__name__)

    async def _on_disconnect(self) -> None:
        if not self.closed.is_set():
            log.warning("lost the broker; reconnecting")
        for _, answer in self._waiting.values():
            _fail(answer, "the connection was lost")

    async def _on_reconnect(self) -> None:
        self.reconnects += 1
        self.last_error = None
        log.info("reconnected to the broker")

    async def _on_close(self) -> None:
        self.closed.set()


@asynccontextmanager
async def connect(
    auth: Auth, subjects: Subjects, *, name: str, wait_s: float = 2.0, ping_s: int = 5
) -> AsyncIterator[Connection]:
    """Raises `SetupError` if no broker accepts the connection within `wait_s`."""
    connection = Connection(auth, subjects)
    try:
        await connection._open(name, wait_s, ping_s)
        yield connection
    finally:
        await connection._close()


async def _unsubscribe(subscription: Subscription) -> None:
    with anyio.move_on_after(1, shield=True), suppress(nats.errors.Error):
        await subscription.unsubscribe()


def _fail(answer: asyncio.Future[Msg], why: str) -> None:
    if not answer.done():
        answer.set_exception(Unavailable(why))


def _error_in(answer: dict[str, Any]) -> Exception | None:
    if not (error := answer.get("error")):
        return None
    code, description = error.get("err_code", 0), error.get("description", "")
    return Unavailable(description) if code in _TRANSIENT_API_ERRORS else ApiError(code, description)


def _log_failed_handler(message: Msg) -> None:
    log.exception("the handler of a message on %r failed", message.subject[:300])


def _is_refusal(error: Exception | None) -> bool:
    return any(word in str(error).lower() for word in ("authorization", "authentication", "certificate"))


def _why(error: Exception | None) -> str:
    # The library's message is not used, because it may quote a URL with its password.
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "it does not offer TLS"
    if isinstance(error, ssl.SSLError) or "certificate" in str(error).lower():
        return "the TLS certificate was not accepted"
    if _is_refusal(error):
        return "the credentials were refused"
    if isinstance(error, ValueError) or "url" in str(error).lower():
        return "that is not a NATS address"
    return "nothing answers there; start one with `headrace up`, or check --nats-url"
