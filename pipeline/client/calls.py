"""Calls to the broker that are retried through a short outage, and that raise the client's own errors."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import anyio

from ..broker.connection import ApiError, Connection, NoResponders, Unavailable
from ..broker.replay import Closed, Denied, raise_if_hopeless
from .errors import HeadraceError, NoCluster, NotPermitted, not_sent

T = TypeVar("T")

_RETRY_S = 0.1
# A broker that has just come back has no listeners for a moment.
_NO_RESPONDERS_S = 1.5
_NO_DEPLOYMENT = frozenset({10039, 10059, 10076})
_FULL = frozenset({10002, 10023, 10077})


@contextmanager
def as_client_errors(connection: Connection) -> Iterator[None]:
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


def _not_running(connection: Connection, who: str) -> NoCluster:
    where = f"under the prefix {connection.subjects.prefix} at {connection.auth.public_url}"
    return NoCluster(f"no {who} is running {where}; start the cluster with `headrace up`")


async def store(
    connection: Connection, subject: str, data: bytes, headers: dict[str, str] | None, patience_s: float
) -> None:
    """Publish until the broker confirms. A request stored twice runs once, because its id is in the subject."""
    await _retry(connection, subject, lambda: connection.call(subject, data, headers=headers), patience_s)


async def ask(
    connection: Connection,
    subject: str,
    data: bytes,
    patience_s: float,
    *,
    timeout: float,
    who: str,
    headers: dict[str, str] | None = None,
) -> bytes:
    call = partial(connection.request, subject, data, headers=headers, timeout=timeout)
    return (await _retry(connection, subject, call, patience_s, who)).data


async def check_api_access(connection: Connection, path: str, patience_s: float) -> None:
    """Call JetStream's API only to raise the error for a missing right or a missing deployment."""
    await _retry(connection, f"$JS.API.{path}", lambda: connection.api(path), patience_s)


async def _retry(
    connection: Connection, subject: str, call: Callable[[], Awaitable[T]], patience_s: float, who: str = ""
) -> T:
    """`who` names the stage that should answer. Without it, JetStream should."""
    started_at = last_outage_at = anyio.current_time()
    with as_client_errors(connection):
        while True:
            try:
                return await call()
            except NoResponders:
                if anyio.current_time() - last_outage_at >= min(_NO_RESPONDERS_S, patience_s):
                    raise (_not_running(connection, who) if who else no_deployment(connection)) from None
            except Unavailable:
                raise_if_hopeless(connection, subject)
                last_outage_at = anyio.current_time()
                if last_outage_at - started_at >= patience_s:
                    raise NoCluster(f"no answer came from {connection.auth.public_url} in {patience_s:g} s") from None
            await anyio.sleep(_RETRY_S)
