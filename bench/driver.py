"""Sends a workload over HTTP or NATS, a fixed number of requests at a time, and scores what comes back."""

import gc
import json
import operator
import statistics
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise

import anyio
import httpx2
import jsonschema
from workloads import BOOKING, MODEL

from headrace import Client


@dataclass
class Answer:
    sent_at: float = field(default_factory=time.perf_counter)
    pieces: list[str] = field(default_factory=list)
    heard_at: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    ending: str = ""

    def hear(self, text):
        self.pieces.append(text)
        self.heard_at.append(time.perf_counter())

    @property
    def first_token_ms(self):
        return (self.heard_at[0] - self.sent_at) * 1000

    @property
    def gaps_ms(self):
        return [(later - earlier) * 1000 for earlier, later in pairwise(self.heard_at)]


@dataclass(frozen=True)
class Score:
    tokens_per_s: float
    first_token_ms: float
    """The median."""
    gaps_ms: list[float] = field(repr=False)
    """Between one stream's events, shortest first."""
    prompt_tokens_per_s: float | None = None
    valid_per_s: float | None = None
    valid_share: float | None = None
    fields_right: float | None = None

    @property
    def rate(self):
        return next(
            each for each in (self.valid_per_s, self.prompt_tokens_per_s, self.tokens_per_s) if each is not None
        )


@asynccontextmanager
async def over_http(url, model=MODEL):
    """Yields a function that asks any OpenAI-compatible server."""
    # A connection for each request, because llama.cpp closes it after a streamed answer.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(base_url=url, timeout=600, trust_env=False, limits=limits) as http:

        async def ask(body):
            answer = Answer()
            body = body | {"model": model, "chat_template_kwargs": {"enable_thinking": False}}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            async with http.stream("POST", "/v1/chat/completions", json=body) as response:
                response.raise_for_status()
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        _read_chunk(json.loads(line.removeprefix("data: ")), answer)
            return answer

        yield ask


def _read_chunk(chunk, answer):
    for choice in chunk["choices"]:
        if text := choice["delta"].get("content"):
            answer.hear(text)
        answer.ending = choice.get("finish_reason") or answer.ending
    if usage := chunk.get("usage"):
        answer.tokens, answer.prompt_tokens = usage["completion_tokens"], usage["prompt_tokens"]


@asynccontextmanager
async def over_nats(url, prefix="llm"):
    """Yields a function that asks Headrace with no gateway between."""
    async with Client(url, prefix=prefix) as client:

        async def ask(body):
            answer = Answer()
            async for event in (await client.submit(body | {"stream": True})).events():
                if event.type == "content":
                    answer.hear(event.text)
                elif event.type == "done":
                    answer.tokens, answer.ending = event.usage.completion_tokens, event.finish_reason
                elif event.type == "error":
                    answer.ending = event.code
            return answer

        yield ask


async def run(ask, workload):
    await ask(workload.warm_up.body)
    waiting, answered = iter(workload.cases), []

    async def stream():
        for case in waiting:
            answered.append((case, await ask(case.body)))

    started = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for _ in range(workload.streams):
            tasks.start_soon(stream)
    return score(answered, time.perf_counter() - started, rates_prompts=workload.rates_prompts)


def measure(connection, workload):
    """`connection` is what `over_http` or `over_nats` returns."""

    async def connect_and_run():
        async with connection as ask:
            return await run(ask, workload)

    gc.set_threshold(50_000)  # The driver shares its cores with the server.
    return anyio.run(connect_and_run)


def score(answered, seconds, *, rates_prompts=False):
    answers = [answer for _, answer in answered]
    if failed := {answer.ending for answer in answers} - {"stop", "length"}:
        raise SystemExit(f"requests ended with {sorted(failed)}")
    speed = (
        sum(answer.tokens for answer in answers) / seconds,
        statistics.median(answer.first_token_ms for answer in answers),
        sorted(gap for answer in answers for gap in answer.gaps_ms),
        _prompt_tokens_per_s(answers) if rates_prompts else None,
    )
    marks = [_fields_right(case, "".join(answer.pieces)) for case, answer in answered if case.facts]
    if not marks:
        return Score(*speed)
    valid = [mark for mark in marks if mark is not None]
    return Score(*speed, len(valid) / seconds, len(valid) / len(marks), sum(valid) / len(marks))


def _prompt_tokens_per_s(answers):
    return 1000 * sum(answer.prompt_tokens for answer in answers) / sum(answer.first_token_ms for answer in answers)


def _fields_right(case, text):
    """None for an answer that breaks the schema."""
    try:
        value = json.loads(text)
        jsonschema.validate(value, BOOKING)
    except (ValueError, jsonschema.ValidationError):
        return None
    return statistics.mean(reduce(operator.getitem, path, value) == fact for path, fact in case.facts.items())


def print_table(header, rows):
    """As Markdown, each row as soon as it is known."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
