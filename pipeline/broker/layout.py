"""The streams of a deployment: what each holds, how much, and for how long."""

from dataclasses import dataclass
from typing import Any, get_args

from ...schemas.errors import SetupError
from ...schemas.status import StreamUse
from ...schemas.subjects import StreamKind, Subjects
from .connection import ApiError, Connection, NoResponders, retry_until_available
from .stream import Stream

KINDS: tuple[StreamKind, ...] = get_args(StreamKind)
MIN_PAYLOAD_BYTES = 2**20

_SHARE_OF_STORAGE: dict[StreamKind, float] = {
    "requests": 0.125,
    "cancels": 0.01,
    "work": 0.025,
    "jobs": 0.2,
    "timers": 0.025,
    "tokens": 0.25,
    "out": 0.25,
    "results": 0.1,
    "parts": 0.015,
    "deployment": 0,
}
_MIN_STREAM_BYTES = 64 * 1024
_NO_STREAM = 10059
# Of two stages that create a stream at once, one is told that its name is in use, or that its subjects overlap.
_ALREADY_THERE = frozenset({10058, 10065})
_NO_ROOM = frozenset({10023, 10028, 10047})


@dataclass(frozen=True)
class Storage:
    total_bytes: int
    events_retention_s: float
    results_retention_s: float
    replicas: int


class Streams:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.by_kind = {kind: Stream(connection, kind) for kind in KINDS}
        self.requests, self.cancels = self.by_kind["requests"], self.by_kind["cancels"]
        self.work, self.jobs, self.timers = self.by_kind["work"], self.by_kind["jobs"], self.by_kind["timers"]
        self.tokens, self.out = self.by_kind["tokens"], self.by_kind["out"]
        self.results, self.parts = self.by_kind["results"], self.by_kind["parts"]
        self.deployment = self.by_kind["deployment"]

    async def create(self, storage: Storage, *, replace: bool) -> None:
        """Create what is missing. Only with `replace` are an existing stream's settings changed."""
        await self._check_broker()
        for kind, config in _configs(self.connection.subjects, storage).items():
            try:
                await self._create(self.by_kind[kind], config, replace)
            except ApiError as error:
                hint = "; lower --storage-size or give the broker more" if error.code in _NO_ROOM else ""
                raise SetupError(f"the broker refused the stream {config['name']}: {error}{hint}") from None

    async def use(self) -> dict[StreamKind, StreamUse]:
        infos = {kind: await stream.info() for kind, stream in self.by_kind.items() if kind != "deployment"}
        return {
            kind: StreamUse(bytes=info["state"]["bytes"], max_bytes=info["config"]["max_bytes"])
            for kind, info in infos.items()
        }

    async def retention_s(self, kind: StreamKind) -> float:
        """The stream's age limit. It is read from the broker, because an operator may have changed it."""
        return float((await self.by_kind[kind].info())["config"]["max_age"] / 1e9 or "inf")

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
            if error.code != _NO_STREAM:
                raise
            try:
                await stream.api("CREATE", config, timeout=10)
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


def _configs(subjects: Subjects, storage: Storage) -> dict[StreamKind, dict[str, Any]]:
    stored, live = subjects.stored, subjects.live

    def queue(kind: StreamKind, captured: str) -> dict[str, Any]:
        # A queue has no age limit, which would delete unfinished work. Its republish wakes idle workers.
        notify = {"src": stored(kind, ">"), "dest": live(kind, ">"), "headers_only": True}
        return {"subjects": [stored(kind, captured)], "retention": "workqueue", "republish": notify}

    def kept(kind: StreamKind, captured: str, seconds: float) -> dict[str, Any]:
        return {"subjects": [stored(kind, captured)], "max_age": int(seconds * 1e9)}

    def log(kind: StreamKind, seconds: float) -> dict[str, Any]:
        return kept(kind, ">", seconds) | {"republish": {"src": stored(kind, ">"), "dest": live(kind, ">")}}

    # Request logs and jobs are kept longer than events, so that a log is complete while its events can be read.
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
        "deployment": kept("deployment", "*", 0) | {"max_msgs_per_subject": 1},
    }
    return {
        kind: {
            "name": subjects.stream(kind),
            "storage": "file",
            "discard": "old" if kind == "deployment" else "new",
            "max_bytes": max(int(storage.total_bytes * _SHARE_OF_STORAGE[kind]), _MIN_STREAM_BYTES),
            "max_age": 0,
            "duplicate_window": min(config.get("max_age") or 10**18, 120 * 10**9),
            "num_replicas": storage.replicas,
        }
        | config
        for kind, config in own.items()
    }
