"""The control subjects. Any stage can answer them, and learns who else is alive by calling the roll.

They are not served by a queue group, in which a frozen member would swallow questions just when they matter. Every
stage hears a question about status; they wait in the order of their names, and the first to move tells the rest.
"""

import json
import os
import socket
from contextlib import suppress

import anyio
from anyio.abc import TaskStatus
from prometheus_client import generate_latest

from ...schemas.errors import failure
from ...schemas.status import Status, TopologyStatus, WorkerStatus
from ..broker.connection import Msg
from ..config.deployment import recorded_weights
from .base import Worker

_ROLL_CALL_S = 0.75
_STAGGER_S = 0.1
_MAX_WAITING = 256


class Control:
    def __init__(self, worker: Worker, stage: str) -> None:
        self._worker, self._stage = worker, stage
        self._connection, self._subjects = worker.connection, worker.subjects
        self._known: dict[str, WorkerStatus] = {}
        self._awaited: set[str] = set()
        self._all_here = anyio.Event()
        self._replies: set[str] = set()
        self._asked = anyio.Event()

    async def serve(self, *, task_status: TaskStatus[None]) -> None:
        subscribe, of = self._connection.subscribe, self._subjects.of
        async with (
            subscribe(of("roll.here"), self._on_here),
            subscribe(of("roll.call"), self._on_roll_call),
            subscribe(of("roll.answering"), self._on_answering),
            subscribe(of("roll.metrics"), self._on_metrics),
            subscribe(of("control.status"), self._on_status),
            subscribe(of("control.world_size"), self._on_world_size),
        ):
            await self._connection.publish(of("roll.call"))
            task_status.started()
            try:
                await self._answer_for_ever()
            finally:
                with anyio.move_on_after(1, shield=True):
                    await self._connection.publish(of("roll.here"), self._describe(leaving=True).encode())

    async def _answer_for_ever(self) -> None:
        while True:
            await self._asked.wait()
            await anyio.sleep(_STAGGER_S * sum(name < self._worker.context.name for name in self._known))
            # One look serves everyone who asked before it.
            replies, self._replies, self._asked = self._replies, set(), anyio.Event()
            if not replies:
                continue
            await self._connection.publish(self._subjects.of("roll.answering"), " ".join(replies).encode())
            status = (await self._status()).encode()
            for reply in replies:
                await self._connection.publish(reply, status)

    async def _status(self) -> Status:
        self._awaited, self._all_here = {*self._known, self._worker.context.name}, anyio.Event()
        await self._connection.publish(self._subjects.of("roll.call"))
        with anyio.move_on_after(_ROLL_CALL_S):
            await self._all_here.wait()
        for silent in self._awaited:
            self._known.pop(silent, None)

        startup, streams = self._worker.startup, self._worker.streams
        queues = {"admission": (await streams.requests.info())["state"]["messages"]}
        queues |= dict.fromkeys(("compile", "decode", "detokenize"), 0)
        for subject, count in (await streams.work.counts(self._subjects.of("work.>"))).items():
            stage = subject.split(".")[2]
            queues[stage] = queues.get(stage, 0) + count
        topology = startup.topology
        return Status(
            model=startup.deployment.model,
            max_model_len=startup.max_model_len,
            reasoning_parser=startup.deployment.reasoning_parser,
            tool_call_parser=startup.deployment.tool_call_parser,
            topology=TopologyStatus(
                data_parallel_size=topology.data_parallel_size,
                tensor_parallel_size=topology.tensor_parallel_size,
                world_size=topology.world_size(),
            ),
            workers=tuple(sorted(self._known.values(), key=lambda each: (each.stage, each.rank or 0, each.worker))),
            queues=queues,
            storage={str(kind): use for kind, use in (await streams.use()).items()},
            weights=await recorded_weights(streams),
        )

    def _describe(self, leaving: bool | None = None) -> WorkerStatus:
        topology, decodes = self._worker.startup.topology, self._stage == "decode"
        return WorkerStatus(
            worker=self._worker.context.name,
            stage=self._stage,
            pid=os.getpid(),
            host=socket.gethostname(),
            requests=self._worker.held,
            rank=topology.rank if decodes else None,
            data_parallel_size=topology.effective_data_parallel_size if decodes else None,
            engine_start_index=topology.ranks.start,
            engine_count=len(topology.ranks),
            load=self._worker.load(),
            leaving=leaving,
        )

    async def _on_roll_call(self, _: Msg) -> None:
        await self._connection.publish(self._subjects.of("roll.here"), self._describe().encode())

    async def _on_here(self, message: Msg) -> None:
        status = WorkerStatus.model_validate_json(message.data)
        self._known[status.worker] = status
        if status.leaving:
            del self._known[status.worker]
        self._awaited.discard(status.worker)
        if not self._awaited:
            self._all_here.set()

    async def _on_answering(self, message: Msg) -> None:
        self._replies -= set(message.data.decode().split(" "))

    async def _on_metrics(self, message: Msg) -> None:
        if self._connection.may_answer(message):
            headers = {"Headrace-Worker": self._worker.context.name, "Headrace-Stage": self._stage}
            await self._connection.publish(message.reply, generate_latest(), headers=headers)

    async def _on_status(self, message: Msg) -> None:
        if self._connection.may_answer(message) and len(self._replies) < _MAX_WAITING:
            self._replies.add(message.reply)
            self._asked.set()

    async def _on_world_size(self, message: Msg) -> None:
        why = failure("invalid_request", "admission", 'Send nothing, or {"include_dp": false}.', "include_dp")
        answer: dict[str, object] = {"error": why.model_dump()}
        with suppress(ValueError, RecursionError):
            match json.loads(message.data or b"{}"):
                case dict(body) if body.keys() <= {"include_dp"} and isinstance(body.get("include_dp"), bool | None):
                    include_dp = body.get("include_dp") is not False
                    answer = {"world_size": self._worker.startup.topology.world_size(include_dp=include_dp)}
        if self._connection.may_answer(message):
            await self._connection.publish(message.reply, json.dumps(answer).encode())
