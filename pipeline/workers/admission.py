"""Admission's loop: open each stored request's log, turn it into a job, and queue it."""

import hashlib
import logging
import time
from typing import Any

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import RequestError, invalid_request
from ...schemas.job import Job
from ...schemas.request import Request, metadata_of, parse_request
from ...schemas.status import CheckAnswer
from ...schemas.subjects import address_of
from ...schemas.work import RequestHeader, WorkItem, band_of
from ...stages.admission import Admission
from ..broker.partitions import TenantLanes
from ..broker.work_queue import Delivery, Outcome, WorkQueue
from ..observability.logging import about
from ..observability.metrics import DROPPED
from ..observability.tracing import traceparent_in
from ..requests.backpressure import Backpressure
from ..requests.log import timed_out
from ..requests.quarantine import Quarantine
from .base import Context, StageWorker
from .checks import ask_compile, serve_checks
from .reaper import Reaper

log = logging.getLogger(__name__)

_CAPACITY = 32


class AdmissionWorker(StageWorker):
    stage = "admission"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        startup = self.startup
        self._admission = Admission(startup.checkpoint, startup.output_format, max_model_len=startup.max_model_len)
        self._pressure = Backpressure(self.streams)
        # One at a time: the tokenizer is not made for threads, and a crash then has one suspect.
        self._turn = anyio.Lock(fast_acquire=True)
        self._trials = Quarantine(self.streams.jobs, self.stage)
        self._queue = WorkQueue(
            TenantLanes(self.streams.requests, "requests", _drop),
            self._handle,
            capacity=_CAPACITY,
            lease_s=self.settings.lease,
            is_open=self._pressure.has_room_for_endings,
        )

    @property
    def held(self) -> int:
        return self._queue.held

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        await self._pressure.refresh()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._pressure.refresh_for_ever)
            await tasks.start(Reaper(self.context).serve)
            await tasks.start(serve_checks, self.connection, "control.check", self._check)
            await tasks.start(self._queue.serve)
            task_status.started("")

    async def _handle(self, delivery: Delivery) -> Outcome:
        address = address_of(delivery.subject)
        if address is None:
            _drop(delivery.subject)
            return Outcome.DONE
        # Made of what the broker stored alone, so that a second delivery gets the same run.
        run = hashlib.sha256(f"{delivery.subject} {delivery.seq} {delivery.stored_at:.6f}".encode()).hexdigest()[:32]
        request: Request | Exception
        try:
            async with self._turn, self._trials.around("parse", run, delivery.attempt):
                request, metadata = _parse(delivery.data)
        except Exception as error:  # noqa: BLE001 - raised again below, once there is a log to end it in.
            request, metadata = error, None
        ticket = self._ticket(*address, run, delivery, request if isinstance(request, Request) else None)
        with about(ticket):
            # Unguarded: with no log there can be no ending, so a failure here must leave the request in its queue.
            if (start := await self.request_log.open(ticket, metadata)) is None:
                return Outcome.DONE
        return await self.guarded(ticket, delivery, lambda: self._admit(ticket, request, delivery, start))

    def _ticket(self, tenant: str, id: str, run: str, delivery: Delivery, request: Request | None) -> RequestHeader:
        return RequestHeader(
            tenant=tenant,
            id=id,
            run=run,
            request_sha256=hashlib.sha256(delivery.data).hexdigest(),
            received_at=delivery.stored_at,
            deadline=delivery.stored_at + ((request and request.timeout_s) or self.context.timeout_limit_s),
            band=band_of(request.priority if request else 0),
            rank=request.data_parallel_rank if request else None,
            stream=request.stream if request else True,
            traceparent=traceparent_in(delivery.headers),
        )

    async def _admit(
        self, ticket: RequestHeader, request: Request | Exception, delivery: Delivery, log_start: int
    ) -> Outcome:
        if isinstance(request, Exception):
            raise request
        self._check_delivery(request)
        if time.time() >= ticket.deadline:
            await self.request_log.end(ticket, timed_out(self.stage))
            return Outcome.DONE

        def admit() -> Job:
            scope = "" if self.settings.share_prefix_cache else ticket.tenant
            return self._admission.admit(request, seed=int(ticket.run[:16], 16)).model_copy(
                update={"cache_scope": scope}
            )

        async with self._turn, self._trials.around("admit", ticket.run, delivery.attempt):
            job = await anyio.to_thread.run_sync(admit)
        encoded = job.encode()
        if delivery.attempt == 1:  # A second delivery may be under way already, and must not be refused now.
            self._take_place_in_line(ticket.tenant, len(encoded))
        parts = await self.streams.jobs.put_parts(self.subjects.job(ticket.tenant, ticket.id), encoded)
        timer = await self.context.timers.set(ticket)
        item = WorkItem(
            ticket=ticket,
            fingerprint=self.startup.fingerprint,
            job=parts,
            timer=timer,
            log_after=log_start - 1,
            job_after=parts[0] - 1 if delivery.attempt == 1 else 0,  # An earlier delivery may have left a copy.
        )
        await (self.enqueue("compile", item) if job.constraint else self.accept(item, job))
        return Outcome.DONE

    def _check_delivery(self, request: Request) -> None:
        name, topology, limit_s = self.settings.model_name, self.startup.topology, self.context.timeout_limit_s
        if request.model is not None and request.model != name:
            raise invalid_request(f"This deployment serves `{name}`. Name that, or leave `model` out.", "model")
        if request.timeout_s is not None and request.timeout_s > limit_s:
            raise invalid_request(f"`timeout_s` must be at most {limit_s:g}.", "timeout_s")
        if request.data_parallel_rank is not None and not topology.has_rank(request.data_parallel_rank):
            message = f"`data_parallel_rank` must be below {topology.data_parallel_size}, the deployment's size."
            raise invalid_request(message, "data_parallel_rank")

    def _take_place_in_line(self, tenant: str, job_bytes: int) -> None:
        if not self._pressure.has_room_for(job_bytes):
            raise RequestError("overloaded", self.stage, "The deployment's storage is nearly full. Try again later.")
        if self._pressure.queued(tenant) >= self.settings.max_queued:
            message = f"This tenant has {self.settings.max_queued} requests waiting, the limit. Try again later."
            raise RequestError("overloaded", self.stage, message)
        self._pressure.count_in(tenant, job_bytes)

    async def _check(self, tenant: str, body: bytes) -> CheckAnswer:
        request = parse_request(body)
        self._check_delivery(request)
        async with self._turn:
            job = await anyio.to_thread.run_sync(lambda: self._admission.admit(request, seed=0))
        answer = CheckAnswer(ok=True, checked_at_end=())
        if job.constraint:
            answer = await ask_compile(self.streams, tenant, job.constraint)
        return answer.model_copy(update={"prompt_tokens": len(job.prompt)}) if answer.ok else answer


def _parse(body: bytes) -> tuple[Request | RequestError, dict[str, Any] | None]:
    """The request or why there is none, and either way the metadata for its result."""
    try:
        request = parse_request(body)
    except RequestError as error:
        return error, metadata_of(body)
    return request, request.metadata


def _drop(subject: str) -> None:
    log.warning("dropped a request with an illegal tenant or id: %r", subject[:300])
    DROPPED.labels("request").inc()
