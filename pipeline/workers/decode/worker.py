"""The decode worker: reads a request's log, claims it, runs it on the engine, and appends its tokens.

Invariant: a takeover is the same code as a start. The engine gets the job and the logged tokens, and goes on from them,
even inside a JSON string. The claim fences the previous owner, so tokens that it had not stored are never seen.
"""

import hashlib
import itertools
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

import anyio
from anyio.abc import TaskStatus

from ....schemas.errors import LOST_MESSAGE, POISON_MESSAGE, Failure, RequestError, failure, timed_out
from ....schemas.job import Job
from ....schemas.status import CachedPrefixes, DecodeLoad, Weights
from ....schemas.tokens import Claim, Cleared, Release
from ....schemas.work import RequestHeader, WorkItem
from ....stages.decode.batch import Model
from ....stages.decode.engine import Engine, EngineOptions, MaskThreadsWedged, Update
from ....stages.decode.scheduling.priority import Group, ahead_of, is_shut_out
from ....stages.grammar.matchers import Matchers
from ...broker.background import keep_running_or_exit
from ...broker.fair_scheduler import Partition
from ...broker.partitions import DecodePartitions
from ...broker.work_queue import Delivery, Disposition, WorkQueue
from ...config.deployment import check_record, hold_to_record
from ...observability.metrics import CACHED_TOKENS, FIRST_TOKEN, KV_USE, PROMPT_TOKENS, TAKEOVERS
from ...requests.backpressure import Backpressure
from ...requests.jobs import clean_up
from ...requests.state import CRASHES_ALONE_TO_POISON, CRASHES_TO_QUARANTINE, LogStatus, RequestState
from ...routing.prefixes import hashes_to_announce
from ...startup import Startup
from ..base import Context, ItemWorker
from ..memory_budget import MemoryBudget
from ..watchdog import Stall
from .engine_thread import EngineThread
from .recent_speed import RecentSpeed
from .token_writer import Fenced, TokenWriter

log = logging.getLogger(__name__)

