"""Runs one line of a batch. Its requests' ids follow from the line's number, so a takeover generates nothing twice."""

import itertools
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import anyio

from ....schemas.errors import Failure, RequestError, invalid_request
from ....schemas.events import Done, Event, Usage
from ....schemas.objects import StoredBatch
from ....schemas.request import load_body
from ...api.openai.errors import HttpError
from ...api.openai.parser import Call, call_of
from ...api.responses.parser import ResponsesRequest, as_response
from ...api.translation import Encoder, Translation, as_completion
from ...batch.choices import CANCELLED, EXPIRED, run_choices
from ...batch.entries import Entry
from ...client import EventsExpired, HeadraceError, RequestFailed
from ..bodies import check_call_size
from ..deployments import Deployment, Deployments
from ..kept_logprobs import Keep

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")

_KINDS = dict(zip(ENDPOINTS, ("chat", "text", "responses"), strict=True))
_RETRIES = 2
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 60.0


class Answer(NamedTuple):
    line: bytes
    usage: Usage | None = None
    """None for a line that failed."""


class Runnable(NamedTuple):
    deployment: Deployment
    translation: Translation


class LineRunner:
    def __init__(self, deployments: Deployments, tenant: str, batch: StoredBatch, *, is_first_run: bool) -> None:
        self._deployments, self._tenant, self._is_first_run = deployments, tenant, is_first_run
        self._batch_id, self._endpoint, self._created = batch.id, batch.endpoint, batch.created_at
        self._running: dict[int, tuple[Deployment, list[str]]] = {}

    def prepare(self, entry: Entry) -> Runnable | Answer:
        """A line that cannot run has its answer at once."""
        try:
            return self._translate(entry)
        except RequestError as error:
            return Answer(entry.failed(error.take_failure()))
        except HttpError as error:
            return Answer(entry.failed(error.as_failure()))

    async def answer(self, number: int, entry: Entry, line: Runnable, keep: Keep) -> Answer:
        """Raises `HeadraceError` only if the broker is lost."""
        (deployment, translation), failures = line, 0
        for attempt in itertools.count():
            call = self._begin_try(number, attempt, deployment, translation.call)
            try:
                reply, usage = await self._reply(deployment, translation, call, keep)
            except (RequestFailed, EventsExpired) as error:
                why = error.failure if isinstance(error, RequestFailed) else EXPIRED
            except HttpError as error:
                await self.cancel(number)
                return Answer(entry.failed(translation.reword(error).as_failure()))
            else:
                del self._running[number]
                return Answer(entry.answered(call.id, reply), usage)
            del self._running[number]
            await keep(0)
            failures += why.code != "overloaded"  # A batch waits for room until its window closes.
            if not why.retryable or why is CANCELLED or failures > _RETRIES:
                break
            await anyio.sleep(min(_FIRST_PAUSE_S * 2 ** min(attempt, 10), _LONGEST_PAUSE_S))
        return Answer(entry.failed(translation.reword(HttpError.of(why)).as_failure()))

    async def _reply(
        self, deployment: Deployment, translation: Translation, call: Call, keep: Keep
    ) -> tuple[bytes, Usage]:
        encoder: Encoder | None = None
        usages = []

        async def take(choice: int, event: Event) -> None:
            nonlocal encoder
            encoder = encoder or translation.encoder(await deployment.served_model())
            encoder.take(choice, event)
            if isinstance(event, Done):
                usages.append(event.usage)

        async def pause() -> None:
            await keep(encoder.kept_bytes if encoder else 0)

        await run_choices(deployment.client(self._tenant), call, take, fresh=self._is_first_run, pause=pause)
        assert encoder is not None
        return encoder.finish(), total_usage(usages)

    async def cancel(self, number: int) -> None:
        if running := self._running.pop(number, None):
            with suppress(HeadraceError):
                for id in running[1]:
                    await running[0].client(self._tenant).attach(id).cancel()

    async def cancel_leftover(self, number: int, entry: Entry) -> None:
        """Cancel a line's first try, which an earlier owner of the batch may have left running."""
        with suppress(RequestError, HttpError):
            deployment, translation = self._translate(entry)
            self._begin_try(number, 0, deployment, translation.call)
            await self.cancel(number)

    async def cancel_all(self) -> None:
        for number in list(self._running):
            await self.cancel(number)

    def _begin_try(self, number: int, attempt: int, deployment: Deployment, call: Call) -> Call:
        """The call under this try's id, with its requests noted for `cancel`."""
        call = replace(call, id=f"{self._batch_id}-{number}" + (f"-retry{attempt}" if attempt else ""))
        self._running[number] = deployment, list(map(call.request_id, call.choices))
        return call

    def _translate(self, entry: Entry) -> Runnable:
        if entry.problem:
            raise HttpError.of(entry.problem)
        if entry.endpoint not in (None, kind := _KINDS[self._endpoint]):
            raise invalid_request(f"`url` must be {self._endpoint}, the batch's endpoint.", "url")
        if len(entry.body) > self._deployments.home.connection.max_payload:
            raise RequestError("too_large", "admission", "The body is over the broker's limit for a message.", "body")
        fields = load_body(entry.body) | {"stream": False, "priority": 1}
        deployment = self._deployments.choose(fields.get("model"))
        if kind != "responses":
            call = call_of("chat" if kind == "chat" else "text", fields, {})
            check_call_size(call.bytes_held)
            return Runnable(deployment, as_completion(call, self._created))
        asked = ResponsesRequest(fields | {"store": False, "background": False})
        if asked.previous_id or asked.references:
            raise invalid_request("A line cannot refer to a stored response. Give its whole `input`.", "input")
        return Runnable(deployment, as_response(*asked.translate({}, deployment.view.current.model, self._created)))


def total_usage(usages: list[Usage]) -> Usage:
    return Usage(**{name: sum(getattr(each, name) for each in usages) for name in Usage.model_fields})


def unanswered(outcome: str) -> Failure:
    message = f"The batch was {outcome} before this line had its answer."
    return Failure(code=f"batch_{outcome}", stage="gateway", message=message, retryable=True)
