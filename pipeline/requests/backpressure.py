"""Decides whether a tenant gets more work in, from how full the streams are and how much of that is its own.

A tenant may hold eight times what is left below 90% of a stream. So one that is alone is refused at 80%, and there is
room for every other until the stream is at 90%. Work that was admitted goes on longer: such a tenant's until 88%.

Invariant: this worker's own admissions are never missed. Each figure is the broker's last answer plus what was reserved
since it was asked, so an admission during a refresh may be counted twice.
"""

import logging
import math
from collections import Counter

import anyio

from ...schemas.errors import Failure, Stage, failure
from ...schemas.status import Alarm
from ...schemas.subjects import StreamKind, work_address_of
from ..broker.forecast import REFUSALS_BEGIN_AT
from ..broker.layout import Streams
from ..broker.room import MESSAGE_OVERHEAD_BYTES
from ..observability.alarms import alarm
from ..storage.census import Census

log = logging.getLogger(__name__)

# Work is refused well before a stream is full, because running requests still need room to end.
_EVERYONE_REFUSED_AT = 0.9
_TIMES_WHAT_IS_LEFT = REFUSALS_BEGIN_AT / (_EVERYONE_REFUSED_AT - REFUSALS_BEGIN_AT)
_QUEUED_REFUSED_AT = 0.88
_TIMES_WHAT_IS_LEFT_IF_QUEUED = _QUEUED_REFUSED_AT / (_EVERYONE_REFUSED_AT - _QUEUED_REFUSED_AT)
# The cleaner keeps these streams below these levels, so above them a worker first gives it time to catch up.
_PAUSE_ABOVE: dict[StreamKind, float] = {"tokens": 0.7, "out": 0.77, "results": 0.88}
_PAUSE_S = 3.0
# A cleaner begins only once it has heard its peers, so in a new process the pause is counted from this much later.
_CLEANER_START_S = 5.0
# A delete costs the broker several writes, so on a busy machine the cleaner can fall behind. The pause starts again
# each time that it has deleted this many messages.
_DELETES_TO_PAUSE_AGAIN = 500
_PAUSE_AGAIN_AFTER_FALLING_BY = 0.03
_BUSY_INTERVAL_S = 0.5
_IDLE_INTERVAL_S = 10.0
_LOG_INTERVAL_S = 60.0
_FOR_ANSWERS: tuple[StreamKind, ...] = ("results", "out", "parts")
_COUNTED: tuple[StreamKind, ...] = (*_FOR_ANSWERS, "tokens", "jobs")
_FOR_NEW_WORK: tuple[StreamKind, ...] = (*_COUNTED, "work", "timers")
_SMALL_RECORD_BYTES = 700
_REQUESTS_FULL_AT = 0.99
_OWN_SHARE = "This tenant has used its share of the storage. Try again later."
# What the ending of a request that is queued will take at the least.
_PROMISED_BYTES: dict[StreamKind, int] = {"results": 700, "out": 400}


def tenants_allowance(limit: float, used: float, times: float = _TIMES_WHAT_IS_LEFT) -> float:
    """How many bytes one tenant may hold of a stream."""
    return times * (_EVERYONE_REFUSED_AT * limit - used)


