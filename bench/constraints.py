"""What constraints cost: to the first token of their own request, and to healthy streams beside awkward ones."""

import argparse
import itertools
import random
import statistics
from collections import Counter

import anyio
import servers
from driver import over_nats, print_table, run
from workloads import BOOKING, Workload, essay, make_workload

from headrace.pipeline.client import RequestFailed

_ARRIVALS_PER_S = 2


def _nested(depth):
    """As text, because Python's own JSON writer gives up at these depths."""
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


def awkward_constraints():
    """Each has stalled, exhausted or misled a grammar library."""
    optional = {f"field_{number}": {"type": "string"} for number in range(1000)}
    return {
        "a regex with nested repeats": {"regex": r"(\w+\s?){1,50}"},
        "an ambiguous grammar": {"grammar": "root ::= root root | [a-z]"},
        "an enum of 100,000": {"json": {"enum": [f"{number:x}" for number in range(100_000)]}},
        "an enum of 10,000": {"json": {"enum": [f"value number {number}" for number in range(10_000)]}},
        "1,000 optional properties": {"json": {"type": "object", "properties": optional}},
        **{f"nesting of {depth:,}": {"json": _nested(depth)} for depth in (100, 1000, 4000, 15_000)},
        "a grammar that admits nothing": {"grammar": "root ::= root"},
        "a grammar with no root": {"grammar": 'start ::= "a"'},
        "left recursion": {"grammar": 'root ::= root "a" | "b"'},
        "a $ref to another document": {"json": {"$ref": "urn:example:elsewhere"}},
        "a recursive $ref": {"json": {"type": "array", "items": {"$ref": "#"}}},
        "an empty enum": {"json": {"enum": []}},
        "a lone surrogate": {"json": r'{"const": "\ud800"}'},
        "lookahead in a pattern": {"json": {"type": "string", "pattern": "^(?=a)[a-z]+$"}},
        "a backreference": {"regex": r"(a+)\1"},
        "a Unicode class": {"regex": r"\p{L}+"},
        "a repeat of 100,000": {"regex": "a{1,100000}"},
        "maxLength of 100,000": {"json": {"type": "string", "maxLength": 100_000}},
        "maxItems of 10,000": {"json": {"type": "array", "items": {"type": "integer"}, "maxItems": 10_000}},
    }


async def first_tokens(ask, seed, count):
    """One prompt with and without each constraint, in turn, so that the machine's drift falls on all alike."""
    plain = essay(random.Random(seed), tokens=2).body
    unseen = itertools.count(30)
    # Forced text is sent before the prompt is computed. Only a constraint that forces nothing pays for a model step.
    open_ended = {"anyOf": [BOOKING, {"type": "string"}]}
    kinds = {
        "None": lambda: None,
        "Cached, nothing forced": lambda: open_ended,
        "New, nothing forced": lambda: {"anyOf": [_booking(next(unseen)), {"type": "string"}]},
        "Cached, forced opening": lambda: BOOKING,
        "New, forced opening": lambda: _booking(next(unseen)),
    }
    waits = {kind: [] for kind in kinds}
    for _ in range(1 + count):
        for kind, make_schema in kinds.items():
            schema = make_schema()
            answer = await ask(plain | {"structured_outputs": {"json": schema}} if schema else plain)
            waits[kind].append(answer.first_token_ms)
            await anyio.sleep(0.02)  # For the stages to clear up after it.
    medians = {kind: statistics.median(each[1:]) for kind, each in waits.items()}
    return [(kind, f"{ms:.1f}", f"{ms - medians['None']:+.1f}") for kind, ms in medians.items()]


def _booking(longest_name):
    name = {f"guest_name_{longest_name}": {"type": "string", "maxLength": longest_name}}
    return BOOKING | {"properties": BOOKING["properties"] | name}


async def beside_awkward_ones(ask, seed):
    body = essay(random.Random(seed), tokens=100).body | {"ignore_eos": False}
    awkward, endings = awkward_constraints(), {}

    async def send(name):
        try:
            endings[name] = (await ask(body | {"structured_outputs": awkward[name]})).ending
        except RequestFailed as refusal:
            endings[name] = refusal.code

    async def send_all():
        for name in awkward:
            await anyio.sleep(1 / _ARRIVALS_PER_S)
            tasks.start_soon(send, name)

    quiet = await run(ask, _healthy(f"quiet {seed}"))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_all)
        beside = await run(ask, _healthy(f"beside {seed}"))
    scores = {"Alone": quiet, f"With {len(awkward)} awkward requests arriving": beside}
    rows = [(name, f"{each.tokens_per_s:.0f}", f"{each.gaps_ms[-1]:.0f}") for name, each in scores.items()]
    return rows, endings


def _healthy(seed):
    """Eight streams, half of them constrained, for longer than the awkward requests take to arrive."""
    free, constrained = (make_workload(name, seed, count=28) for name in ("chat", "extract"))
    mixed = [case for pair in zip(free.cases, constrained.cases, strict=True) for case in pair]
    return Workload(8, constrained.warm_up, mixed)


async def main(server, args):
    async with over_nats(server.nats_url) as ask:
        print_table(["Constraint", "First token, ms", "Added"], await first_tokens(ask, args.seed, args.count))
        rows, endings = await beside_awkward_ones(ask, args.seed)
    print_table(["Healthy streams", "tokens/s", "Worst gap, ms"], rows)
    print("\nThe awkward requests ended as:", dict(Counter(endings.values())))
    if args.verbose:
        print_table(["Awkward request", "Ending"], endings.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30, help="first tokens of each kind")
    parser.add_argument("--verbose", action="store_true", help="list how each awkward request ended")
    arguments = parser.parse_args()
    with servers.headrace() as running:
        anyio.run(main, running, arguments)