_STUCK_MASKS_BEFORE_RESTART = 64
_QUARANTINE_TOKENS = 64
# After this long without progress the worker takes no more requests, since they would only wait for its engine.
_STALLED_S = 2.0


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
        self.stall: Stall = Stall(self._engine.progress, self.settings.step_timeout)
        self._backpressure = Backpressure(self.streams)
        self._budget = MemoryBudget(self.settings.max_num_seqs)
        self._writers: dict[str, TokenWriter] = {}
        self._claim_numbers = itertools.count()
        self._recent = RecentSpeed()
        self._weights_hash: str | None = None
        self._quarantine = anyio.Lock()
        self._partitions = DecodePartitions(self.streams.work, self.startup.topology.rank, context.name)
        self._queue = WorkQueue(
            self._partitions,
            self.handle,
            capacity=self.settings.max_num_seqs,
            lease_s=self.settings.lease,
            accepts_work=self._accepts_work,
            spread=True,
            room_for=self._room_for,
            may_pull=self._budget.has_room,
        )
        KV_USE.set_function(lambda: self._engine.load.pages_used / max(self._engine.load.pages_total, 1))

    def load(self) -> DecodeLoad:
        running, waiting, used, total = self._engine.load
        return DecodeLoad(
            running=running,
            waiting=waiting,
            kv_pages_used=used,
            kv_pages_total=total,
            room=self._room(self.held),
            tokens_per_s=self._recent.tokens_per_s(time.monotonic()),
            first_token_ms=self._recent.first_token_ms(time.monotonic()),
        )

    async def serve(self, *, task_status: TaskStatus[str]) -> None:
        async with anyio.create_task_group() as tasks:
            # The weights are recorded only after loading, so that a worker that fails to load does not fix them.
            weights = await self._describe_weights()
            await check_record(self.streams, self.startup, weights)
            await tasks.start(self._run_engine)
            self.weights = weights if weights.revision else await self._describe_weights()
            self._weights_hash = hashlib.sha256(self.weights.encode()).hexdigest()[:16]
            await hold_to_record(self.streams, self.startup, self.weights)
            await self._backpressure.refresh()
            tasks.start_soon(keep_running_or_exit, self._backpressure.refresh_forever, "measuring the storage")
            await tasks.start(self._queue.serve)
            task_status.started("")

    async def _describe_weights(self) -> Weights:
        return await anyio.to_thread.run_sync(self.startup.describe_weights, abandon_on_cancel=True)

    async def drain(self) -> None:
        self.draining = True
        await self._release_all()

    async def work_on(self, item: WorkItem, delivery: Delivery) -> Disposition:
        self._partitions.note_delivery(delivery.subject)
        with self._budget.reserve(item) as reservation:
            await reservation.granted.wait()
            return await self._decode(item, delivery)

    async def _decode(self, item: WorkItem, delivery: Delivery) -> Disposition:
        header = item.ticket
        state, tokens = await self.request_log.read(header, item.log_after)
        claim = state.last_claim
        if claim and claim.item != delivery.seq:
            return Disposition.ACK  # A duplicate. The item that was claimed stays queued until the request ends.
        if why := self._reason_not_to_run(header, state):
            await self.request_log.end(header, self.stage, why, job=item.job)
            if not claim:
                await clean_up(self.streams, header, item, own=False)
            return Disposition.ACK
        job = await self.load_job(item)
        if len(job.prompt) + job.sampling.max_tokens > self.startup.max_model_len:
            message = f"The decode worker holds {self.startup.max_model_len} tokens, fewer than admission allows."
            raise RequestError("context_length", self.stage, message, "max_tokens")
        if tokens and claim and claim.weights not in (None, self._weights_hash):
            message = "The deployment's weights changed while the request ran. Send it again."
            raise RequestError("internal", self.stage, message)
        if not claim:
            if refusal := await self._backpressure.refusal_to_start(header.tenant):
                raise RequestError("overloaded", self.stage, refusal.message)
            # This precedes the claim, so that whoever sees a claim can leave the terminal event to detokenize.
            await self.enqueue("detokenize", item)
        async with AsyncExitStack() as quarantine:
            if alone := state.crashes >= CRASHES_TO_QUARANTINE:
                log.warning("quarantined after %d crashes, and runs alone", state.crashes)
                quarantine.callback(self._queue.wake)
                await quarantine.enter_async_context(self._quarantine)
                await self._release_all()
            if self.draining or (self._quarantine.locked() and not alone):
                return Disposition.NAK
            return await self._run(header, job, state, tokens, delivery.seq, quarantine if alone else None)

    def _reason_not_to_run(self, header: RequestHeader, state: RequestState) -> Failure | None:
        """A request that has ended gets a reason too, which changes nothing: its ending stands."""
        if state.crashes_alone >= CRASHES_ALONE_TO_POISON:
            return failure("internal", self.stage, POISON_MESSAGE)
        if time.time() >= header.deadline:
            return timed_out(self.stage)
        return failure("internal", self.stage, LOST_MESSAGE) if state.is_damaged or not state.is_live else None

    async def _run(
        self,
        header: RequestHeader,
        job: Job,
        state: RequestState,
        tokens: list[int],
        item_seq: int,
        quarantine: AsyncExitStack | None,
    ) -> Disposition:
        """Claim the request and run it. With `quarantine` it runs alone, until closing that lets the others back in."""
        run, owner = header.run, f"{self.context.name}.{next(self._claim_numbers)}"
        writer = self._writers[owner] = TokenWriter(self.request_log, header, state, owner, self._flush_interval_s)
        alone = quarantine is not None
        claim = Claim(run=run, owner=owner, item=item_seq, alone=alone, weights=self._weights_hash, at=time.time())
        claimed, starting, claimed_from = False, not tokens, state.status
        try:
            await writer.append(claim)
            claimed = True
            if claimed_from is not LogStatus.OPEN:
                TAKEOVERS.labels("death" if claimed_from is LogStatus.CLAIMED else "handover").inc()
                log.info("resumed after %d tokens", len(tokens))
            self._engine.add(owner, job, tokens, Group(header.band, header.tenant), state.closed_at)
            await self._announce(job, tokens, self.held)
            while True:
                if not await writer.wait(min(1.0, self.settings.lease / 4)):
                    await writer.check_ownership()
                    continue
                if writer.finished:  # Before the ending is stored, because the next turn may follow at once.
                    await self._announce(job, [*tokens, *writer.output], self.held - 1)
                ended = await writer.flush()
                if starting and writer.written:
                    starting = False
                    FIRST_TOKEN.observe(waited_s := time.time() - header.received_at)
                    self._recent.add_first_token(waited_s, time.monotonic())
                    PROMPT_TOKENS.inc(len(job.prompt))
                if ended:
                    return Disposition.ACK
                if writer.interrupted:
                    await writer.append(Release(run=run, owner=owner))
                    return Disposition.NAK
                if quarantine and writer.written >= _QUARANTINE_TOKENS:
                    await writer.append(Cleared(run=run, owner=owner))
                    await quarantine.aclose()
                    quarantine = None
        except Fenced:
            if claimed and not state.is_live:
                return Disposition.ACK
            log.info("fenced: another worker has written to the request log")
            # If the claim itself lost, the lease is still ours, and a nak makes some worker read the log again.
            return Disposition.NO_REPLY if claimed else Disposition.NAK
        finally:
            CACHED_TOKENS.inc(writer.cached_tokens if writer.written and not tokens else 0)
            del self._writers[owner]
            self._engine.remove(owner)

    async def _announce(self, job: Job, output: Sequence[int], held: int) -> None:
        if self.settings.prefix_caching:
            hashes = tuple(hashes_to_announce(job.cache_scope, (*job.prompt, *output)))
            cached = CachedPrefixes(worker=self.context.name, hashes=hashes, requests=held, room=self._room(held))
            await self.connection.publish(self.subjects.discovery("prefixes"), cached.encode())

    async def _release_all(self) -> None:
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
            mask_threads=_STUCK_MASKS_BEFORE_RESTART,
        )
        return Engine(self._load_model(self.startup), output_format, Matchers(output_format.vocabulary).open, options)

    def _on_updates(self, updates: list[Update]) -> None:
        for update in updates:
            if writer := self._writers.get(update.key):
                writer.take(update)
        self._recent.add_tokens(sum(len(update.tokens) for update in updates), time.monotonic())

    def _accepts_work(self) -> bool:
        return not self._is_paused() and self._backpressure.may_start_queued_work()

    def _is_paused(self) -> bool:
        return self.draining or self._quarantine.locked() or self.stall.seconds > _STALLED_S

    def _places(self) -> int:
        """How many requests the worker may hold. It takes no more while some wait for pages."""
        load, places = self._engine.load, self.settings.max_num_seqs
        return min(places, self.held) if load.waiting > 0 and load.pages_used > load.pages_total / 2 else places

    def _room(self, held: int) -> int:
        return 0 if self._is_paused() else max(self._places() - held, 0)

    def _room_for(self, partition: Partition, held: Counter[Partition]) -> int:
        """A full worker still takes a request that the engine would run in place of one that it holds."""
        places = self._places()
        if self.held < places:
            return places - self.held
        groups: Counter[Group] = Counter()
        for each, count in held.items():
            groups[_group_of(each)] += count
        newcomer = _group_of(partition)
        return 1 if is_shut_out(newcomer.tenant, groups) else places - ahead_of(newcomer, groups)

    def _flush_interval_s(self) -> float:
        """The interval grows with the number of requests, to keep the writes a second within what Python can do."""
        return 0.05 if len(self._writers) < 8 else 0.1 if len(self._writers) < 128 else 0.2


def _group_of(partition: Partition) -> Group:
    return Group(partition.priority_class, partition.tenant)
