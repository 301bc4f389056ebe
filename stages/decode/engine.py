"""Continuous batching: each step looks ahead, schedules, runs the model once, samples, and appends the new tokens."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...parsers.output_format import OutputFormat
from ...schemas.errors import Failure, RequestError, failure
from ...schemas.grammar import Grammar
from ...schemas.job import Job
from ..grammar.backends import BackendError
from ..grammar.matcher import Matcher
from .batch import HybridCaches, HybridModel, Model, OverlapModel, Row
from .device.memory import memory_errors
from .finishing.finisher import Finisher
from .guidance.executor import MaskExecutor
from .guidance.guide import Guide
from .guidance.lookahead import Lookahead
from .guidance.mask_threads import MaskThreadsWedged
from .options import EngineOptions
from .request import UNCONSTRAINED, EngineRequest, Slots, Update
from .sampling.sampler import Draw, Sampler
from .sampling.selection import NO_TOKEN
from .scheduling.cache_manager import CacheManager
from .scheduling.overlap import OverlapScheduler
from .scheduling.priority import DEFAULT_GROUP, Group
from .scheduling.scheduler import Scheduler
from .scheduling.states import StateSlots
from .scheduling.status import FINISHED, RUNNING
from .scheduling.windows import WindowPages
from .speculation.ngram import NgramProposer
from .speculation.policy import Acceptance, StepCost

__all__ = ["Engine", "EngineOptions", "Load", "MaskThreadsWedged", "Totals", "Update"]

log = logging.getLogger(__name__)


class Load(NamedTuple):
    running: int
    waiting: int
    pages_used: int
    pages_total: int


@dataclass(slots=True)
class Totals:
    """Counts since the engine started."""

    steps: int = 0
    fed_tokens: int = 0
    output_tokens: int = 0
    forced_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0


class Engine:
    """Not thread-safe: one thread makes every call."""

    def __init__(
        self,
        model: Model,
        dialect: OutputFormat,  # The name stays, because callers pass it by keyword.
        open_matcher: Callable[[Grammar], Matcher],
        options: EngineOptions | None = None,
    ) -> None:
        self.totals = Totals()
        self._options = options = options or EngineOptions()
        self._model, self._output_format, self._open_matcher = model, dialect, open_matcher
        self._scheduler: Scheduler[EngineRequest] = Scheduler(
            page_size=model.page_size,
            page_count=model.page_count,
            step_tokens=model.step_tokens,
            max_num_seqs=options.max_num_seqs,
            prefix_caching=options.prefix_caching,
            managers=_cache_managers(model, dialect.vocabulary.end_tokens, options),
        )
        self._overlap: OverlapScheduler | None = None
        if isinstance(model, OverlapModel) and model.supports_overlap:
            self._overlap = OverlapScheduler(model, self._scheduler)
        self._sampler = Sampler(model, dialect.vocabulary)
        self._cost, self._acceptance = StepCost(), Acceptance()
        self._executor = MaskExecutor(Lookahead(dialect.vocabulary, self._cost, options), options)
        self._requests: dict[str, EngineRequest] = {}
        self._updates: dict[str, Update] = {}
        self._skipped_forward = False

    @property
    def idle(self) -> bool:
        return not self._requests and not self._updates

    @property
    def waits_for_masks(self) -> bool:
        return self._executor.is_waiting

    def load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Load(len(scheduler.running), len(scheduler.waiting), pool.total - pool.free, pool.total)

    def add(
        self, key: str, job: Job, tokens: Sequence[int] = (), group: Group = DEFAULT_GROUP, closed_at: int | None = None
    ) -> None:
        """Start a request, or resume it from `tokens`, the output that an earlier worker logged.

        Those tokens are not reported again. Their transitions are, since that worker may have died before logging them.
        `closed_at` is the start of the last closing, if that worker logged one.
        """
        if key in self._requests or key in self._updates:
            raise ValueError(f"the engine already has the key {key!r}")
        try:
            request = self._create_request(key, job, tokens, group, closed_at)
        except Exception as error:  # noqa: BLE001 - A request's content ends that request only.
            self._updates[key] = Update(key, failure=_failure_of(key, error))
            return
        if tokens and (transitions := request.guide.take_transitions()):
            self._update(request).transitions = transitions
        if finish := request.guide.finish:
            self._update(request).finish = finish
            return
        self._requests[key] = request
        self._scheduler.add(request)
        self._executor.request_lookahead(request)

    def remove(self, key: str) -> None:
        self._updates.pop(key, None)
        if key in self._requests:
            self._finish(self._requests[key])

    def close(self) -> None:
        for key in [*self._requests, *self._updates]:
            self.remove(key)
        self._executor.close()

    def step(self) -> list[Update]:
        """Return at most one update for each request. Raises `MaskThreadsWedged`."""
        self._executor.raise_if_wedged()
        self._collect_lookaheads()
        # Updates that are ready, such as a forced opening, are returned without waiting for a forward pass. That never
        # happens twice in a row, or a steady flow of new requests could keep the model from running.
        self._skipped_forward = bool(self._updates) and not self._skipped_forward
        if not self._skipped_forward:
            if self._overlap and (launched := self._overlap.take()):
                self._run(*launched)
            elif rows := (self._overlap or self._scheduler).schedule():
                self._run(rows)
            elif not self._updates:
                self._executor.wait_for_late()
            self.totals.preemptions = self._scheduler.preemptions
        updates, self._updates = self._updates, {}
        return list(updates.values())

    def _create_request(
        self, key: str, job: Job, tokens: Sequence[int], group: Group, closed_at: int | None
    ) -> EngineRequest:
        pieces = self._output_format.vocabulary.pieces
        _check_tokens(job, tokens, len(pieces))
        guide = Guide(job, self._output_format, self._open_matcher)
        budget_s = self._options.mask_budget_s + self._options.mask_token_s * len(tokens)
        request = EngineRequest(key, job, group, guide, Acceptance(self._acceptance), budget_s)
        if job.sampling.close_on_length or job.sampling.repetition:
            request.finisher = Finisher(job, self._output_format, guide)
        for position, token in enumerate(tokens):
            if request.finisher and position == closed_at:
                request.finisher.close()
            guide.advance(token)
            if request.finisher:
                request.finisher.advance(token)
        if request.finisher:
            request.finisher.closings.clear()  # Each was logged with the token that caused it.
        request.tokens += tokens
        if self._options.drafts:
            request.proposer = NgramProposer(pieces, request.tokens, len(job.prompt) + job.sampling.max_tokens)
        return request

    def _collect_lookaheads(self) -> None:
        """Unblock each request whose lookahead is ready, after appending the forced tokens that it starts with."""
        for request, slots in self._executor.collect():
            if isinstance(slots, Exception):
                self._finish(request, _failure_of(request.key, slots))
                continue
            if not request.needs_logits(slots[0]):
                slots = slots[self._append_tokens(request, slots, {}) :]
                if request.status is FINISHED:
                    continue
            if len(request.tokens) > self._scheduler.capacity:
                message = f"The request outgrew the server's cache of {self._scheduler.capacity} tokens. Shorten it."
                self._finish(request, failure("context_length", "decode", message))
            elif slots:
                request.slots = slots
                self._scheduler.unblock(request, request.tokens_to_feed())
            else:
                self._executor.request_lookahead(request)

    def _run(self, rows: dict[EngineRequest, Row], launched: Tensor | None = None) -> None:
        """`launched` has the rows' hidden states, if overlap scheduling has already started their forward pass."""
        started = time.perf_counter()
        try:
            with memory_errors():
                draws = self._forward(rows, launched)
        except MemoryError:
            if launched is None:  # An overlapped step has nothing to undo: an ordinary step will retry its rows.
                self._handle_out_of_memory(rows)
            return
        for request, row in rows.items():
            if (own := draws.get(request)) and not self._append_plain_token(request, own[0].token):
                self._scheduler.block(request)
                self._executor.request_lookahead(request)
                self._append_tokens(request, request.slots, own)
            if request.status is not FINISHED:
                self._scheduler.complete(request, row)
        self._collect_lookaheads()
        tokens = sum(len(row.tokens) for row in rows.values())
        seconds = time.perf_counter() - started
        self._cost.record(rows=len(rows), tokens=tokens, draws=sum(map(len, draws.values())), seconds=seconds)
        self.totals.steps += 1
        self.totals.fed_tokens += tokens

    def _forward(self, rows: dict[EngineRequest, Row], launched: Tensor | None) -> dict[EngineRequest, dict[int, Draw]]:
        """Run the model and sample. Returns each request's draws, by the index of their lookahead slot."""
        for request, row in rows.items():
            if row.outputs and request.slots[0].mask_deferred:
                self._scheduler.block(request)
                self._executor.request_mask(request)
        hidden = self._model.forward(list(rows.values())) if launched is None else launched
        self._collect_lookaheads()
        draws: dict[EngineRequest, dict[int, Draw]] = {}
        first_row = 0
        for request, row in rows.items():
            # A request whose mask is late is still blocked. It is not sampled, and later feeds its last token again.
            if row.outputs and request.status is RUNNING:
                draws[request] = request.draws(row.outputs, first_row)
            first_row += row.outputs if launched is None else 1
        if draws:
            output = self._sampler.start(hidden, [draw for own in draws.values() for draw in own.values()])
            if self._overlap and all(
                rows[request].outputs == 1 and not request.may_replace_token() for request in draws
            ):
                owners = {own[0].hidden_row: request for request, own in draws.items()}
                self._overlap.launch([owners[draw.hidden_row] for draw in output.draws], output.tokens)
            output.read()
        return draws

    def _handle_out_of_memory(self, rows: dict[EngineRequest, Row]) -> None:
        tokens = sum(len(row.tokens) for row in rows.values())
        log.warning("the device ran out of memory in a step of %d rows and %d tokens", len(rows), tokens)
        self._scheduler.undo_step()
        if tokens == 1 and (request := next(iter(rows))).status is not FINISHED:
            self._finish(request, failure("overloaded", "decode", "The server has no memory for this request."))

    def _append_plain_token(self, request: EngineRequest, token: int) -> bool:
        """The fast path of `_append_tokens`, for a token after which the lookahead would be the same again."""
        is_plain = (
            request.slots is UNCONSTRAINED
            and request.reports_tokens_alone
            and not request.finisher
            and not (request.proposer and self._cost.break_even < 1)
            and token != NO_TOKEN
            and len(request.tokens) < self._scheduler.capacity
            and request.guide.skip(token)
        )
        if is_plain:
            request.tokens.append(token)
            self._update(request).tokens.append(token)
            self.totals.output_tokens += 1
        return is_plain

    def _append_tokens(self, request: EngineRequest, slots: Slots, draws: dict[int, Draw]) -> int:
        """Append forced and sampled tokens, up to the first that differs from its slot's. Returns the slots used."""
        guide, finisher, update = request.guide, request.finisher, self._update(request)
        count = 0
        try:
            for slot in slots:
                if draw := draws.get(count):
                    token = _token_of(draw)
                elif request.needs_logits(slot) or slot.token is None:
                    break
                else:
                    token = slot.token
                if finisher:
                    if (chosen := finisher.choose(token)) is None:
                        break
                    token, draw = chosen, None if finisher.closings else draw
                guide.advance(token)
                request.tokens.append(token)
                update.tokens.append(token)
                if request.sampling.field_confidence:
                    update.chances.append(draw.chance if draw else 1.0)
                if draw and draw.logprobs and update.logprobs is not None:
                    update.logprobs.append(draw.logprobs)
                count += 1
                if finisher:
                    finisher.advance(token)
                    if finisher.closings:
                        break
                if slot.forced:
                    self.totals.forced_tokens += 1
                elif slot.token is not None:
                    # A draft token that was not fed counts too, so that the rates stay current while none is fed.
                    request.acceptance.record(slot.draft_kind, token == slot.token)
                    if count <= max(draws):
                        self.totals.drafted_tokens += 1
                        self.totals.accepted_tokens += token == slot.token
                if token != slot.token or guide.finish:
                    break
            update.transitions += guide.take_transitions()
        except Exception as error:  # noqa: BLE001 - It ends this request only.
            self._finish(request, _failure_of(request.key, error))
            return count
        self.totals.output_tokens += count
        self._executor.refill_budget(request, count)
        if finisher and finisher.closings:
            update.closings, finisher.closings = update.closings + finisher.closings, []
            count = len(slots)  # The later slots were worked out for text that will not come.
        if guide.finish:
            update.finish = guide.finish
            self._finish(request)
        return count

    def _update(self, request: EngineRequest) -> Update:
        if (update := self._updates.get(request.key)) is None:
            update = self._updates[request.key] = Update(request.key, logprobs=[] if request.wants_logprobs else None)
        update.cached_tokens = request.cached_tokens
        return update

    def _finish(self, request: EngineRequest, reason: Failure | None = None) -> None:
        """Free all that the request holds. With a `reason`, report that it failed."""
        if reason:
            self._update(request).failure = reason
        del self._requests[request.key]
        self._scheduler.finish(request)
        self._executor.cancel(request)
        if request.penalty_state:
            self._sampler.penalties.release(request.penalty_state)


