"""The compile worker: compiles each job's constraint, and queues the job for decode or ends it."""

import time

import anyio
from anyio.abc import TaskStatus

from ...schemas.errors import Failure
from ...schemas.grammar import Constraint, Grammar
from ...schemas.status import CheckAnswer
from ...schemas.work import WorkItem
from ...stages.compile.compiler import Compiler
from ...stages.compile.room import with_room
from ..broker.connection import Msg
from ..broker.partitions import StagePartitions
from ..broker.work_queue import Delivery, Disposition, WorkQueue
from ..observability.metrics import COMPILE_TIME, GRAMMAR_CACHE_HITS, GRAMMAR_CACHE_MISSES
from ..requests.jobs import clean_up, memory_for_grammar
from .base import Context, ItemWorker
from .checks import constraint_asked_about, serve_checks
from .turns import TenantTurns

# Far above the number of child processes, so that a small schema is taken from the queue while slow ones wait here.
_CAPACITY = 256
# A job is in memory while it waits for a child, so few of a tenant's large ones are loaded at a time.
_SMALL_JOB_MEMORY = 512 * 1024
_LARGE_JOBS_OF_A_TENANT = 4


class CompileWorker(ItemWorker):
    stage = "compile"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._compiler = Compiler(self.startup.checkpoint.vocabulary)
        self._large = TenantTurns(_LARGE_JOBS_OF_A_TENANT, free_up_to=_SMALL_JOB_MEMORY)
        self._exported_hits = self._exported_misses = 0
        partitions = StagePartitions(self.streams.work, self.stage)
        self._queue = WorkQueue(partitions, self.handle, capacity=_CAPACITY, lease_s=self.settings.lease)

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        async with self._compiler, anyio.create_task_group() as tasks:
            await tasks.start(serve_checks, self.connection, self.subjects.compile_check("*"), self._check)
            await tasks.start(self._queue.serve)
            task_status.started("")

    async def work_on(self, item: WorkItem, delivery: Delivery) -> Disposition:
        async with self._large.turn(item.ticket.tenant, item.job_memory):
            return await self._compile_job(item)

    async def _compile_job(self, item: WorkItem) -> Disposition:
        header = item.ticket
        job = await self.load_job(item)
        assert job.constraint is not None
        outcome: Grammar | Failure | None = None

        async def give_up_once_ended() -> None:
            await anyio.sleep(1)
            while (await self.request_log.peek(header, self.stage)).is_live:  # noqa: ASYNC110
                await anyio.sleep(1)
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(give_up_once_ended)
            outcome = await self._compile(job.constraint, header.tenant)
            tasks.cancel_scope.cancel()
        if isinstance(outcome, Grammar) and outcome.outline:
            outcome = await anyio.to_thread.run_sync(with_room, job, outcome, self.startup.output_format)
        if isinstance(outcome, Grammar):
            jobs, encoded = self.streams.jobs, outcome.encode()
            parts = await jobs.put_parts(jobs.subject(header.tenant, header.id), encoded)
            memory = item.job_memory + memory_for_grammar(encoded)
            item = item.model_copy(update={"grammar": parts, "job_memory": memory})
            if await self.has_log(item):
                await self.accept(item, job, outcome)
                return Disposition.ACK
            await self.request_log.end_without_log(header, item.job)
        else:
            await self.request_log.end(header, self.stage, outcome, job=item.job)
        await clean_up(self.streams, header, item, own=False)
        return Disposition.ACK

    async def _compile(self, constraint: Constraint, tenant: str) -> Grammar | Failure:
        started = time.perf_counter()
        outcome = await self._compiler.compile(constraint, tenant=tenant)
        COMPILE_TIME.observe(time.perf_counter() - started)
        GRAMMAR_CACHE_HITS.inc(self._compiler.cache_hits - self._exported_hits)
        GRAMMAR_CACHE_MISSES.inc(self._compiler.cache_misses - self._exported_misses)
        self._exported_hits, self._exported_misses = self._compiler.cache_hits, self._compiler.cache_misses
        return outcome

    async def _check(self, tenant: str, question: Msg) -> CheckAnswer:
        outcome = await self._compile(await constraint_asked_about(self.streams, question.data), tenant)
        if isinstance(outcome, Failure):
            return CheckAnswer(ok=False, error=outcome)
        return CheckAnswer(ok=True, backend=outcome.backend, checked_at_end=outcome.checked_at_end)
