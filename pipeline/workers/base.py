"""What every stage's worker shares.

Invariant: a stage acks its delivery only after the next work item or the request's ending is stored. So a crash can
duplicate a work item, but never lose a request.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from anyio.abc import TaskStatus

from ...schemas.errors import RequestError, Stage, internal_error
from ...schemas.events import Accepted
from ...schemas.grammar import Grammar
from ...schemas.job import Job
from ...schemas.status import Alarm, DecodeLoad, Weights, WorkerStatus
from ...schemas.work import RequestHeader, WorkItem
from ..broker.layout import Streams
from ..broker.room import NoRoom
from ..broker.timers import Timers
from ..broker.work_queue import Delivery, Disposition, WorkQueue
from ..observability.alarms import alarm
from ..observability.logging import about
from ..observability.metrics import QUEUE_WAIT
from ..observability.tracing import Spans
from ..requests.events import EventWriter
from ..requests.jobs import record_position
from ..requests.log import RequestLog
from ..startup import Startup
from .service_discovery import RequestCounts
from .watchdog import Stall

log = logging.getLogger(__name__)

_STALL_ALARM_S = 10.0


@dataclass(frozen=True)
class Context:
    startup: Startup
    streams: Streams
    request_log: RequestLog
    timers: Timers
    spans: Spans
    name: str
    """Unique to this process."""
    timeout_limit_s: float


class Worker(ABC):
    """What one process runs. The gateway is a worker too, although it takes nothing from a queue."""

    weights: Weights | None = None
    """The weights that this worker has loaded. The deployment's record must agree with them."""
    template_findings: tuple[str, ...] | None = None
    stall: Stall | None = None
    """Of the work that this worker does on other threads than the event loop's."""
    draining = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.startup, self.settings = context.startup, context.startup.settings
        self.streams, self.request_log = context.streams, context.request_log
        self.connection, self.subjects = context.streams.connection, context.streams.connection.subjects
        self.counts = RequestCounts()

    @abstractmethod
    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        """Run until cancelled. Call `task_status.started` once ready, with any text for the `ready` line."""

    @property
    @abstractmethod
    def held(self) -> int:
        """How many requests this worker holds."""

    def load(self) -> DecodeLoad | None:
        return None

    def alarms(self) -> list[Alarm]:
        """What is wrong with this worker."""
        found, name = [], self.context.name
        if not self.connection.connected:
            found.append(alarm("broker_unreachable", f"The worker {name} cannot reach the broker."))
        if self.draining:
            found.append(alarm("worker_draining", f"The worker {name} is shutting down."))
        if self.stall and self.stall.seconds >= min(_STALL_ALARM_S, self.stall.timeout_s):
            message = f"The worker {name} has made no progress for {self.stall.seconds:.0f} s."
            found.append(alarm("worker_stalled", message))
        return found

    def on_heartbeat(self, status: WorkerStatus) -> None:  # noqa: B027
        """Called for each worker's heartbeat, in the stages that listen to them."""

    def on_status_request(self) -> None:  # noqa: B027
        """Someone is watching, so this is the time to bring up to date what `alarms` reads."""

    async def drain(self) -> None:  # noqa: B027
        """Called before an orderly exit, to store whatever would be lost if the deliveries were just nak'ed."""


class StageWorker(Worker):
    stage: ClassVar[Stage]
    _queue: WorkQueue

    @property
    def held(self) -> int:
        return self._queue.held

    async def guarded(
        self,
        header: RequestHeader,
        delivery: Delivery,
        work: Callable[[], Awaitable[Disposition]],
        job: Sequence[int] = (),
    ) -> Disposition:
        """Do one request's work. Whatever goes wrong in it ends that request and nothing else."""
        if delivery.attempt == 1:
            QUEUE_WAIT.labels(self.stage).observe(time.time() - delivery.stored_at)
        began = time.monotonic()
        with about(header), self.context.spans.around(header):
            try:
                disposition = await work()
            except RequestError as error:
                why = error.take_failure()
                log.info("ended with %s", why.code)
            except NoRoom as error:
                why = error.failure(self.stage)
                log.warning("ended with %s, because a stream is full", why.code)
            except Exception:
                log.exception("ended by an internal error")
                why = internal_error(self.stage)
            else:
                self.counts.add(time.monotonic() - began, None)
                return disposition
            self.counts.add(time.monotonic() - began, why.code)
            await self.request_log.end(header, self.stage, why, job=job)
            return Disposition.ACK

    async def load_job(self, item: WorkItem) -> Job:
        """Raises `RequestError` if the job is gone. That is harmless if the request has ended: its ending stands."""
        subject = self.streams.jobs.subject(item.ticket.tenant, item.ticket.id)
        job = await self.streams.jobs.get_parts(subject, item.job)
        grammar = await self.streams.jobs.get_parts(subject, item.grammar)
        if job is None or grammar is None:
            raise RequestError("internal", self.stage, "The broker no longer has the request. Send it again.")
        compiled = Grammar.model_validate_json(grammar) if grammar else None
        loaded = Job.model_validate_json(job).model_copy(update={"grammar": compiled})
        if item.fingerprint not in map(loaded.fingerprint, self.startup.readable_fingerprints):
            message = "The deployment's model or format changed while the request waited. Send it again."
            raise RequestError("internal", self.stage, message)
        return loaded

    async def enqueue(self, stage: Stage, item: WorkItem) -> None:
        header = item.ticket
        subject = self.subjects.work(stage, header.rank if stage == "decode" else None, header.band, header.tenant)
        if stage == "decode" and item.preferred_worker:
            subject = self.subjects.routed(item.preferred_worker, header.band, header.tenant)
        seq = await self.streams.work.add(subject, item.encode())
        if stage != "detokenize":
            await record_position(self.streams, item, seq)

    async def has_log(self, item: WorkItem) -> bool:
        """A worker that froze may wake after the request was purged, or its events removed. Its log went first."""
        return (await self.request_log.peek(item.ticket, self.stage)).has_log

    async def accept(self, item: WorkItem, job: Job, grammar: Grammar | None = None) -> None:
        """Write the `accepted` event and queue the request for decode. The caller has just checked `has_log`."""
        event = Accepted(
            prompt_tokens=len(job.prompt),
            backend=grammar.backend if grammar else None,
            checked_at_end=grammar.checked_at_end if grammar else None,
        )
        await EventWriter(self.streams, item.ticket).accept(event)
        await self.enqueue("decode", item)


class ItemWorker(StageWorker):
    """A stage after admission, whose queue holds work items."""

    async def handle(self, delivery: Delivery) -> Disposition:
        item = WorkItem.model_validate_json(delivery.data)
        return await self.guarded(item.ticket, delivery, lambda: self.work_on(item, delivery), item.job)

    @abstractmethod
    async def work_on(self, item: WorkItem, delivery: Delivery) -> Disposition: ...
