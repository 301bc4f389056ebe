"""The admission worker: opens each stored request's log, turns the request into a job, and queues it.

Invariant: the run is derived only from what the broker stored, so a redelivery finds its own log and continues.
"""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import RequestError, invalid_request, timed_out
from ...schemas.job import Job
from ...schemas.request import Request, metadata_of, parse_request
from ...schemas.results import Metadata
from ...schemas.status import PROMPT_HEADER, Alarm, CachedPrefixes, CheckAnswer, Deployment, WorkerStatus
from ...schemas.subjects import address_of, is_name
from ...schemas.tokenizing import TokenQuestion
from ...schemas.work import RequestHeader, WorkItem, priority_class_of
from ...stages.admission import Admission
from ..broker.background import keep_running, keep_running_or_exit
from ..broker.connection import Msg
from ..broker.fair_scheduler import Partition
from ..broker.partitions import TenantPartitions
from ..broker.work_queue import Delivery, Disposition, WorkQueue
from ..config.deployment import check_record
from ..observability.alarms import alarm
from ..observability.logging import about
from ..observability.tracing import traceparent_in
from ..requests.backpressure import Backpressure
from ..requests.jobs import clean_up, memory_for_json
from ..requests.quarantine import Quarantine
from ..requests.state import CRASHES_TO_QUARANTINE
from ..routing.prefixes import hashes_to_look_up
from ..routing.router import Router
from ..storage.write_probe import WriteProbe
from .allocator import releasing_memory
from .base import Context, StageWorker
from .checks import ask_compile, serve_checks
from .reaper import Reaper
from .turns import Steps, TenantTurns
from .watchdog import LEAST_TIMEOUT_S, Stall

log = logging.getLogger(__name__)

_CAPACITY = 64
_CAPACITY_OF_A_TENANT = 32
_THREADS = 2
# A parsed body can be fifty times its size. So larger ones are parsed on a thread, and few of a tenant's at a time.
_SMALL_BODY_BYTES = 16 * 1024
_LARGE_BODIES_OF_A_TENANT = 2

T = TypeVar("T")