def _cache_managers(model: Model, end_tokens: Collection[int], options: EngineOptions) -> list[CacheManager]:
    window, pages, slots = model.hybrid if isinstance(model, HybridModel) else HybridCaches()
    size, managers = model.page_size, list[CacheManager]()
    if pages:
        managers.append(WindowPages(window=window, page_size=size, page_count=pages, step_tokens=model.step_tokens))
    if slots:
        snapshots = options.prefix_caching
        managers.append(StateSlots(slot_count=slots, page_size=size, snapshots=snapshots, end_tokens=end_tokens))
    return managers


def _check_tokens(job: Job, output: Sequence[int], vocabulary_size: int) -> None:
    """Admission has checked the token ids. Check them again, because a wrong one would fail the whole batch."""
    if not job.prompt:
        raise RequestError("invalid_request", "decode", "The prompt is empty.", "prompt")
    for param, ids in (("prompt", (*job.prompt, *output)), ("logit_bias", job.sampling.logit_bias)):
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
            raise RequestError("invalid_request", "decode", f"`{param}` has a token id that the model lacks.", param)


def _token_of(draw: Draw) -> int:
    if draw.token != NO_TOKEN:
        return draw.token
    if draw.legal is not None and not len(draw.legal):
        raise RequestError("grammar_invalid", "decode", "The constraint allows no token after the text so far.")
    raise RequestError("internal", "decode", "The model's output for this request is not a finite number.")


def _failure_of(key: str, error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error.failure
    log.error("request %s failed in decode", key, exc_info=error)
    if isinstance(error, BackendError):
        message = "The constraint became too complex to follow. Simplify its patterns or rules."
        return failure("grammar_too_complex", "decode", message)
    return failure("internal", "decode", "Decoding this request failed. The server's log has the cause.")
