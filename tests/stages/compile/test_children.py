"""The compiler and the validator with their real child processes."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import anyio
import psutil
import pytest

from headrace.schemas.grammar import Grammar
from headrace.schemas.results import FunctionCall, Message, ToolCall
from headrace.schemas.turn import Tool, Turn
from headrace.stages.compile.compiler import CompileLimits, Compiler
from headrace.stages.decode.guidance.mask_threads import MaskThreads
from headrace.stages.grammar.validator import SchemaValidator
from headrace.stages.isolation.forkserver import STACK_BYTES
from headrace.stages.isolation.pool import Pool, WorkerFailure
from headrace.stages.isolation.slots import FairSlots
from support import ROOT
from support.grammars import BYTES, admits, constraint_of

SMALL = constraint_of({"type": "boolean"})


def slow(salt=0):
    """Each step is a table of its own, which takes far longer than any limit here."""
    steps = {f"p{step}": {"type": "integer", "multipleOf": step, "minimum": salt} for step in range(1000, 1400)}
    return constraint_of({"properties": steps})


def forkserver(module="compile_child"):
    return next(each for each in psutil.Process().children() if module in " ".join(each.cmdline()))


async def until(condition):
    with anyio.fail_after(60):
        while not (found := condition()):  # noqa: ASYNC110
            await anyio.sleep(0.01)
    return found


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


async def test_equal_constraints_compile_once_and_each_request_is_told_its_own_field():
    async with Compiler(BYTES) as compiler:
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(compiler.compile, SMALL)
        assert isinstance(await compiler.compile(SMALL), Grammar)
        for param in ("first", "second"):
            refused = await compiler.compile(constraint_of("root ::= gone", "grammar", param=param))
            assert (refused.code, refused.stage, refused.param) == ("grammar_invalid", "compile", param)
            assert refused.message.startswith(f"`{param}` is not valid: the undefined rule `gone`")
        assert (compiler.cache_misses, compiler.cache_hits) == (2, 9)
        assert (await compiler.compile(constraint_of("a" * (2**20 + 1), "regex"))).code == "grammar_too_complex"
        assert (await compiler.compile(constraint_of("\ud800", "regex"))).code == "grammar_invalid"


async def test_slow_schemas_end_at_the_deadline_and_a_small_one_overtakes_them():
    outcomes = []

    async def ask(constraint):
        outcomes.append(await compiler.compile(constraint))

    async with Compiler(BYTES, CompileLimits(cpu_s=0.3)) as compiler:
        async with anyio.create_task_group() as tasks:
            for constraint in [*map(slow, range(6)), SMALL]:
                tasks.start_soon(ask, constraint)
        assert any(isinstance(each, Grammar) for each in outcomes[:4])
        assert [each.code for each in outcomes if not isinstance(each, Grammar)] == ["grammar_too_complex"] * 6
        await until(lambda: not forkserver().children())


async def test_a_refusal_for_time_expires_and_no_error_in_a_compile_ends_the_compiler(monkeypatch):
    answers = [WorkerFailure.CPU, {"grammar": "unreadable"}]

    async def run_badly_at_first(self, *arguments, **options):
        return answers.pop(0) if answers else await run(self, *arguments, **options)

    run = Pool.run
    monkeypatch.setattr(Pool, "run", run_badly_at_first)
    async with Compiler(BYTES, CompileLimits(refusal_s=3600)) as compiler:
        assert [(await compiler.compile(SMALL)).code for _ in range(2)] == ["grammar_too_complex"] * 2
        compiler._cache.expire(time.monotonic() + 3601)
        assert (await compiler.compile(SMALL)).code == "internal"
        assert isinstance(await compiler.compile(SMALL), Grammar)
        assert not compiler._cache.expire(time.monotonic() + 10**9)


async def test_the_limit_on_memory_holds():
    async with Compiler(BYTES, CompileLimits(cpu_s=60, memory_bytes=16 * 2**20)) as compiler:
        wide = constraint_of({"enum": [[index] for index in range(100_000)]})
        assert "16 MiB of memory" in (await compiler.compile(wide)).message
        assert isinstance(await compiler.compile(SMALL), Grammar)


async def test_the_limit_on_memory_holds_where_the_kernel_ignores_it():
    pool = Pool("support.hoarding_child", None, cpu_s=60, memory_bytes=16 * 2**20)
    await pool.start()
    try:
        assert await pool.run({"mebibytes": 64, "hold_s": 600}, tenant="", size=0) is WorkerFailure.MEMORY
        assert await pool.run({"mebibytes": 1, "hold_s": 0.2}, tenant="", size=0) == 2**20
    finally:
        await pool.stop()


@pytest.mark.skipif(
    sys.platform != "linux" or 0 <= resource.getrlimit(resource.RLIMIT_STACK)[1] < STACK_BYTES,
    reason="the system does not grant a compile child its whole stack",
)
async def test_a_long_chain_of_rules_is_served_as_far_as_decode_has_the_stack_for_it():
    def optional(count):
        properties = {f"p{n}": {"type": "null"} for n in range(count)}
        return constraint_of({"type": "object", "properties": properties, "additionalProperties": True})

    async with Compiler(BYTES, CompileLimits(cpu_s=60)) as compiler:
        refused, grammar = await compiler.compile(optional(4000)), await compiler.compile(optional(1500))
    assert (refused.code, refused.retryable) == ("grammar_too_complex", False)
    assert isinstance(grammar, Grammar)
    with closing(MaskThreads(limit=1, patience_s=60, stuck_s=60)) as threads:
        task = threads.submit(lambda: admits(grammar, '{"p3": null, "p1499": null}'), slow=True)
        threads.wait_for_any([task], 60)
    assert task.outcome is True


@pytest.mark.parametrize("victim", ["child", "forkserver"])
async def test_a_kill_in_the_middle_of_a_job_costs_that_job_at_most(victim):
    async def kill():
        # In a slow slot, a child lives long enough to be found.
        (child,) = await until(lambda: [each for each in forkserver().children() if niceness(each) >= os.nice(0) + 7])
        (child if victim == "child" else forkserver()).kill()
        killed.append(child)

    def niceness(process):
        with suppress(psutil.NoSuchProcess):
            return process.nice()
        return 0

    killed = []
    async with Compiler(BYTES, CompileLimits(cpu_s=0.8)) as compiler:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(kill)
            failed = await compiler.compile(slow())
        assert (failed.code, failed.retryable) == ("internal", True)
        await until(lambda: is_gone(killed[0]))
        assert isinstance(await compiler.compile(SMALL), Grammar)


async def test_cancelling_the_last_waiter_stops_the_work():
    async with Compiler(BYTES, CompileLimits(cpu_s=600)) as compiler:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(compiler.compile, slow())
            await until(lambda: forkserver().children())
            tasks.cancel_scope.cancel()
        await until(lambda: not forkserver().children())
        assert isinstance(await compiler.compile(SMALL), Grammar)


PARENT = """
import anyio, sys
from headrace.stages.compile.compiler import CompileLimits, Compiler
from support.grammars import BYTES, constraint_of
async def main():
    async with Compiler(BYTES, CompileLimits(cpu_s=600)) as compiler:
        await compiler.compile(constraint_of(sys.stdin.read()))
