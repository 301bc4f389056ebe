"""How much of JSON Schema is served, and how exactly. Every schema goes through the real compiler and verifier.

    python bench/schemas.py SCHEMAS.jsonl TEST_SUITE_FOLDER

A .jsonl file has one {"schema": …, "tests": [{"data": …, "valid": …}]} a line, as in JSONSchemaBench's maskbench.
A folder holds files of the official JSON Schema Test Suite.
"""

import argparse
import json
import time
from collections import Counter, defaultdict
from pathlib import Path

import anyio
import numpy as np

from headrace.schemas.errors import Failure
from headrace.schemas.grammar import Constraint
from headrace.schemas.results import Message
from headrace.schemas.turn import Turn
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.compile.compiler import Compiler
from headrace.stages.grammar.matchers import Matchers
from headrace.stages.grammar.validator import SchemaValidator


def read_groups(path):
    if path.is_dir():
        return [group for file in sorted(path.glob("*.json")) for group in json.loads(file.read_bytes())]
    return [json.loads(line) for line in path.read_bytes().splitlines()]


class Survey:
    def __init__(self, vocabulary, compiler, verifier, matchers):
        self.vocabulary, self.compiler, self.verifier, self.matchers = vocabulary, compiler, verifier, matchers
        self.counts = Counter()
        self.seconds = defaultdict(list)

    def timed(self, name, started):
        self.seconds[name].append(time.perf_counter() - started)

    async def add(self, group):
        constraint = Constraint(kind="json", source=json.dumps(group["schema"]), param="schema")
        for name in ("compile, cold", "compile, cached"):
            started = time.perf_counter()
            grammar = await self.compiler.compile(constraint)
            self.timed(name, started)
        self.counts["schemas"] += 1
        if isinstance(grammar, Failure):
            print(f"  refused {group.get('name') or group.get('description')}: {grammar.message}")
            return
        self.counts.update(["served", grammar.backend])
        self.counts["held wholly"] += not grammar.checked_at_end
        for name in ("open a matcher, cold", "open a matcher, cached"):
            started = time.perf_counter()
            self.matchers.open(grammar)
            self.timed(name, started)
        for test in group.get("tests", ()):
            text = json.dumps(test["data"], ensure_ascii=False)
            possible = self.can_write(grammar, text, masks=200 if test["valid"] else 0)
            succeeds = possible and await self.passes(constraint, text)
            if test["valid"]:
                self.counts.update({"valid": 1, "impossible": not possible, "refused late": possible and not succeeds})
            else:
                unlisted = possible and not grammar.checked_at_end
                self.counts.update({"invalid": 1, "could succeed": succeeds, "missed and unlisted": unlisted})

    def can_write(self, grammar, text, masks):
        matcher = self.matchers.open(grammar)
        mask = np.zeros(-(-len(self.vocabulary) // 32), dtype=np.int32)
        for position, token in enumerate(self.vocabulary.encode(text)):
            if position < masks:
                started = time.perf_counter()
                matcher.fill_mask(mask)
                self.timed(f"mask, {grammar.backend}", started)
            if not matcher.accept(token):
                return False
        matcher.fill_mask(mask)
        return any(int(mask[token >> 5]) >> (token & 31) & 1 for token in self.vocabulary.end_tokens)

    async def passes(self, constraint, text):
        started = time.perf_counter()
        fault = await self.verifier.verify(Turn(answer=constraint), Message(content=text))
        self.timed("final check", started)
        return fault is None

    def report(self):
        parts = {
            "schemas": ["served", "held wholly", "xgrammar", "llguidance"],
            "invalid": ["could succeed", "missed and unlisted"],
            "valid": ["impossible", "refused late"],
        }
        for whole, names in parts.items():
            for name in names:
                count, total = self.counts[name], self.counts[whole]
                print(f"{whole}, {name}: {count} of {total} ({count / max(total, 1):.1%})")
        for name, seconds in self.seconds.items():
            median, high, most = np.percentile(seconds, [50, 99, 100]) * 1000
            print(f"{name}: median {median:.3f} ms, p99 {high:.1f} ms, max {most:.1f} ms")


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    options = parser.parse_args()
    vocabulary = Checkpoint.open(options.model).vocabulary
    matchers = Matchers(vocabulary)
    async with Compiler(vocabulary) as compiler, SchemaValidator() as verifier:
        for path in options.paths:
            print(path.name)
            survey = Survey(vocabulary, compiler, verifier, matchers)
            for group in read_groups(path):
                await survey.add(group)
            survey.report()


if __name__ == "__main__":
    anyio.run(main)
