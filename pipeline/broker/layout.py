"""The streams of a deployment: what each holds, how much, and for how long."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import anyio

from ...schemas.errors import SetupError
from ...schemas.status import StreamUse
from ...schemas.subjects import StreamKind, Subjects
from .connection import ApiError, Connection, NoResponders, retry_until_available
from .forecast import Forecast
from .shares import fits, limits_for, pending_migration, release_1_limits_for, total_beside
from .stream import Stream

log = logging.getLogger(__name__)

WhenFull = Literal["drop-events", "refuse"]
KINDS: tuple[StreamKind, ...] = get_args(StreamKind)
MIN_PAYLOAD_BYTES = 2**20

# Since 2.15 a broker allows a stream 1,000 consumers unless it names a limit. Each busy tenant and replay has some.
_MAX_CONSUMERS = 1_000_000
NO_STREAM = 10059
# Of two stages that create a stream at once, one is told that its name is in use, or that its subjects overlap.
_ALREADY_THERE = frozenset({10058, 10065})
_NO_ROOM = frozenset({10023, 10028, 10047})
_NO_PEERS = 10005
_PEERS_WAIT_S = 10.0


@dataclass(frozen=True)
class Storage:
    total_bytes: int
    events_retention_s: float
    results_retention_s: float
    replicas: int


class Streams:
    def __init__(self, connection: Connection, when_full: WhenFull = "drop-events") -> None:
        self.connection, self.when_full = connection, when_full
        self._forecasts = {kind: Forecast() for kind in KINDS}
        self.by_kind = {kind: Stream(connection, kind) for kind in KINDS}
        self.requests, self.cancels = self.by_kind["requests"], self.by_kind["cancels"]
        self.work, self.jobs, self.timers = self.by_kind["work"], self.by_kind["jobs"], self.by_kind["timers"]
        self.tokens, self.out = self.by_kind["tokens"], self.by_kind["out"]
        self.results, self.parts = self.by_kind["results"], self.by_kind["parts"]
        self.objects, self.deployment = self.by_kind["objects"], self.by_kind["deployment"]

    async def create(self, storage: Storage, *, replace: bool) -> None:
        """Create what is missing. Only with `replace` are an existing stream's settings changed."""
        await self._check_broker()
        await self._add_objects_stream(storage)
        limits = await self._limits_to_set(storage.total_bytes) if replace else limits_for(storage.total_bytes)
        for kind, config in _configs(self.connection.subjects, storage, limits).items():
            try:
                await self._create(self.by_kind[kind], config, replace)
            except ApiError as error:
                hint = "; lower --storage-size or give the broker more" if error.code in _NO_ROOM else ""
                raise SetupError(f"the broker refused the stream {config['name']}: {error}{hint}") from None

    async def use(self) -> dict[StreamKind, StreamUse]:
        """Each call also adds to the history from which `fills_in_s` is worked out."""
        found = {}
        for kind, info in (await self.infos()).items():
            used, limit, max_age_s = info["state"]["bytes"], info["config"]["max_bytes"], _max_age_s(info)
            fills_in_s = self._forecasts[kind].update(time.monotonic(), used, limit, max_age_s)
            fills_in_s = None if self.is_reclaimed(kind) else fills_in_s
            found[kind] = StreamUse(bytes=used, max_bytes=limit, fills_in_s=fills_in_s)
        return found

    def is_reclaimed(self, kind: StreamKind) -> bool:
        """Whether the cleaner makes room in the stream."""
        return kind == "tokens" or (kind == "out" and self.when_full == "drop-events")

    async def infos(self) -> dict[StreamKind, dict[str, Any]]:
        return {kind: await stream.info() for kind, stream in self.by_kind.items() if kind != "deployment"}

    async def migrate(self) -> dict[StreamKind, int]:
        """Divide release 1's storage as it is divided today. Returns the limits that still wait for room to be made."""
        infos = await self.infos()
        pending = pending_migration({kind: info["config"]["max_bytes"] for kind, info in infos.items()})
        shrinking = {kind: limit for kind, limit in pending.items() if limit < infos[kind]["config"]["max_bytes"]}
        if not all(fits(infos[kind]["state"]["bytes"], limit) for kind, limit in shrinking.items()):
            return pending
        for kind, limit in pending.items():
            await self.by_kind[kind].api("UPDATE", infos[kind]["config"] | {"max_bytes": limit})
            log.info(
                "%s had release 1's share of the storage, and may now hold %d bytes", self.by_kind[kind].name, limit
            )
        return {}

    async def retention_s(self, kind: StreamKind) -> float:
        """The stream's age limit. It is read from the broker, because an operator may have changed it."""
        return _max_age_s(await self.by_kind[kind].info())

    async def _add_objects_stream(self, storage: Storage) -> None:
        """Release 1 had none. It follows the other streams' settings, and not this process's flags."""
        try:
            work, results = await self.work.info(), await self.results.info()
        except ApiError:
            return  # The deployment is new.
        kept = replace(
            storage, results_retention_s=results["config"]["max_age"] / 1e9, replicas=results["config"]["num_replicas"]
        )
        total_bytes = total_beside(work["config"]["max_bytes"]) if work["config"]["max_bytes"] > 0 else kept.total_bytes
        # If the broker has no room for its share yet, it starts empty, and `migrate` raises its limit.
        for limits in (limits_for(total_bytes), release_1_limits_for(total_bytes)):
            with suppress(ApiError):
                await self._create(self.objects, _configs(self.connection.subjects, kept, limits)["objects"], False)
                break

    async def _limits_to_set(self, total_bytes: int) -> dict[StreamKind, int]:
        """Today's shares, or release 1's if the streams hold too much for those. `migrate` goes on from the latter."""
        with suppress(ApiError):
            infos, limits = await self.infos(), limits_for(total_bytes)
            if any(info["state"]["bytes"] > limits[kind] for kind, info in infos.items()):
                limits = release_1_limits_for(total_bytes)
            for kind, info in infos.items():
                if info["state"]["bytes"] > limits[kind]:
                    name = self.by_kind[kind].name
                    raise SetupError(f"{name} holds more than this --storage-size leaves it; raise it, or purge")
            return limits
        return limits_for(total_bytes)

    async def _check_broker(self) -> None:
        async def ask() -> None:
            try:
                await self.connection.api("INFO")
            except (NoResponders, ApiError):
                where = self.connection.auth.public_url
                raise SetupError(f"JetStream is not enabled at {where}; start nats-server with -js") from None

        await retry_until_available(ask)
        if self.connection.max_payload < MIN_PAYLOAD_BYTES:
            raise SetupError(f"the broker's max_payload is {self.connection.max_payload}; it must be at least 1 MiB")

    async def _create(self, stream: Stream, config: dict[str, Any], replace: bool) -> None:
        try:
            existing = await stream.info()
        except ApiError as error:
            if error.code != NO_STREAM:
                raise
            try:
                await _place(stream, config)
            except ApiError as error:
                if error.code not in _ALREADY_THERE:
                    raise
                try:
                    await stream.info()  # Another stage has just created it.
                except ApiError:
                    raise error from None  # The subjects belong to someone else's stream.
            return
        if replace:
            if existing["state"]["bytes"] > config["max_bytes"]:
                raise SetupError(f"{stream.name} holds more than this --storage-size leaves it; raise it, or purge")
            changes = {name: config[name] for name in ("max_bytes", "max_age", "num_replicas", "duplicate_window")}
            await stream.api("UPDATE", existing["config"] | changes)
            existing["config"] |= changes
        if existing["config"]["max_consumers"] <= 0:
            with suppress(ApiError):  # A broker that cannot change the limit has no default one either.
                await stream.api("UPDATE", existing["config"] | {"max_consumers": _MAX_CONSUMERS})