assert not {"torch", "xgrammar"} & set(sys.modules)
anyio.run(main)
"""


async def test_children_die_with_a_killed_parent():
    command = [sys.executable, "-c", PARENT]
    async with await anyio.open_process(command, cwd=ROOT / "tests", stdout=subprocess.DEVNULL) as parent:
        await parent.stdin.send(slow().source.encode())
        await parent.stdin.aclose()
        process = psutil.Process(parent.pid)
        family = await until(lambda: len(found := process.children(recursive=True)) >= 2 and found)
        parent.send_signal(signal.SIGKILL)
    await until(lambda: all(map(is_gone, family)))


async def test_slots_serve_tenants_in_turn_and_starve_no_job():
    slots, served = FairSlots(1), []

    async def wait(tenant, size):
        async with slots.slot(tenant, size):
            served.append((tenant, size))

    async with anyio.create_task_group() as tasks, slots.slot("", 0):
        for job in [("a", 9), ("a", 8), ("a", 1), ("a", 7), ("b", 5)]:
            tasks.start_soon(wait, *job)
        await anyio.wait_all_tasks_blocked()
    assert served == [("a", 1), ("b", 5), ("a", 7), ("a", 9), ("a", 8)]


def calling(*calls):
    made = (ToolCall(id="c", function=FunctionCall(name=name, arguments=text)) for name, text in calls)
    return Message(tool_calls=tuple(made))


async def test_the_validator_passes_only_what_is_valid():
    schema = {"properties": {"tags": {"uniqueItems": True}, "day": {"format": "date"}}, "required": ["tags"]}
    tool = Tool(name="save", parameters=schema, param="tools[0].function.parameters")
    turn = Turn(answer=constraint_of(schema), tools=(tool,))
    faults = [
        (turn, Message(content='{"tags": [1, 1.0]}'), "value at `/tags` breaks the keyword at `/properties/tags/uniq"),
        (turn, Message(content='{"tags": [], "day": "2024-02-30"}'), "`/day`"),
        (turn, Message(content="{}"), "lacks `tags`"),
        (turn, Message(content='{"tags": [1, 1], "tags": []}'), "value at `/tags` breaks"),
        (turn, Message(content='{"tags": [], "tags": [1, 1]}'), "value at `/tags` breaks"),
        (turn, Message(content='{"tags": [NaN]}'), "not finite"),
        (turn, Message(content='{"tags": [1e999]}'), "not finite"),
        (turn, Message(content="9" * 5000), "too many digits"),
        (turn, Message(content="[" * 9000 + "]" * 9000), "nests deeper"),
        (turn, Message(), "not JSON"),
        (turn, calling(("save", '{"tags": []}'), ("save", "{}")), "call of `save` does not satisfy `tools[0]"),
        (turn, calling(("other", "{}")), "`other`"),
        (Turn(tools=(tool,), tool_required=True), Message(content="no"), "called no tool"),
        (Turn(answer=constraint_of(["a"], "choice")), Message(content="b"), "not one of"),
    ]
    async with SchemaValidator() as validator:
        assert await validator.verify(turn, Message(content='{"tags": [1, true]}')) is None
        assert await validator.verify(turn, calling(("save", '{"tags": []}'))) is None
        assert await validator.verify(turn, Message(content='{"tags": [], "note": 1, "note": 2}')) is None
        assert await validator.verify(Turn(), Message(content="free text")) is None
        for asked, message, words in faults:
            fault = await validator.verify(asked, message)
            assert (fault.code, fault.stage) == ("schema_violation", "detokenize")
            assert words in fault.message


async def test_one_child_checks_many_answers_and_its_death_or_a_slow_check_costs_no_other():
    turn = Turn(answer=constraint_of({"type": "integer"}))
    endless = {"items": {"allOf": [{"pattern": f"^(?:(a)\\1?)*$|{index}|!"} for index in range(50)]}}

    async def checker_after(count):
        for number in range(count):
            assert await validator.verify(turn, Message(content=str(number))) is None
            assert (await validator.verify(turn, Message(content="0.5"))).code == "schema_violation"
        (child,) = (each for each in forkserver("validator_child").children() if not is_gone(each))
        return child

    async with SchemaValidator(cpu_s=0.2) as validator:
        first = await checker_after(1)
        assert await checker_after(50) == first
        first.kill()
        await until(lambda: is_gone(first))
        assert await checker_after(1) != first
        slow = Turn(answer=constraint_of(endless)), Message(content=json.dumps(["a" * 20 + "!"] * 9000))
        assert (await validator.verify(*slow)).code == "grammar_too_complex"
        await checker_after(1)


async def test_a_check_that_takes_too_long_is_stopped_and_is_no_success():
    schema = {"items": {"allOf": [{"pattern": f"^(?:(a)\\1?)*$|{index}|!"} for index in range(50)]}}
    async with SchemaValidator(cpu_s=0.2) as validator:
        fault = await validator.verify(
            Turn(answer=constraint_of(schema)), Message(content=json.dumps(["a" * 20 + "!"] * 9000))
        )
    assert (fault.code, fault.stage) == ("grammar_too_complex", "detokenize")
