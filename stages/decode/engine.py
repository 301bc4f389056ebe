"""Continuous batching: each step plans, schedules, runs the model once, samples and reports."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from torch import Tensor

from ...parsers.output_format import OutputFormat
from ...schemas.errors import Failure, RequestError, failure
from ...schemas.grammar import Grammar
from ...schemas.job import Job
from ..grammar.backends import BackendError
from ..grammar.matcher import Matcher
from .batch import Model, Row
from .device.memory import memory_errors
from .guidance.executor import MaskExecutor
from .guidance.guide import Guide
from .guidance.lookahead import Lookahead
from .guidance.mask_threads import MaskThreadsWedged
from .options import EngineOptions
from .request import EngineRequest, Plan, Slot, Update
from .sampling.sampler import Draw, Sampler
from .sampling.selection import NO_TOKEN
from .scheduling.overlap import AheadModel, OverlapScheduler
from .scheduling.scheduler import Scheduler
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
        dialect: OutputFormat,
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
        )
        self._sampler = Sampler(model, dialect.vocabulary)
        self._run_ahead: OverlapScheduler | None = None
        if getattr(model, "runs_ahead", False):
            self._run_ahead = OverlapScheduler(cast(AheadModel, model), self._scheduler, options.max_num_seqs)
        self._cost, self._acceptance = StepCost(), Acceptance()
        planner = Lookahead(
            dialect.vocabulary,
            self._cost,
            jump_forward=options.jump_forward,
            time_limit_s=options.mask_patience_s / 2,
        )
        self._planning = MaskExecutor(planner, options)
        self._generations: dict[str, EngineRequest] = {}
        self._updates: dict[str, Update] = {}
        self._reported_early = False

    @property
    def idle(self) -> bool:
        return not self._generations and not self._updates

    def load(self) -> Load:
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Load(len(scheduler.running), len(scheduler.waiting), pool.total - pool.free, pool.total)

    def add(self, key: str, job: Job, tokens: Sequence[int] = ()) -> None:
        """`tokens` is the output that an earlier owner logged. It is not reported again.

        Its transitions are, since that owner may not have lived to announce them.
        """
        if key in self._generations or key in self._updates:
            raise ValueError(f"the engine already has the key {key!r}")
        try:
            generation = self._restore(key, job, tokens)
        except Exception as error:  # noqa: BLE001 - A request's content ends that request only.
            self._updates[key] = Update(key, failure=_explain(key, error))
            return
        if tokens and (transitions := generation.guide.take_transitions()):
            self._update(generation).transitions = transitions
        if finish := generation.guide.finish:
            self._update(generation).finish = finish
            return
        self._generations[key] = generation
        self._scheduler.add(generation)
        self._planning.request(generation)

    def remove(self, key: str) -> None:
        self._updates.pop(key, None)
        if key in self._generations:
            self._forget(self._generations[key])

    def close(self) -> None:
        for key in [*self._generations, *self._updates]:
            self.remove(key)
        self._planning.close()

    def step(self) -> list[Update]:
        """At most one update for each request. Raises `MaskThreadsWedged`."""
        self._plan()
        # A forced opening need not wait for the prefill. Never twice running, so that arrivals cannot stall the model.
        self._reported_early = bool(self._updates) and not self._reported_early
        if not self._reported_early:
            if self._run_ahead and (launched := self._run_ahead.take()):
                self._run(*launched)
            elif rows := self._schedule():
                self._run(rows)
            elif not self._updates:
                self._planning.wait_for_late()
            self.totals.preemptions = self._scheduler.preemptions
        updates, self._updates = self._updates, {}
        return list(updates.values())

    def _restore(self, key: str, job: Job, tokens: Sequence[int]) -> EngineRequest:
        pieces = self._output_format.vocabulary.pieces
        _check_tokens(job, tokens, len(pieces))
        guide = Guide(job, self._output_format, self._open_matcher)
        generation = EngineRequest(key, job, guide, None, Acceptance(self._acceptance))
        for token in tokens:
            guide.advance(token)
            generation.tokens.append(token)
        if self._options.drafts:
            generation.drafter = NgramProposer(pieces, generation.tokens, len(job.prompt) + job.sampling.max_tokens)
        generation.mask_credit_s = self._options.mask_budget_s + self._options.mask_token_s * len(tokens)
        return generation

    def _plan(self) -> None:
        """Give every request a plan, unless its grammar is late."""
        for generation, outcome in self._planning.collect():
            if isinstance(outcome, Exception):
                self._fail(generation, _explain(generation.key, outcome))
            else:
                self._adopt(generation, outcome)

    def _adopt(self, generation: EngineRequest, plan: Plan) -> None:
        if not generation.needs_logits(plan[0]):
            plan = plan[self._take(generation, plan, {}) :]
            if generation.ended:
                return
        if len(generation.tokens) > self._scheduler.capacity:
            message = f"The request outgrew the server's cache of {self._scheduler.capacity} tokens. Shorten it."
            self._fail(generation, failure("context_length", "decode", message))
        elif plan:
            generation.follow(plan)
        else:
            self._planning.request(generation)

    def _schedule(self) -> dict[EngineRequest, Row]:
        if self._run_ahead:
            self._run_ahead.withhold_few_guesses()
        return self._scheduler.schedule()

    def _run(self, rows: dict[EngineRequest, Row], launched: Tensor | None = None) -> None:
        """`launched` is the result of a forward pass that ran ahead."""
        started = time.perf_counter()
        try:
            with memory_errors():
                draws = self._forward(rows, launched)
        except MemoryError:
            if launched is None:  # Otherwise the scheduler has nothing to undo, and its own step comes next.
                self._recover(rows)
            return
        for generation, row in rows.items():
            if own := draws.get(generation):
                self._take(generation, generation.plan, own)
                self._planning.request(generation)
            if not generation.ended:
                self._scheduler.complete(generation, row)
        self._plan()
        tokens = sum(len(row.tokens) for row in rows.values())
        seconds = time.perf_counter() - started
        self._cost.record(rows=len(rows), tokens=tokens, draws=sum(map(len, draws.values())), seconds=seconds)
        self.totals.steps += 1
        self.totals.fed_tokens += tokens

    def _forward(self, rows: dict[EngineRequest, Row], launched: Tensor | None) -> dict[EngineRequest, dict[int, Draw]]:
        """Gives each request's samples, by the slot of its plan."""
        for generation, row in rows.items():
            if row.outputs and generation.plan[0].mask_due:
                self._planning.start_due_mask(generation)
        hidden = self._model.forward(list(rows.values())) if launched is None else launched
        self._plan()
        draws: dict[EngineRequest, dict[int, Draw]] = {}
        first_row = 0
        for generation, row in rows.items():
            # A request whose mask is late sits the step out, and feeds its last token again.
            if row.outputs and generation.ahead is not None:
                draws[generation] = generation.draws(row.outputs, first_row)
            first_row += row.outputs if launched is None else 1
        if draws:
            picks = self._sampler.start(hidden, [draw for own in draws.values() for draw in own.values()])
            if self._run_ahead and all(rows[generation].outputs == 1 for generation in draws):
                owners = {own[0].hidden_row: generation for generation, own in draws.items()}
                self._run_ahead.launch([owners[draw.hidden_row] for draw in picks.draws], picks.tokens)
            picks.read()
        return draws

    def _recover(self, rows: dict[EngineRequest, Row]) -> None:
        tokens = sum(len(row.tokens) for row in rows.values())
        log.warning("the device ran out of memory in a step of %d rows and %d tokens", len(rows), tokens)
        self._scheduler.retract()
        if tokens == 1 and not (generation := next(iter(rows))).ended:
            self._fail(generation, failure("overloaded", "decode", "The server has no memory for this request."))

    def _take(self, generation: EngineRequest, plan: Plan, draws: dict[int, Draw]) -> int:
        """Append tokens for as long as the plan holds. Gives their number."""
        guide, update = generation.guide, self._update(generation)
        taken = 0
        try:
            for slot in plan:
                if draw := draws.get(taken):
                    token = _token_of(draw)
                elif generation.needs_logits(slot) or slot.token is None:
                    break
                else:
                    token = slot.token
                guide.advance(token)
                generation.tokens.append(token)
                update.tokens.append(token)
                if draw and draw.logprobs and update.logprobs is not None:
                    update.logprobs.append(draw.logprobs)
                taken += 1
                if slot.token is not None:
                    self._count(generation, slot, token, fed=taken <= max(draws, default=0))
                if token != slot.token or guide.finish:
                    break
            update.transitions += guide.take_transitions()
        except Exception as error:  # noqa: BLE001
            self._fail(generation, _explain(generation.key, error))
            return taken
        self.totals.output_tokens += taken
        self._planning.earn(generation, taken)
        if guide.finish:
            update.finish = guide.finish
            self._forget(generation)
        return taken

    def _count(self, generation: EngineRequest, slot: Slot, token: int, *, fed: bool) -> None:
        if slot.forced:
            self.totals.forced_tokens += 1
            return
        # A guess that was not fed is judged too, so acceptance stays known while drafting does not pay.
        generation.acceptance.record(slot.kind, token == slot.token)
        self.totals.drafted_tokens += fed
        self.totals.accepted_tokens += fed and token == slot.token

    def _update(self, generation: EngineRequest) -> Update:
        key = generation.key
        if key not in self._updates:
            self._updates[key] = Update(key, logprobs=[] if generation.scored else None)
        self._updates[key].cached_tokens = generation.cached_tokens
        return self._updates[key]

    def _fail(self, generation: EngineRequest, reason: Failure) -> None:
        self._update(generation).failure = reason
        self._forget(generation)

    def _forget(self, generation: EngineRequest) -> None:
        del self._generations[generation.key]
        generation.ended, generation.ahead = True, None
        self._scheduler.remove(generation)
        if generation.history:
            self._sampler.penalties.release(generation.history)
        self._planning.cancel(generation)


def _check_tokens(job: Job, output: Sequence[int], vocabulary_size: int) -> None:
    """Admission has checked these, but one that is wrong would take the whole batch down."""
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


def _explain(key: str, error: Exception) -> Failure:
    if isinstance(error, RequestError):
        return error.failure
    log.error("request %s failed in decode", key, exc_info=error)
    if isinstance(error, BackendError):
        message = "The constraint became too complex to follow. Simplify its patterns or rules."
        return failure("grammar_too_complex", "decode", message)
    return failure("internal", "decode", "Decoding this request failed. The server's log has the cause.")
