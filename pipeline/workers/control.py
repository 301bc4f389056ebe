"""Answers `control.status` and `control.world_size`, and makes the worker known. Every stage serves them.

There is no queue group, because a frozen member would swallow requests just when an operator needs the status. So every
worker receives each status request, and waits: those that listen to heartbeats in the order of their names, and the
others after them. The first to wake lists the reply subjects on `answering`, and the others drop them.

Invariant: two workers may both answer a request, but none goes unanswered because a worker had already died or frozen.
"""

import json
import logging
import os
import random
import socket
from contextlib import AsyncExitStack, suppress
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import anyio
from anyio.abc import TaskStatus
from prometheus_client import generate_latest

from ...schemas.errors import failure
from ...schemas.status import Alarm, Status, TopologyStatus, WorkerStatus
from ...schemas.subjects import work_address_of
from ..broker.connection import ApiError, Msg
from ..config.deployment import GatewayView, StageView, recorded_weights
from ..observability.alarms import alarm, diagnosed
from ..observability.metrics import dropped_counts
from .base import Worker
from .heartbeats import LiveWorkers, send_heartbeats, workers_now
from .service_discovery import VERSION, answering_discovery

log = logging.getLogger(__name__)

_JETSTREAM_TIMEOUT_S = 1.5
_LISTING_TIMEOUT_S = 6.0
# Were every worker to listen, a heartbeat from each would be delivered to each.
_LISTENING_STAGES = ("admission", "gateway")
_STAGGER_S = 0.1
_WAIT_FOR_LISTENERS_S = (0.4, 0.7)
_MAX_WAITING = 256


