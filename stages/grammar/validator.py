"""Checks a finished message against the schemas that it was asked to meet."""

import json
from typing import NamedTuple, Self

from ...schemas.errors import Failure, failure
from ...schemas.results import Message
from ...schemas.turn import Turn
from ..isolation.pool import Pool, WorkerFailure
from .refusal import quoted

_CRASHES = (WorkerFailure.CRASHED, WorkerFailure.STACK)
_MEMORY_BYTES = 2**30


class _Check(NamedTuple):
    subject: str
    param: str
    schema: str
    text: str


class SchemaValidator:
    """An async context manager. The validator runs in a child, because a schema can make it take any time."""

    def __init__(self, *, cpu_s: float = 5.0) -> None:
        self._cpu_s = cpu_s
        module = f"{__package__}.validator_child"
        self._pool = Pool(module, None, cpu_s=cpu_s, memory_bytes=_MEMORY_BYTES, reuses_children=True)

    async def __aenter__(self) -> Self:
        await self._pool.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.stop()

    async def verify(self, turn: Turn, message: Message, *, tenant: str = "") -> Failure | None:
        """Check a turn that the model ended itself, and no limit cut off. None means that it is valid."""
        checks = _checks(turn, message)
        if isinstance(checks, Failure):
            return checks
        if not checks:
            return None
        job = [[check.schema, check.text] for check in checks]
        size = sum(len(check.schema) + len(check.text) for check in checks)
        answer = await self._pool.run(job, tenant=tenant, size=size)
        if answer in _CRASHES:  # A retry is cheap, and otherwise a finished answer would be lost.
            answer = await self._pool.run(job, tenant=tenant, size=size)
        if answer is None:
            return None
        if isinstance(answer, WorkerFailure):
            return self._unchecked(answer, checks[0].param if len(checks) == 1 else "tools")
        check = checks[answer["index"]]
        return _violation(f"{check.subject} does not satisfy `{check.param}`: {answer['reason']}.", check.param)

    def _unchecked(self, cause: WorkerFailure, param: str) -> Failure:
        start = f"The answer could not be checked against `{param}`"
        if cause in _CRASHES:
            return failure("internal", "detokenize", f"{start}: the validator stopped unexpectedly.")
        if cause is WorkerFailure.BUSY:
            return failure("overloaded", "detokenize", f"{start}: the validator is busy. Try later.")
        limits = f"{self._cpu_s:g} seconds and {_MEMORY_BYTES >> 20} MiB"
        return failure("grammar_too_complex", "detokenize", f"{start} within {limits}. Simplify the schema.", param)


def _checks(turn: Turn, message: Message) -> list[_Check] | Failure:
    """The schema checks to run. A regex, a grammar or a user's tag needs none: its grammar enforces all of it."""
    calls, content = message.tool_calls or (), message.content or ""
    if not calls:
        answer = turn.answer
        if turn.tool_required:
            return _violation("The model called no tool, although `tool_choice` requires one.", "tool_choice")
        if answer and answer.kind == "choice" and content not in json.loads(answer.source):
            return _violation(f"The answer is not one of `{answer.param}`.", answer.param)
        return [_Check("The answer", answer.param, answer.source, content)] if answer and answer.kind == "json" else []
    if len(calls) > 1 and not turn.parallel_tool_calls:
        return _violation("The model made several calls, although one was allowed.", "parallel_tool_calls")
    tools = {tool.name: tool for tool in turn.tools}
    checks = []
    for call in calls:
        name = quoted(call.function.name)
        if (tool := tools.get(call.function.name)) is None:
            return _violation(f"The model called {name}, which is not among the tools that it may call.", "tools")
        checks.append(_Check(f"The call of {name}", tool.param, json.dumps(tool.parameters), call.function.arguments))
    return checks


def _violation(message: str, param: str) -> Failure:
    return failure("schema_violation", "detokenize", message, param)
