"""Runs a batch's pending entries, a bounded number at a time."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime

import anyio

from ...schemas.errors import Failure
from ...schemas.events import Event
from ..api.json_text import to_json
from ..api.openai.encoder import ResponseEncoder
from ..api.openai.errors import HttpError, bad_request
from ..api.openai.parser import Call, parse_call
from ..client import Client, EventsExpired, Handle, RequestFailed
from .choices import CANCELLED, EXPIRED, run_choices
from .entries import Entry
from .output import OutputFile
from .table import EntryTable, Pending

_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0


class BatchRunner:
    def __init__(
        self, client: Client, table: EntryTable, output: OutputFile, *, concurrency: int, retries: int
    ) -> None:
        self._client, self._table, self._output = client, table, output
        self._concurrency, self._retries = concurrency, retries
        self._model: str | None = None
        self._learning_model = anyio.Lock()
        self._started_at = datetime.now(UTC)

    async def run(self) -> None:
        shared = enumerate(self._table.pending())
        async with anyio.create_task_group() as tasks:
            for _ in range(min(self._concurrency, self._table.total)):
                tasks.start_soon(self._work, shared)

    async def _work(self, shared: Iterator[tuple[int, Pending]]) -> None:
        for taken, pending in shared:
            # Only the first pending entries can have been left in the cluster by an interrupted run.
            line, failed = await self._run_entry(pending, maybe_sent=taken < self._concurrency)
            self._output.add(pending.number, line, failed=failed)
            await anyio.lowlevel.checkpoint()

    async def _run_entry(self, pending: Pending, *, maybe_sent: bool) -> tuple[bytes, bool]:
        entry, state, failed_before, attempt = pending.entry, self._output.state, pending.failed_before, 0
        while True:
            # A first try has the same id in every run, and so runs once. A retry never has an id that has failed.
            is_retry = attempt > 0 or failed_before
            name = f"{state.secret} {entry.key} {(state.runs, attempt) if is_retry else ''}"
            id = f"batch-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
            try:
                reply = await self._reply(_call(entry, id), fresh=is_retry or state.runs == 1 or not maybe_sent)
                return entry.answered(id, reply), False
            except RequestFailed as error:
                why = error.failure
                if not is_retry and state.runs > 1 and self._failed_before_this_run(error):
                    failed_before = True
                    continue
            except EventsExpired:
                why = EXPIRED
            if not why.retryable or why is CANCELLED or attempt == self._retries:
                return entry.failed(why), True
            await anyio.sleep(min(_FIRST_PAUSE_S * 2**attempt, _LONGEST_PAUSE_S))
            attempt += 1

    def _failed_before_this_run(self, error: RequestFailed) -> bool:
        """Whether the request failed before this run began, in which case this run has not tried it yet."""
        return error.retryable and error.result is not None and error.result.finished_at < self._started_at

    async def _reply(self, call: Call, *, fresh: bool) -> bytes:
        taken: list[tuple[int, Event]] = []

        async def take(choice: int, event: Event) -> None:
            taken.append((choice, event))

        handles = await run_choices(self._client, call, take, fresh=fresh)
        encoder = ResponseEncoder(call, await self._model_of(handles[0]), int(time.time()))
        for choice, event in taken:
            encoder.take(choice, event)
        return encoder.finish()

    async def _model_of(self, finished: Handle) -> str:
        """Read the model's name from a result, because a tenant may lack the right to ask for the status."""
        async with self._learning_model:
            if self._model is None:
                if (result := await finished._result_so_far()) is None:
                    raise EventsExpired
                self._model = result.model
        return self._model


def _call(entry: Entry, id: str) -> Call:
    """Parse the entry as the gateway would, so that a line means what it would over HTTP."""
    fields = json.loads(entry.body) | {"stream": False}
    endpoint = entry.endpoint or ("chat" if fields.get("prompt") is None else "text")
    try:
        if endpoint == "responses":
            raise bad_request(
                "`url` must be /v1/chat/completions or /v1/completions. The gateway runs this one.", "url"
            )
        call = parse_call(endpoint, to_json(fields), {}, model=None)
    except HttpError as error:
        why = Failure(code=error.code, stage="admission", message=str(error), retryable=False, param=error.param)
        raise RequestFailed(why) from None
    if entry.endpoint is None and fields.get("max_tokens") is None:
        # The 16 tokens that /v1/completions defaults to would cut a bare body's answer short.
        call = replace(call, shared_json=to_json(json.loads(call.shared_json) | {"max_tokens": None}))
    return replace(call, id=id)
