"""Sends the documents that have no answer yet, a bounded number at a time."""

import hashlib
from collections.abc import Iterator
from typing import Any

import anyio

from ...schemas.results import Result
from ..client import Client, EventsExpired, RequestFailed
from .answers import Answer, Answers

Json = dict[str, Any]

INSTRUCTION = "Extract the fields from the user's document. Copy values from it, and add nothing that it does not say."
DEFAULTS: Json = {
    "temperature": 0,
    "max_tokens": 1024,
    "fit_max_tokens": True,
    "on_length": "close",
    # The shortest loop is forty tokens, so that a long number or a row of dashes is none.
    "repetition_detection": {"min_pattern_size": 8, "max_pattern_size": 128, "min_count": 5},
    "field_confidence": True,
    "schema_in_prompt": True,
    "priority": 1,
    "stream": False,
}
_RETRIES = 2
_FIRST_PAUSE_S = 0.5


def with_document(request: Json, document: str) -> Json:
    return request | {"messages": [*request["messages"], {"role": "user", "content": document}]}


async def answer_all(client: Client, answers: Answers, request: Json, concurrency: int) -> None:
    async def work(shared: Iterator[tuple[int, tuple[str, str]]]) -> None:
        for taken, (key, document) in shared:
            # Only the first pending documents can have been left in the cluster by an interrupted run.
            maybe_sent = answers.run > 1 and taken < concurrency
            answers.add(key, await _answer(client, answers, key, with_document(request, document), maybe_sent))
            await anyio.lowlevel.checkpoint()

    shared = enumerate(answers.pending())
    async with anyio.create_task_group() as tasks:
        for _ in range(min(concurrency, answers.total)):
            tasks.start_soon(work, shared)


async def _answer(client: Client, answers: Answers, key: str, body: Json, maybe_sent: bool) -> Answer:
    for attempt in range(_RETRIES + 1):
        # A try that may be in the cluster has the id that the first run gave it, and so runs once.
        name = f"{answers.secret} {key} {1 if maybe_sent and not attempt else answers.run} {attempt}"
        id = f"extract-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
        try:
            handle = await client.submit(body, id=id, fresh=bool(attempt) or not maybe_sent)
            return answer_of(await handle.result())
        except RequestFailed as error:
            answer = Answer(status="failed", error=str(error), retryable=error.retryable)
        except EventsExpired:
            answer = Answer(status="failed", error="The answer expired before it was collected.", retryable=True)
        if not answer.retryable:
            break
        await anyio.sleep(_FIRST_PAUSE_S * 2**attempt)
    return answer


def answer_of(result: Result) -> Answer:
    if result.finish_reason == "cancelled":
        return Answer(status="failed", error="The request was cancelled.", retryable=True)
    if result.finish_reason == "length" and result.shortened is None:
        return Answer(status="cut", error="The answer was cut off before it was valid. Raise --max-tokens.")
    return Answer(
        status="shortened" if result.shortened else "whole",
        text=(result.message and result.message.content) or "",
        shortened=result.shortened or (),
        least_sure=min((result.confidence or {}).items(), key=lambda each: each[1], default=None),
    )
