"""Decode's loop: claim a request, rebuild it from its log, run it, and store its tokens."""

import hashlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable

import anyio
from anyio.abc import TaskStatus

from ....schemas.errors import RequestError
from ....schemas.job import Job
from ....schemas.status import DecodeLoad, Weights
from ....schemas.tokens import Claim, Cleared, Release
from ....schemas.work import RequestHeader, WorkItem
from ....stages.decode.batch import Model
from ....stages.decode.engine import Engine, EngineOptions, MaskThreadsWedged, Update
from ....stages.grammar.matchers import Matchers
from ...broker.partitions import StageLanes
from ...broker.stream import Conflict
from ...broker.work_queue import Delivery, Outcome, WorkQueue
from ...config.deployment import check_record, hold_to_record
from ...observability.metrics import CACHED_TOKENS, FIRST_TOKEN, KV_USE, PROMPT_TOKENS, TAKEOVERS
from ...requests.backpressure import Backpressure
from ...requests.history import History, read_history
from ...requests.log import kills_workers, timed_out
from ...startup import Startup
from ..base import Context, ItemWorker
from .engine_thread import EngineThread
from .token_writer import TokenWriter, has_ended

log = logging.getLogger(__name__)

_PROBATION_TOKENS = 64
_RATE_WINDOW_S = 3


def load_real_model(startup: Startup) -> Model:
    from ....stages.decode.model import ModelOptions, load_model

    settings = startup.settings
    options = ModelOptions(
        device=settings.device,
        dtype=settings.dtype,
        quantization=settings.quantization,
        compute_dtype=settings.compute_dtype,
        max_model_len=startup.max_model_len,
        kv_cache_bytes=settings.kv_cache_size,
        memory_share=settings.gpu_memory_utilization,
        max_num_seqs=settings.max_num_seqs,
        tensor_parallel_size=startup.topology.tensor_parallel_size,
        threads=settings.threads,
        kernels=settings.kernels,
    )
    return load_model(startup.checkpoint_with_weights(), options)


