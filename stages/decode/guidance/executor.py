"""Gets each request its next plan, on the step thread or a mask thread, and holds it to its budget of grammar time."""

import time
from collections.abc import Callable
from functools import partial

from ....schemas.errors import RequestError
from ..options import EngineOptions
from ..request import EngineRequest, Plan
from .lookahead import Lookahead
from .mask_threads import MaskThreads, Task

_LATE_WAIT_S = 0.01
# Slowness rises by two with an overdue task and falls by one with a quick one, so one hiccup does not make it slow.
_SLOW = 3
_NO_HICCUP_S = 0.2

Outcome = tuple[EngineRequest, Plan | Exception]


class MaskExecutor:
    """From a request's submission to its outcome, a mask thread owns its guide and drafter, and its tokens stand."""

    def __init__(self, planner: Lookahead, options: EngineOptions) -> None:
        self._planner = planner
        self._options = options
        self._threads: MaskThreads[Plan] = MaskThreads(
            limit=options.mask_threads, patience_s=options.mask_patience_s, stuck_s=options.mask_budget_s
        )
        self._wanted: list[tuple[EngineRequest, Callable[[EngineRequest], Plan | None]]] = []
        self._tasks: dict[EngineRequest, Task[Plan]] = {}

    def request(self, generation: EngineRequest) -> None:
        generation.ahead = None
        self._wanted.append((generation, self._planner.plan_quickly))

    def start_due_mask(self, generation: EngineRequest) -> None:
        """Call before the forward pass, and `collect` after launching it."""
        generation.ahead = None
        if generation.guide.may_be_slow:
            self._submit(generation, self._planner.fill_due_mask)
        else:
            self._wanted.append((generation, self._planner.fill_due_mask))

    def earn(self, generation: EngineRequest, tokens: int) -> None:
        earned = min(self._options.mask_budget_s, generation.mask_credit_s + tokens * self._options.mask_token_s)
        generation.mask_credit_s = max(generation.mask_credit_s, earned)

    def cancel(self, generation: EngineRequest) -> None:
        if task := self._tasks.pop(generation, None):
            self._threads.abandon(task)

    def collect(self) -> list[Outcome]:
        """The plans that are ready, or will be in a moment. Raises `MaskThreadsWedged`."""
        outcomes: list[Outcome] = []
        wanted, self._wanted = self._wanted, []
        for generation, quick_work in wanted:
            if generation.ended:
                continue
            try:
                if plan := quick_work(generation):
                    outcomes.append((generation, plan))
                    continue
            except Exception as error:  # noqa: BLE001 - It ends this request only.
                outcomes.append((generation, error))
                continue
            self._submit(generation, self._planner.plan)
        self._threads.wait_for_quick()
        now = time.monotonic()
        for generation, task in list(self._tasks.items()):
            if (outcome := self._outcome(generation, task, now)) is not None:
                outcomes.append((generation, outcome))
        return outcomes

    def wait_for_late(self) -> None:
        if self._tasks and not self._wanted:
            self._threads.wait_for_any(list(self._tasks.values()), _LATE_WAIT_S)

    def close(self) -> None:
        self._threads.close()

    def _submit(self, generation: EngineRequest, work: Callable[[EngineRequest], Plan]) -> None:
        self._tasks[generation] = self._threads.submit(partial(work, generation), slow=generation.slowness >= _SLOW)

    def _outcome(self, generation: EngineRequest, task: Task[Plan], now: float) -> Plan | Exception | None:
        finished, seconds = task.finished, task.seconds(now)
        if seconds > generation.mask_credit_s:
            self.cancel(generation)
            message = "Following the constraint takes too long for each token. Simplify its patterns or rules."
            return RequestError("grammar_too_complex", "decode", message)
        if not finished:
            return None
        del self._tasks[generation]
        generation.mask_credit_s -= seconds
        change = -1 if seconds <= self._options.mask_patience_s else 2 if seconds < _NO_HICCUP_S else _SLOW
        generation.slowness = min(max(0, generation.slowness + change), 2 * _SLOW)
        return task.outcome