class ControlService:
    def __init__(self, worker: Worker, stage: str, deployment: StageView | GatewayView) -> None:
        self._worker, self._stage, self._deployment = worker, stage, deployment
        self._connection, self._subjects = worker.connection, worker.subjects
        self._workers = LiveWorkers(self._connection, worker.on_heartbeat)
        self._replies: set[str] = set()
        self._asked = anyio.Event()

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        subscribe, discovery, control = self._connection.subscribe, self._subjects.discovery, self._subjects.control
        services = self._worker.settings.nats_service_prefix
        async with (
            subscribe(discovery("answering"), self._on_answering),
            subscribe(discovery("metrics"), self._on_metrics),
            subscribe(control("status"), self._on_status),
            subscribe(control("world_size"), self._on_world_size),
            answering_discovery(self._connection, services, self._describe, self._worker.counts),
            AsyncExitStack() as listening,
            anyio.create_task_group() as tasks,
        ):
            if self._stage in _LISTENING_STAGES:
                await listening.enter_async_context(self._workers.listening())
            await tasks.start(send_heartbeats, self._connection, self._describe)
            task_status.started()
            await self._answer_status_requests()

    async def _answer_status_requests(self) -> None:
        while True:
            await self._asked.wait()
            await anyio.sleep(self._delay_s())
            # One status answers every request that came before it.
            replies, self._replies, self._asked = self._replies, set(), anyio.Event()
            if not replies:
                continue
            try:
                await self._connection.publish(self._subjects.discovery("answering"), " ".join(replies).encode())
                status = _within(self._connection.max_payload, await self._status())
                for reply in replies:
                    await self._connection.publish(reply, status)
            except Exception:
                log.exception("a status request was not answered")

    def _delay_s(self) -> float:
        if self._stage not in _LISTENING_STAGES:
            return random.uniform(*_WAIT_FOR_LISTENERS_S)
        listeners = (each.worker for each in self._workers.last_known() if each.stage in _LISTENING_STAGES)
        return _STAGGER_S * sum(name < self._worker.context.name for name in listeners)

    async def _live_workers(self) -> list[WorkerStatus]:
        heard = await (self._workers.current() if self._stage in _LISTENING_STAGES else workers_now(self._connection))
        workers = [*(each for each in heard if each.worker != self._worker.context.name), self._describe()]
        return sorted(workers, key=lambda each: (each.stage, each.rank or 0, each.worker))

    async def _status(self) -> Status:
        workers = await self._live_workers()
        stored: dict[str, Any] = {"queues": {}, "storage": {}}
        found: list[Alarm] = []
        try:
            stored = await self._read_streams()
        except TimeoutError:
            found.append(alarm("jetstream_unavailable", "The broker's JetStream does not answer."))
        except ApiError as error:
            log.warning("the broker refused to describe a stream: %s", error)
            found.append(alarm("jetstream_unavailable", f"The broker's JetStream fails with error {error.code}."))
        deployment, topology = self._deployment.current, self._deployment.topology
        status = Status(
            model=deployment.model,
            max_model_len=deployment.max_model_len or 0,  # A gateway that has seen no stage may not know it.
            reasoning_parser=deployment.reasoning_parser,
            tool_call_parser=deployment.tool_call_parser,
            topology=TopologyStatus(
                data_parallel_size=topology.data_parallel_size,
                tensor_parallel_size=topology.tensor_parallel_size,
                world_size=topology.world_size(),
            ),
            workers=tuple(workers),
            **stored,
        )
        return diagnosed(status, found)

    async def _read_streams(self) -> dict[str, Any]:
        """The fields of the status that come from JetStream. Its calls are retried for ever, so they need a limit."""
        streams = self._worker.streams
        with anyio.fail_after(_JETSTREAM_TIMEOUT_S):
            queues = {"admission": (await streams.requests.info())["state"]["messages"]}
        with anyio.fail_after(_LISTING_TIMEOUT_S):
            queues |= dict.fromkeys(("compile", "decode", "detokenize"), 0)
            for subject, count in (await streams.work.counts(streams.work.subject(">"))).items():
                if address := work_address_of(subject):
                    queues[address.stage] = queues.get(address.stage, 0) + count
            storage = {str(kind): use for kind, use in (await streams.use()).items()}
            return {"queues": queues, "storage": storage, "weights": await recorded_weights(streams)}

    def _describe(self) -> WorkerStatus:
        topology, decodes = self._deployment.topology, self._stage == "decode"
        return WorkerStatus(
            worker=self._worker.context.name,
            stage=self._stage,
            pid=os.getpid(),
            host=socket.gethostname(),
            requests=self._worker.held,
            handled=self._worker.counts.requests,
            rank=topology.rank if decodes else None,
            data_parallel_size=topology.effective_data_parallel_size if decodes else None,
            engine_start_index=topology.ranks.start,
            engine_count=len(topology.ranks),
            load=self._worker.load(),
            version=VERSION,
            template=self._worker.template_findings,
            alarms=tuple(self._worker.alarms()) or None,
            dropped=dropped_counts() or None,
        )

    async def _on_answering(self, message: Msg) -> None:
        self._replies -= set(message.data.decode(errors="replace").split(" "))

    async def _on_metrics(self, message: Msg) -> None:
        if self._connection.may_answer(message):
            headers = {"Headrace-Worker": self._worker.context.name, "Headrace-Stage": self._stage}
            await self._connection.publish(message.reply, generate_latest(), headers=headers)

    async def _on_status(self, message: Msg) -> None:
        if self._connection.may_answer(message) and len(self._replies) < _MAX_WAITING:
            self._worker.on_status_request()
            self._replies.add(message.reply)
            self._asked.set()

    async def _on_world_size(self, message: Msg) -> None:
        why = failure("invalid_request", "admission", 'Send nothing, or {"include_dp": false}.', "include_dp")
        answer: dict[str, object] = {"error": why.model_dump()}
        with suppress(ValueError, RecursionError):
            match json.loads(message.data or b"{}"):
                case dict(body) if body.keys() <= {"include_dp"} and isinstance(body.get("include_dp"), bool | None):
                    include_dp = body.get("include_dp") is not False
                    answer = {"world_size": self._deployment.topology.world_size(include_dp=include_dp)}
        if self._connection.may_answer(message):
            await self._connection.publish(message.reply, json.dumps(answer).encode())


def _within(limit: int, status: Status) -> bytes:
    """The status as one message. With thousands of workers, it lists only the first of each stage."""
    workers, most = status.workers, len(status.workers)
    while len(data := status.encode()) > limit and most:
        most //= 2
        kept = [each for _, same in groupby(workers, attrgetter("stage")) for each in islice(same, most)]
        status = status.model_copy(update={"workers": tuple(kept), "alarms": status.alarms[: most + 1]})
    return data