class DecodeWorker(ItemWorker):
    stage = "decode"

    def __init__(self, context: Context, load_model: Callable[[Startup], Model] = load_real_model) -> None:
        super().__init__(context)
        self._load_model = load_model
        self._engine = EngineThread(self._build_engine, self._on_updates)
        self._pressure = Backpressure(self.streams)
        self._writers: dict[str, TokenWriter] = {}
        self._claim_numbers = itertools.count()
        self._tokens_by_second: deque[list[int]] = deque(maxlen=_RATE_WINDOW_S + 1)
        self._weights_hash: str | None = None
        self._leaving = False
        self._suspects = 0
        self._probation = anyio.Lock()
        self._queue = WorkQueue(
            StageLanes(self.streams.work, self.stage, self.startup.topology.rank),
            self.handle,
            capacity=self.settings.max_num_seqs,
            lease_s=self.settings.lease,
            is_open=self._takes_work,
            spread=True,
        )
        KV_USE.set_function(lambda: self._engine.load[2] / max(self._engine.load[3], 1))

    @property
    def held(self) -> int:
        return self._queue.held

    def load(self) -> DecodeLoad:
        running, waiting, used, total = self._engine.load
        now = int(time.monotonic())
        recent = sum(count for second, count in self._tokens_by_second if now - _RATE_WINDOW_S <= second < now)
        rate = round(recent / _RATE_WINDOW_S, 1)
        return DecodeLoad(running=running, waiting=waiting, kv_pages_used=used, kv_pages_total=total, tokens_per_s=rate)

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        async with anyio.create_task_group() as tasks:
            # Checked before the slow loading, and recorded after it: a worker that fails to load binds nobody.
            weights = await self._describe_weights()
            await check_record(self.streams, self.startup, weights)
            await tasks.start(self._run_engine)
            self.weights = weights if weights.revision else await self._describe_weights()
            self._weights_hash = hashlib.sha256(self.weights.encode()).hexdigest()[:16]
            await hold_to_record(self.streams, self.startup, self.weights)
            await self._pressure.refresh()
            tasks.start_soon(self._pressure.refresh_for_ever)
            await tasks.start(self._queue.serve)
            task_status.started("")

    async def _describe_weights(self) -> Weights:
        return await anyio.to_thread.run_sync(self.startup.describe_weights, abandon_on_cancel=True)

    async def drain(self) -> None:
        self._leaving = True
        await self._empty_the_engine()

    async def work_on(self, item: WorkItem, delivery: Delivery) -> Outcome:
        ticket = item.ticket
        records, last = await self.request_log.read(ticket, item.log_after)
        history = read_history(records)
        if history.last_claim and history.last_claim.item != delivery.seq:
            return Outcome.DONE  # A duplicate. The item that was claimed stays queued until the request ends.
        if not records or history.end or history.condemned or time.time() >= ticket.deadline:
            await self.request_log.end(
                ticket, kills_workers(self.stage) if history.condemned else timed_out(self.stage)
            )
            if not history.last_claim:
                await self.request_log.discard(item)
            return Outcome.DONE
        job = await self.load_job(item)
        if len(job.prompt) + job.sampling.max_tokens > self.startup.max_model_len:
            message = f"The decode worker holds {self.startup.max_model_len} tokens, fewer than admission allows."
            raise RequestError("context_length", self.stage, message, "max_tokens")
        if history.tokens and history.last_claim and history.last_claim.weights not in (None, self._weights_hash):
            message = "The deployment's weights changed while the request ran. Send it again."
            raise RequestError("internal", self.stage, message)
        if not history.last_claim:
            # Before the claim, so that whoever sees a claim can leave the ending to detokenize.
            await self.enqueue("detokenize", item)
        if history.suspect:
            return await self._run_alone(ticket, job, history, last, delivery)
        if self._suspects or self._leaving:
            return Outcome.GIVE_BACK
        return await self._run(ticket, job, history, last, delivery, lambda: None)

    async def _run_alone(
        self, ticket: RequestHeader, job: Job, history: History, last: int, delivery: Delivery
    ) -> Outcome:
        """Give every other request back until this one has shown whether it is what kills workers."""
        log.warning("runs alone after %d deaths", history.deaths)
        on_probation = False

        def end_probation() -> None:
            nonlocal on_probation
            if on_probation:
                on_probation = False
                self._suspects -= 1
                self._probation.release()
                self._queue.poke()

        self._suspects += 1
        await self._probation.acquire()
        on_probation = True
        try:
            await self._empty_the_engine()
            return (
                Outcome.GIVE_BACK
                if self._leaving
                else await self._run(ticket, job, history, last, delivery, end_probation)
            )
        finally:
            end_probation()

    async def _run(
        self,
        ticket: RequestHeader,
        job: Job,
        history: History,
        last: int,
        delivery: Delivery,
        on_cleared: Callable[[], None],
    ) -> Outcome:
        run, owner, alone = ticket.run, f"{self.context.name}.{next(self._claim_numbers)}", history.suspect
        writer = self._writers[owner] = TokenWriter(self.streams.tokens, ticket, owner, last, self._write_interval_s)
        claimed, starting = False, not history.tokens
        try:
            await writer.append(Claim(run=run, owner=owner, item=delivery.seq, alone=alone, weights=self._weights_hash))
            claimed = True
            writer.announced = history.transitions
            if history.last_claim:
                TAKEOVERS.labels("death" if history.abandoned else "handover").inc()
                log.info("resumed after %d tokens", len(history.tokens))
            self._engine.add(owner, job, history.tokens)
            while True:
                if not await writer.wait(min(1.0, self.settings.lease / 4)):
                    await writer.check_ownership()
                    continue
                ended = await writer.flush()
                if starting and writer.written:
                    starting = False
                    FIRST_TOKEN.observe(time.time() - ticket.received_at)
                    PROMPT_TOKENS.inc(len(job.prompt))
                    CACHED_TOKENS.inc(writer.cached_tokens)
                if ended:
                    return Outcome.DONE
                if writer.interrupted:
                    await writer.append(Release(run=run, owner=owner))
                    return Outcome.GIVE_BACK
                if alone and writer.written >= _PROBATION_TOKENS:
                    alone = False
                    await writer.append(Cleared(run=run, owner=owner))
                    on_cleared()
        except Conflict as conflict:
            if claimed and has_ended(conflict):
                return Outcome.DONE
            log.info("another worker has written to its log")
            # A claim that lost a race was not fenced: the lease is still ours, so let someone read the log afresh.
            return Outcome.FENCED if claimed else Outcome.GIVE_BACK
        finally:
            del self._writers[owner]
            self._engine.remove(owner)

    async def _empty_the_engine(self) -> None:
        while self._writers:
            for writer in self._writers.values():
                writer.interrupt()
            await anyio.sleep(0.005)

    async def _run_engine(self, *, task_status: TaskStatus[None]) -> None:
        try:
            await self._engine.serve(task_status=task_status)
        except MaskThreadsWedged:
            with anyio.move_on_after(3):
                await self.drain()
            raise

    def _build_engine(self) -> Engine:
        settings, output_format = self.settings, self.startup.output_format
        options = EngineOptions(
            max_num_seqs=settings.max_num_seqs,
            prefix_caching=settings.prefix_caching,
            drafts=settings.drafts,
            jump_forward=settings.jump_forward,
        )
        return Engine(self._load_model(self.startup), output_format, Matchers(output_format.vocabulary).open, options)

    def _on_updates(self, updates: list[Update]) -> None:
        for update in updates:
            if writer := self._writers.get(update.key):
                writer.take(update)
        second = int(time.monotonic())
        if not self._tokens_by_second or self._tokens_by_second[-1][0] != second:
            self._tokens_by_second.append([second, 0])
        self._tokens_by_second[-1][1] += sum(len(update.tokens) for update in updates)

    def _takes_work(self) -> bool:
        _, waiting, used, total = self._engine.load
        short_of_pages = waiting > 0 and used > total / 2
        return not (self._leaving or self._suspects or short_of_pages) and self._pressure.has_room_for_endings()

    def _write_interval_s(self) -> float:
        """Longer as the streams grow many, which keeps the number of writes a second within what Python can do."""
        return 0.05 if len(self._writers) < 8 else 0.1 if len(self._writers) < 128 else 0.2