class Backpressure:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._limits: dict[StreamKind, float] = {}
        self._bytes: Counter[StreamKind] = Counter()
        self._queued: Counter[str] = Counter()
        self._all_queued = 0
        self._new_bytes: Counter[StreamKind] = Counter()
        self._newly_queued: Counter[str] = Counter()
        self._censuses = {kind: Census(streams.by_kind[kind]) for kind in _COUNTED}
        self._paused_at: dict[StreamKind, float] = {}
        self._cleaner_due_at = anyio.current_time() + _CLEANER_START_S
        self._deleted: int | None = None
        self._consulted = anyio.Event()
        self._log_at = -math.inf

    async def refusal(self, tenant: str, job_bytes: int = 0) -> Failure | None:
        """Why admission must refuse the tenant a job of that size, or None. `refresh_forever` must be running."""
        if job_bytes >= REFUSALS_BEGIN_AT * self._limits["jobs"]:
            return failure("too_large", "admission", "The request is larger than the deployment can store.")
        for kind in _FOR_NEW_WORK:
            promised, added = _PROMISED_BYTES.get(kind, 0), job_bytes if kind == "jobs" else 0
            own, everyones = added + promised * self._queued[tenant], added + promised * self._all_queued
            if why := await self._refusal_by(kind, tenant, "admission", own, everyones):
                return why
        return None

    def refusal_of_flood(self, behind: int, size: int) -> Failure | None:
        """Refuse a request of that size if those `behind` it, of its tenant, hold most of the requests stream.

        Publishers fill that stream directly, so all that admission can do is to empty it faster.
        """
        limit, used = self._limits["requests"], self._bytes["requests"]
        held = min(behind * (size + MESSAGE_OVERHEAD_BYTES), used)
        if held > _TIMES_WHAT_IS_LEFT * max(_EVERYONE_REFUSED_AT * limit - used, 0.05 * limit):
            return self._refuse("requests", "admission", _OWN_SHARE)
        return None

    def refresh_soon(self) -> None:
        self._consulted.set()

    def alarms(self) -> list[Alarm]:
        """An alarm blocks if everyone is refused, or the tenant `default`, which is most deployments' only one."""
        found = []
        for kind in ("requests", *_FOR_NEW_WORK):
            name, limit, used = self._streams.by_kind[kind].name, self._limits[kind], self._bytes[kind]
            promised = _PROMISED_BYTES.get(kind, 0)
            own, allowed = promised * self._queued["default"], self._allowed(kind, promised * self._all_queued)
            if used + promised * self._all_queued <= allowed:
                continue
            if kind == "requests":
                blocking = used >= _REQUESTS_FULL_AT * limit
            else:
                held = (
                    self._censuses[kind].estimate("default", used)
                    if kind in _COUNTED
                    else self._share_of(kind, "default")
                )
                blocking = held + own > max(allowed, 0) or (allowed <= 0 and kind != "parts")
            who = "new requests" if blocking else "the tenants that hold most of it"
            found.append(alarm("storage_full", f"{name} is nearly full, so {who} are refused.", blocking=blocking))
        return found

    async def refusal_to_start(self, tenant: str) -> Failure | None:
        """Why decode must not start a request. Admission could not know how long the answers before it would be."""
        if self._streams.when_full == "refuse":
            return None
        for kind in _FOR_ANSWERS:
            if why := await self._refusal_by(kind, tenant, "decode", 0, 0):
                return why
        return None

    def may_start_queued_work(self) -> bool:
        """With `--when-full refuse`, admitted work stays queued until there is room, in place of being refused."""
        is_full = any(self._allowed(kind, 0) <= 0 for kind in _PAUSE_ABOVE)
        return self.has_room_for_endings() and not (is_full and self._streams.when_full == "refuse")

    def has_room_for_endings(self) -> bool:
        """False while the cleaner catches up. A few seconds after it has stopped, requests get their refusals."""
        self._consulted.set()
        return not any(map(self._is_paused, self._paused_at))

    def _is_paused(self, kind: StreamKind) -> bool:
        return kind in self._paused_at and anyio.current_time() - self._paused_at[kind] <= _PAUSE_S

    def queued(self, tenant: str) -> int:
        return self._queued[tenant]

    def reserve(self, tenant: str, job_bytes: int) -> None:
        added: dict[StreamKind, int] = {"jobs": job_bytes, "work": _SMALL_RECORD_BYTES, "timers": _SMALL_RECORD_BYTES}
        self._bytes.update(added)
        self._new_bytes.update(added)
        self._queued[tenant] += 1
        self._newly_queued[tenant] += 1
        self._all_queued += 1

    async def refresh(self) -> None:
        self._new_bytes, self._newly_queued = Counter(), Counter()
        use = await self._streams.use()
        depths = await self._streams.work.counts(self._streams.work.subject(">"))
        self._limits = {kind: each.max_bytes if each.max_bytes > 0 else math.inf for kind, each in use.items()}
        self._bytes = self._new_bytes + Counter({kind: each.bytes for kind, each in use.items()})
        self._queued = self._newly_queued.copy()
        for subject, count in depths.items():
            # A request with a detokenize item also has a decode item, and must count once.
            if (address := work_address_of(subject)) and address.stage != "detokenize":
                self._queued[address.tenant] += count
        self._all_queued = self._queued.total()
        for kind, level in _PAUSE_ABOVE.items():
            if (share := self._bytes[kind] / self._limits[kind]) > level:
                due_at = self._cleaner_due_at if self._streams.is_reclaimed(kind) else -math.inf
                self._paused_at.setdefault(kind, max(anyio.current_time(), due_at))
            elif share < level - _PAUSE_AGAIN_AFTER_FALLING_BY:
                self._paused_at.pop(kind, None)
        await self._wait_for_cleaner()

    async def _wait_for_cleaner(self) -> None:
        paused = [kind for kind in self._paused_at if self._streams.is_reclaimed(kind)]
        if not paused:
            self._deleted = None
            return
        states = [(await stream.info())["state"] for stream in (self._streams.tokens, self._streams.out)]
        deleted = sum(state["last_seq"] - state["messages"] for state in states)
        if self._deleted is None:
            self._deleted = deleted
        elif deleted - self._deleted >= _DELETES_TO_PAUSE_AGAIN:
            self._deleted = deleted
            self._paused_at |= dict.fromkeys(paused, anyio.current_time())

    async def refresh_forever(self) -> None:
        async with anyio.create_task_group() as tasks:
            for census in self._censuses.values():
                tasks.start_soon(census.serve)
            while True:
                await anyio.sleep(_BUSY_INTERVAL_S)
                self._consulted = anyio.Event()
                with anyio.move_on_after(0 if self._paused_at or self._queued else _IDLE_INTERVAL_S):
                    await self._consulted.wait()
                await self.refresh()

    async def _refusal_by(
        self, kind: StreamKind, tenant: str, stage: Stage, own: int, everyones: int
    ) -> Failure | None:
        """`own` and `everyones` are bytes that the stream does not hold yet."""
        while message := await self._why_no_room(kind, tenant, stage, own, everyones):
            # A request that was taken just before a pause began waits for the cleaner like those that are still queued.
            if not (self._streams.is_reclaimed(kind) and self._is_paused(kind)):
                return self._refuse(kind, stage, message)
            await anyio.sleep(_BUSY_INTERVAL_S / 2)
        return None

    async def _why_no_room(self, kind: StreamKind, tenant: str, stage: Stage, own: int, everyones: int) -> str | None:
        self._consulted.set()
        times = _TIMES_WHAT_IS_LEFT_IF_QUEUED if stage == "decode" else _TIMES_WHAT_IS_LEFT
        used, allowed = self._bytes[kind], self._allowed(kind, everyones, times)
        if used + own <= allowed:
            return None
        # Few answers need the parts stream, so a tenant that has nothing in it is not refused for it.
        if allowed <= 0 and kind != "parts":
            return "The deployment's storage is nearly full. Try again later."
        if kind in self._censuses:
            held = await self._censuses[kind].held_by(tenant, used)
        else:
            held = self._share_of(kind, tenant)
        return _OWN_SHARE if held + own > max(allowed, 0) else None

    def _allowed(self, kind: StreamKind, promised: int, times: float = _TIMES_WHAT_IS_LEFT) -> float:
        return tenants_allowance(self._limits[kind], self._bytes[kind] + promised, times)

    def _share_of(self, kind: StreamKind, tenant: str) -> float:
        """For the streams that hold one small record for each queued request."""
        return self._bytes[kind] * self._queued[tenant] / max(self._all_queued, 1)

    def _refuse(self, kind: StreamKind, stage: Stage, message: str) -> Failure:
        if anyio.current_time() >= self._log_at:
            self._log_at, name = anyio.current_time() + _LOG_INTERVAL_S, self._streams.by_kind[kind].name
            log.warning("%s is nearly full, so new work is refused; raise --storage-size with `headrace init`", name)
        return failure("overloaded", stage, message)
