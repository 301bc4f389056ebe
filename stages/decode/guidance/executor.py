"""Runs each request's lookahead, on the step thread or a mask thread, within the request's budget of processor time.

Invariant: a request is blocked from `request_lookahead` or `request_mask` until `collect` returns it. Meanwhile a
mask thread may be using its guide and proposer, so the step thread must not touch them or append to its tokens.
"""

import time
from collections.abc import Callable
from functools import partial

from ....schemas.errors import RequestError
from ..options import EngineOptions
from ..request import EngineRequest, Slots
from .lookahead import Lookahead
from .mask_threads import MaskThreads, Task

_LATE_WAIT_S = 0.01
# A request's slowness rises by 2 with an overdue task and falls by 1 with a quick one. From _SLOW on, its tasks go to
# the slow pool. So a single overdue task does not send it there, unless that task takes _VERY_LATE_S.
_SLOW = 3
_VERY_LATE_S = 0.2
_VERY_LATE_NICENESS = 5
# A task that is blocked uses no processor time, so it also fails after this many times the largest budget on the clock.
_BUDGETS_ON_THE_CLOCK = 4
_LONGEST_GAP_S = 1.0


class MaskExecutor:
    def __init__(self, lookahead: Lookahead, options: EngineOptions) -> None:
        self._lookahead = lookahead
        self._options = options
        self._threads: MaskThreads[Slots] = MaskThreads(
            limit=options.mask_threads + options.max_num_seqs,  # A stuck thread takes none from a running request.
            patience_s=options.mask_patience_s,
            stuck_s=options.mask_budget_s,
            max_stuck=options.mask_threads,
        )
        self._collected_at = time.monotonic()
        # What `collect` tries on the step thread. If that gives no slots, a mask thread computes them.
        self._inline: dict[EngineRequest, Callable[[EngineRequest], Slots]] = {}
        self._tasks: dict[EngineRequest, Task[Slots]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._tasks)

    def raise_if_wedged(self) -> None:
        self._threads.raise_if_wedged()

    def request_lookahead(self, request: EngineRequest) -> None:
        self._inline[request] = self._lookahead.compute_without_matcher

    def request_mask(self, request: EngineRequest) -> None:
        """Start on the request's deferred mask. Call this before the forward pass, and `collect` after it."""
        if request.guide.may_be_slow:
            self._submit(request, self._lookahead.fill_deferred_mask)
        else:
            self._inline[request] = self._lookahead.fill_deferred_mask

    def refill_budget(self, request: EngineRequest, tokens: int) -> None:
        if request.grammar_budget_s < (most := self._options.mask_budget_s):
            request.grammar_budget_s = min(most, request.grammar_budget_s + tokens * self._options.mask_token_s)

    def cancel(self, request: EngineRequest) -> None:
        self._inline.pop(request, None)
        if task := self._tasks.pop(request, None):
            self._threads.abandon(task)

    def collect(self) -> list[tuple[EngineRequest, Slots | Exception]]:
        """Return the lookaheads that are ready, or will be within `mask_patience_s`."""
        results: list[tuple[EngineRequest, Slots | Exception]] = []
        inline, self._inline = self._inline, {}
        for request, work in inline.items():
            try:
                slots = work(request)
            except Exception as error:  # noqa: BLE001 - It ends this request only.
                results.append((request, error))
                continue
            if slots:
                results.append((request, slots))
            else:
                self._submit(request, self._lookahead.compute)
        self._threads.wait_for_quick()
        now = time.monotonic()
        gap_s, self._collected_at = min(now - self._collected_at, _LONGEST_GAP_S), now
        for request, task in list(self._tasks.items()):
            task.watched_s = min(task.watched_s + gap_s, task.seconds(now))
            if (result := self._poll(request, task, now)) is not None:
                results.append((request, result))
        return results

    def wait_for_late(self) -> None:
        if self._tasks and not self._inline:
            self._threads.wait_for_any(list(self._tasks.values()), _LATE_WAIT_S)

    def close(self) -> None:
        self._threads.close()

    def _submit(self, request: EngineRequest, work: Callable[[EngineRequest], Slots]) -> None:
        self._tasks[request] = self._threads.submit(partial(work, request), slow=request.slowness >= _SLOW)

    def _poll(self, request: EngineRequest, task: Task[Slots], now: float) -> Slots | Exception | None:
        finished, seconds = task.finished, task.seconds(now)
        cpu_s = task.cpu_seconds() if seconds else 0.0
        is_blocked = not finished and task.watched_s > _BUDGETS_ON_THE_CLOCK * self._options.mask_budget_s
        if cpu_s > request.grammar_budget_s or is_blocked:
            self.cancel(request)
            message = "Following the constraint takes too long for each token. Simplify its patterns or rules."
            return RequestError("grammar_too_complex", "decode", message)
        if not finished:
            if seconds > _VERY_LATE_S:
                self._threads.lower_priority(task, _VERY_LATE_NICENESS)
            return None
        del self._tasks[request]
        request.grammar_budget_s -= cpu_s
        change = -1 if seconds <= self._options.mask_patience_s else 2 if seconds < _VERY_LATE_S else _SLOW
        request.slowness = min(max(0, request.slowness + change), 2 * _SLOW)
        return task.outcome
