"""A connection to the broker that reconnects for ever, and whose requests fail at once while it is down."""

import asyncio
import itertools
import json
import logging
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import anyio
import nats.errors
from nats.aio.msg import Msg as Msg
from nats.aio.subscription import Subscription
from pydantic_core import from_json

from ...schemas.errors import SetupError
from ...schemas.subjects import Subjects
from .auth import Auth
from .nats_client import NatsClient, RawListener, header_block

log = logging.getLogger(__name__)
T = TypeVar("T")

_UNREAD_BYTES = 32 * 2**20
_LEAST_UNREAD_BYTES, _MOST_UNREAD_BYTES = 16 * 1024, 2**20
REQUEST_TIMEOUT_S = 3.0
# One timer looks for overdue requests this often. A timer for each would cost more than sending it.
_TIMEOUT_CHECK_S = 0.1
# The same call may work in a moment: JetStream is starting, has no leader yet or is offline; or it is still storing a
# message with the same id (10158); or it has too many requests (10167).
_TRANSIENT_API_ERRORS = frozenset({10004, 10008, 10009, 10118, 10119, 10158, 10167})
_FORBIDDEN = re.compile(r'permissions violation for publish to "(.*)"', re.IGNORECASE)
# A client tries each, and most have the right to only one. It raises an error of its own if it cannot replay.
_WAYS_TO_REPLAY = ("$js.api.consumer.create.", ".control.replay.", "$js.api.stream.msg.get.")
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


class Answer(NamedTuple):
    data: bytes
    has_no_responders: bool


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


