"""Calls to the broker that ride out a short outage, and fail in the client's own words."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from ..broker.connection import ApiError, Connection, NoResponders, Unavailable
from ..broker.replay import Closed, Denied, raise_if_hopeless
from .errors import HeadraceError, NoCluster, NotPermitted, not_sent

T = TypeVar("T")

_RETRY_S = 0.1
# A broker that has just come back has no listeners for a moment.
_UNHEARD_S = 1.5
_NO_DEPLOYMENT = frozenset({10039, 10059, 10076})
_FULL = frozenset({10002, 10023, 10077})


@contextmanager
def in_our_words(connection: Connection) -> Iterator[None]:
    try:
        yield
    except Denied as error:
        raise NotPermitted(f"the broker does not let this user {error}") from None
    except Closed:
        raise NoCluster(f"the connection to {connection.auth.public_url} is closed") from None
    except ApiError as error:
        if error.code in _NO_DEPLOYMENT:
            raise no_deployment(connection) from None
        if error.code in _FULL:
            raise not_sent("overloaded", "The broker has no room for more requests. Try again later.") from None
        raise HeadraceError(f"the broker refused a call, with JetStream error {error.code}") from error


def no_deployment(connection: Connection) -> NoCluster:
    where = f"{connection.auth.public_url} has no deployment under the prefix {connection.subjects.prefix}"
    return NoCluster(f"the broker at {where}; start one with `headrace up`, or check the prefix")


async def store(
    connection: Connection, subject: str, data: bytes, headers: dict[str, str] | None, patience_s: float
) -> None:
    """Until the broker's receipt. A copy that was stored twice runs once, because the id is in the subject."""
    try:
        await _insist(connection, subject, lambda: connection.call(subject, data, headers=headers), patience_s)
    except NoResponders:
        raise no_deployment(connection) from None


async def ask(
    connection: Connection, subject: str, data: bytes, patience_s: float, *, timeout: float, who: str
) -> bytes:
    try:
        return (
            await _insist(connection, subject, lambda: connection.request(subject, data, timeout=timeout), patience_s)
        ).data
    except NoResponders:
        where = f"under the prefix {connection.subjects.prefix} at {connection.auth.public_url}"
        raise NoCluster(f"no {who} is running {where}; start the cluster with `headrace up`") from None


async def look_up(connection: Connection, path: str, patience_s: float) -> None:
    """Make a call of JetStream's API for its errors' sake."""
    try:
        await _insist(connection, f"$JS.API.{path}", lambda: connection.api(path), patience_s)
    except NoResponders:
        raise no_deployment(connection) from None


async def _insist(connection: Connection, subject: str, call: Callable[[], Awaitable[T]], patience_s: float) -> T:
    started_at = unheard_since = anyio.current_time()
    with in_our_words(connection):
        while True:
            try:
                return await call()
            except NoResponders:
                if anyio.current_time() - unheard_since >= min(_UNHEARD_S, patience_s):
                    raise
            except Unavailable:
                raise_if_hopeless(connection, subject)
                unheard_since = anyio.current_time()
                if unheard_since - started_at >= patience_s:
                    raise NoCluster(f"no answer came from {connection.auth.public_url} in {patience_s:g} s") from None
            await anyio.sleep(_RETRY_S)