class AdmissionWorker(StageWorker):
    stage = "admission"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        startup = self.startup
        self._admission = Admission(startup.checkpoint, startup.output_format, max_model_len=startup.max_model_len)
        self.template_findings = self._admission.template_findings()
        for line in self.template_findings:
            log.info("chat template: %s", line)
        self._recorded = startup.deployment
        self._backpressure = Backpressure(self.streams)
        self._write_probe = WriteProbe(self.streams)
        self._router = Router()
        self._steps = Steps(_THREADS)
        self._large = TenantTurns(_LARGE_BODIES_OF_A_TENANT, free_up_to=_SMALL_BODY_BYTES)
        self.stall = Stall(self._steps.oldest, max(self.settings.step_timeout, LEAST_TIMEOUT_S))
        self._quarantine = Quarantine(self.streams.jobs, self.stage)
        self._partitions = TenantPartitions(self.streams.requests)
        self._queue = WorkQueue(
            self._partitions,
            self._handle,
            capacity=_CAPACITY,
            lease_s=self.settings.lease,
            accepts_work=self._backpressure.has_room_for_endings,
            room_for=self._room_for,
        )

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        self._recorded = Deployment.model_validate_json((await check_record(self.streams, self.startup)).data)
        await self._backpressure.refresh()
        async with (
            self.connection.listen(self.subjects.discovery("prefixes"), self._on_prefixes),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(keep_running_or_exit, self._backpressure.refresh_forever, "measuring the storage")
            tasks.start_soon(keep_running, self._write_probe.serve, "checking that the broker can write")
            await tasks.start(Reaper(self.context).serve)
            await tasks.start(serve_checks, self.connection, self.subjects.control("check", "*"), self._check)
            await tasks.start(serve_checks, self.connection, self.subjects.token_question("*"), self._tokenize)
            await tasks.start(self._queue.serve)
            task_status.started("")

    def alarms(self) -> list[Alarm]:
        fault = self._write_probe.fault
        return [*super().alarms(), *self._backpressure.alarms(), *([alarm("writes_failing", fault)] if fault else [])]

    def on_status_request(self) -> None:
        self._backpressure.refresh_soon()

    def on_heartbeat(self, status: WorkerStatus) -> None:
        if status.load and status.load.room is not None:
            self._note_load(status.worker, status.requests, 0 if status.leaving else status.load.room)

    def _on_prefixes(self, message: Msg) -> None:
        if self.settings.prefix_routing:
            cached = CachedPrefixes.model_validate_json(message.data)
            self._note_load(cached.worker, cached.requests, cached.room)
            self._router.note_prefixes(cached.worker, cached.hashes)

    def _note_load(self, worker: str, held: int, room: int) -> None:
        if self.settings.prefix_routing and is_name(f"to-{worker}"):  # The name will be part of a subject.
            self._router.note_load(worker, held, room, time.monotonic())

    def _room_for(self, partition: Partition, held: Counter[Partition]) -> int:
        return min(_CAPACITY - self.held, _CAPACITY_OF_A_TENANT - held[partition])

    async def _handle(self, delivery: Delivery) -> Disposition:
        address = address_of(delivery.subject)
        if address is None:
            self._partitions.report_illegal(delivery.subject)
            return Disposition.ACK
        async with self._large.turn(address[0], len(delivery.data)):
            return await self._open(*address, delivery)

    async def _open(self, tenant: str, id: str, delivery: Delivery) -> Disposition:
        run = hashlib.sha256(f"{delivery.subject} {delivery.seq} {delivery.stored_at:.6f}".encode()).hexdigest()[:32]
        request: Request | Exception
        try:
            async with self._step("parse", tenant, run, delivery):
                request, metadata = await _parsing(_parse, delivery.data)
        except Exception as error:  # noqa: BLE001 - raised again below, once there is a log to end it in.
            request, metadata = error, None
        header = self._header(tenant, id, run, delivery, request if isinstance(request, Request) else None)
        refusal = None
        if delivery.attempt == 1:  # A redelivered request may be running already, and must not be refused now.
            flood = self._backpressure.refusal_of_flood(delivery.behind, len(delivery.data))
            refusal = flood or await self._backpressure.refusal(tenant)
        with about(header):
            # Not guarded: a request without a log cannot be ended, so a failure here must leave it in its queue.
            if (start := await self.request_log.open(header, metadata, refusal)) is None:
                return Disposition.ACK
        return await self.guarded(header, delivery, lambda: self._admit(header, request, delivery, start))

    @asynccontextmanager
    async def _step(self, name: str, tenant: str, run: str, delivery: Delivery) -> AsyncIterator[None]:
        """A quarantined step takes every thread, so that a crash can have only one cause."""
        alone = delivery.attempt > CRASHES_TO_QUARANTINE
        async with self._steps.step(tenant, alone=alone, guard=self._quarantine.around(name, run, delivery.attempt)):
            yield

    def _header(self, tenant: str, id: str, run: str, delivery: Delivery, request: Request | None) -> RequestHeader:
        return RequestHeader(
            tenant=tenant,
            id=id,
            run=run,
            request_sha256=hashlib.sha256(delivery.data).hexdigest(),
            received_at=delivery.stored_at,
            deadline=delivery.stored_at + ((request and request.timeout_s) or self.context.timeout_limit_s),
            band=priority_class_of(request.priority if request else 0),
            rank=request.data_parallel_rank if request else None,
            stream=request.stream if request else True,
            traceparent=traceparent_in(delivery.headers),
        )

    async def _admit(
        self, header: RequestHeader, request: Request | Exception, delivery: Delivery, log_start: int
    ) -> Disposition:
        if isinstance(request, Exception):
            raise request
        self._check_delivery(request)
        if time.time() >= header.deadline:
            await self.request_log.end(header, self.stage, timed_out(self.stage))
            return Disposition.ACK

        is_routed = header.rank is None and self._router.has_a_choice

        def admit() -> tuple[Job, list[int]]:
            scope = "" if self.settings.share_prefix_cache else header.tenant
            job = self._admission.admit(request, seed=int(header.run[:16], 16))
            # No tenant's name holds a space, so a salt cannot reach into another tenant's scope.
            scope = f"{scope} {request.cache_salt}" if request.cache_salt else scope
            prefixes = hashes_to_look_up(scope, job.prompt) if is_routed else []
            return job.model_copy(update={"cache_scope": scope}), prefixes

        async with self._step("admit", header.tenant, header.run, delivery):
            job, prefixes = await _on_a_thread(admit, delivery.data)
        encoded = job.encode()
        if delivery.attempt == 1:
            await self._reserve_room(header.tenant, len(encoded))
        parts = await self.streams.jobs.put_parts(self.streams.jobs.subject(header.tenant, header.id), encoded)
        timer = await self.context.timers.set(header)
        fingerprint = self.startup.fingerprint_beside(self._recorded, has_tools=bool(job.turn.tools))
        item = WorkItem(
            ticket=header,
            fingerprint=job.fingerprint(fingerprint),
            job=parts,
            job_memory=memory_for_json(encoded),
            timer=timer,
            log_after=log_start - 1,
            job_after=parts[0] - 1 if delivery.attempt == 1 else 0,  # An earlier delivery may have left a copy.
            preferred_worker=self._router.choose(prefixes, time.monotonic()) if prefixes else None,
        )
        if not await self.has_log(item):
            await clean_up(self.streams, header, item, own=False)
            return Disposition.NAK  # If the broker lost the log, the request starts again. A purged one is not queued.
        await (self.enqueue("compile", item) if job.constraint else self.accept(item, job))
        return Disposition.ACK

    def _check_delivery(self, request: Request) -> None:
        name, topology, limit_s = self.settings.model_name, self.startup.topology, self.context.timeout_limit_s
        if request.model is not None and request.model != name:
            raise invalid_request(f"This deployment serves `{name}`. Name that, or leave `model` out.", "model")
        if request.timeout_s is not None and request.timeout_s > limit_s:
            raise invalid_request(f"`timeout_s` must be at most {limit_s:g}.", "timeout_s")
        if request.data_parallel_rank is not None and not topology.has_rank(request.data_parallel_rank):
            message = f"`data_parallel_rank` must be below {topology.data_parallel_size}, the deployment's size."
            raise invalid_request(message, "data_parallel_rank")

    async def _reserve_room(self, tenant: str, job_bytes: int) -> None:
        if why := await self._backpressure.refusal(tenant, job_bytes):
            raise RequestError("overloaded" if why.retryable else "too_large", self.stage, why.message)
        if self._backpressure.queued(tenant) >= self.settings.max_queued:
            message = f"This tenant has {self.settings.max_queued} requests waiting, the limit. Try again later."
            raise RequestError("overloaded", self.stage, message)
        self._backpressure.reserve(tenant, job_bytes)

    async def _check(self, tenant: str, question: Msg) -> CheckAnswer:
        async with self._steps.step(tenant):
            request = await _parsing(parse_request, question.data)
            self._check_delivery(request)
            job = await _on_a_thread(lambda: self._admission.admit(request, seed=0), question.data)
        answer = CheckAnswer(ok=True, checked_at_end=())
        if job.constraint:
            answer = await ask_compile(self.streams, tenant, job.constraint)
        if not answer.ok:
            return answer
        answer = answer.model_copy(update={"prompt_tokens": len(job.prompt)})
        if PROMPT_HEADER in (question.headers or {}):
            pieces = self.startup.output_format.vocabulary.pieces
            prompt = b"".join([pieces[token] for token in job.prompt]).decode(errors="replace")
            answer = answer.model_copy(update={"prompt": prompt})
            if len(answer.encode()) > self.connection.max_payload:
                raise RequestError("too_large", self.stage, "The prompt is too large to show in one broker message.")
        return answer

    async def _tokenize(self, tenant: str, question: Msg) -> CheckAnswer:
        async with self._steps.step(tenant):
            return await _on_a_thread(
                lambda: self._admission.tokenize(TokenQuestion.model_validate(json.loads(question.data))), question.data
            )


async def _on_a_thread(work: Callable[[], T], body: bytes = b"") -> T:
    """Give the `body` if the work may tokenize it."""
    # A thread that hangs must not hold up the exit.
    return await anyio.to_thread.run_sync(releasing_memory, work, len(body), abandon_on_cancel=True)


async def _parsing(parse: Callable[[bytes], T], body: bytes) -> T:
    return parse(body) if len(body) <= _SMALL_BODY_BYTES else await _on_a_thread(lambda: parse(body))


def _parse(body: bytes) -> tuple[Request | RequestError, Metadata]:
    """Returns the request or its error, and in both cases the metadata for the result."""
    try:
        request = parse_request(body)
    except RequestError as error:
        return error, metadata_of(body)
    return request, request.metadata