class Connection:
    def __init__(self, auth: Auth, subjects: Subjects) -> None:
        self.auth = auth
        self.subjects = subjects
        self.reconnects = 0
        self.closed = anyio.Event()
        """Set when the connection is closed and will not reconnect, as after its credentials were revoked."""
        self.last_error: Exception | None = None
        """A subscription that the permissions forbid shows only here."""
        self._client = NatsClient(_log_failed_handler)
        self._inbox = ""
        self._numbers = itertools.count()
        self._waiting: dict[str, tuple[str, asyncio.Future[Answer], float]] = {}
        """By reply subject: the subject that was asked, its answer, and its deadline."""
        self._timeout_check: asyncio.TimerHandle | None = None

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def server_version(self) -> str:
        return str(self._client._server_info.get("version", ""))

    @property
    def is_to_old_cluster(self) -> bool:
        """Whether the broker is part of a cluster, and older than 2.11."""
        return "cluster" in self._client._server_info and self.server_version.startswith(("2.9.", "2.10."))

    def new_inbox(self) -> str:
        return self._client.new_inbox()

    def may_answer(self, question: Msg) -> bool:
        """Whether the reply subject is safe. The broker does not check it, so it could name a stream or the API."""
        return _INBOX.fullmatch(question.reply) is not None and question.reply.split(".")[0] != self.subjects.prefix

    async def publish(
        self, subject: str, data: bytes = b"", *, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        """Send without a receipt. While disconnected the message is dropped, since it would be stale on arrival."""
        block = header_block(headers) if headers else b""
        # nats-py checks only the body's size. The server counts the headers too, and closes the connection if over.
        if len(data) + len(block) > self._client.max_payload:
            raise ValueError(f"a message of {len(data)} bytes is over the broker's limit of {self.max_payload}")
        if self._client.is_connected and not self._client.publish_now(subject, reply, block, data):
            await self._client.publish(subject, data, reply, headers)

    async def request(
        self, subject: str, data: bytes, *, headers: dict[str, str] | None = None, timeout: float = REQUEST_TIMEOUT_S
    ) -> Answer:
        reply, expected = self._expect_answer(subject, timeout)
        try:
            await self.publish(subject, data, reply=reply, headers=headers)
            answer = await expected
        finally:
            del self._waiting[reply]
        if answer.has_no_responders:
            raise NoResponders(subject)
        return answer

    async def call(
        self, subject: str, data: bytes, *, headers: dict[str, str] | None = None, timeout: float = REQUEST_TIMEOUT_S
    ) -> dict[str, Any]:
        """A request that JetStream answers: a publish to a stream, or a call of its API."""
        answer: dict[str, Any] = from_json((await self.request(subject, data, headers=headers, timeout=timeout)).data)
        if "error" in answer and (error := _error_in(answer)):
            raise error
        # nats-server 2.9 describes a consumer that is just being deleted with neither its fields nor an error.
        if len(answer) == 1 and "type" in answer:
            raise Unavailable("the answer was empty")
        return answer

    async def call_many(self, subject: str, bodies: Sequence[bytes]) -> list[Exception | None]:
        """Send several calls without waiting between them. Returns what `call` would have raised for each."""
        expected = [self._expect_answer(subject, REQUEST_TIMEOUT_S) for _ in bodies]
        try:
            for body, (reply, _) in zip(bodies, expected, strict=True):
                await self.publish(subject, body, reply=reply)
            await asyncio.wait([answer for _, answer in expected])
        finally:
            for reply, answer in expected:
                _fail(answer, "no answer in time")
                answer.exception()  # Or asyncio would log it as lost.
                del self._waiting[reply]
        return [
            Unavailable("no answer came")
            if answer.exception() or answer.result().has_no_responders
            else _error_in(from_json(answer.result().data))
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
                _log_failed_handler(message.subject)

        subscription = await self._client.subscribe(subject, queue=queue, cb=logged)
        try:
            yield
        finally:
            await _unsubscribe(subscription)

    def listen(self, subject: str, take: Callable[[Msg], None]) -> AbstractAsyncContextManager[None]:
        """A cheaper subscription. `take` must be quick, and bound what it keeps."""
        return self._listen(subject, take, self._client.listeners)

    def listen_raw(self, subject: str, take: RawListener) -> AbstractAsyncContextManager[None]:
        return self._listen(subject, take, self._client.raw_listeners)

    @property
    def bytes_per_reader(self) -> int:
        """How much one reader may hold unread. All share one sum, and the broker keeps what they have no room for."""
        readers = max(len(self._client.raw_listeners), 1)
        return min(max(_UNREAD_BYTES // readers, _LEAST_UNREAD_BYTES), _MOST_UNREAD_BYTES)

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
                # If the broker goes away during the handshake, nats-py returns unconnected and reconnects by itself.
                while not (self.connected or self.closed.is_set()):  # noqa: ASYNC110
                    await anyio.sleep(0.05)
        except (nats.errors.Error, OSError, ValueError) as error:
            self.last_error = error
        if not self.connected:
            raise SetupError(f"cannot connect to NATS at {self.auth.public_url}: {_why(self.last_error)}")
        self._inbox = self._client.new_inbox()
        answers = await self._client.subscribe(f"{self._inbox}.*")
        self._client.raw_listeners[answers._id] = self._on_answer

    @asynccontextmanager
    async def _listen(self, subject: str, take: T, listeners: dict[int, T]) -> AsyncIterator[None]:
        subscription = await self._client.subscribe(subject)
        listeners[subscription._id] = take
        try:
            yield
        finally:
            del listeners[subscription._id]
            await _unsubscribe(subscription)

    async def _close(self) -> None:
        self.closed.set()
        with anyio.move_on_after(2, shield=True), suppress(nats.errors.Error, OSError):
            await self._client.close()

    def _expect_answer(self, subject: str, timeout: float) -> tuple[str, asyncio.Future[Answer]]:
        if not self._client.is_connected:
            raise Unavailable("not connected")
        loop = asyncio.get_running_loop()
        reply, answer = f"{self._inbox}.{next(self._numbers)}", loop.create_future()
        self._waiting[reply] = subject, answer, loop.time() + timeout
        self._timeout_check = self._timeout_check or loop.call_later(_TIMEOUT_CHECK_S, self._fail_overdue)
        return reply, answer

    def _fail_overdue(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        for _, answer, deadline in self._waiting.values():
            if deadline <= now:
                _fail(answer, "no answer in time")
        self._timeout_check = loop.call_later(_TIMEOUT_CHECK_S, self._fail_overdue) if self._waiting else None

    def _on_answer(self, subject: bytes, _reply: bytes, data: bytes, headers: bytes | None) -> None:
        if (waiting := self._waiting.get(subject.decode(errors="replace"))) and not waiting[1].done():
            waiting[1].set_result(Answer(data, not data and (headers or b"").startswith(b"NATS/1.0 503")))

    async def _on_error(self, error: Exception) -> None:
        if forbidden := _FORBIDDEN.search(str(error)):
            for subject, answer, _ in self._waiting.values():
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
        for _, answer, _ in self._waiting.values():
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


def _fail(answer: asyncio.Future[Answer], why: str) -> None:
    if not answer.done():
        answer.set_exception(Unavailable(why))


def _error_in(answer: dict[str, Any]) -> Exception | None:
    if not (error := answer.get("error")):
        return None
    code, description = error.get("err_code", 0), error.get("description", "")
    return Unavailable(description) if code in _TRANSIENT_API_ERRORS else ApiError(code, description)


def _log_failed_handler(subject: str) -> None:
    log.exception("the handler of a message on %r failed", subject[:300])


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