async def _place(stream: Stream, config: dict[str, Any]) -> None:
    """Create the stream. A cluster that is starting has a leader a moment before that knows of the other servers."""
    gives_up_at = anyio.current_time() + _PEERS_WAIT_S
    while True:
        try:
            await stream.api("CREATE", config, timeout=10)
            return
        except ApiError as error:
            if error.code != _NO_PEERS or anyio.current_time() >= gives_up_at:
                raise
        await anyio.sleep(0.25)


def _max_age_s(info: dict[str, Any]) -> float:
    return float(info["config"]["max_age"] / 1e9 or "inf")


def _configs(subjects: Subjects, storage: Storage, limits: dict[StreamKind, int]) -> dict[StreamKind, dict[str, Any]]:
    stored, live = subjects.stored, subjects.live

    def queue(kind: StreamKind, captured: str) -> dict[str, Any]:
        # A queue has no age limit, which would delete unfinished work. Its republish wakes idle workers.
        notify = {"src": stored(kind, ">"), "dest": live(kind, ">"), "headers_only": True}
        return {"subjects": [stored(kind, captured)], "retention": "workqueue", "republish": notify}

    def kept(kind: StreamKind, captured: str, seconds: float) -> dict[str, Any]:
        return {"subjects": [stored(kind, captured)], "max_age": int(seconds * 1e9)}

    def log(kind: StreamKind, seconds: float) -> dict[str, Any]:
        return kept(kind, ">", seconds) | {"republish": {"src": stored(kind, ">"), "dest": live(kind, ">")}}

    # Request logs and jobs are kept longer than events, so that they outlast every request that has not ended.
    internal_s = 1.25 * storage.events_retention_s
    own: dict[StreamKind, dict[str, Any]] = {
        "requests": queue("requests", "*.>"),
        "cancels": queue("cancels", "*.>"),
        "work": queue("work", ">"),
        "jobs": kept("jobs", ">", internal_s),
        "timers": kept("timers", "*", 0),
        "tokens": log("tokens", internal_s),
        "out": log("out", storage.events_retention_s),
        "results": log("results", storage.results_retention_s),
        "parts": kept("parts", ">", storage.results_retention_s + 60),
        "objects": kept("objects", ">", storage.results_retention_s),
        "deployment": kept("deployment", "*", 0) | {"max_msgs_per_subject": 1},
    }
    return {
        kind: {
            "name": subjects.stream(kind),
            "storage": "file",
            "discard": "old" if kind == "deployment" else "new",
            "max_bytes": limits[kind],
            "max_consumers": _MAX_CONSUMERS,
            "max_age": 0,
            "duplicate_window": min(config.get("max_age") or 10**18, 120 * 10**9),
            "num_replicas": storage.replicas,
        }
        | config
        for kind, config in own.items()
    }
