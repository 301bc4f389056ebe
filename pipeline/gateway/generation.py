"""The routes that keep nothing: chat, completions and messages, and those that count or spell tokens."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from ...schemas.tokenizing import TokenAnswer, TokenQuestion
from ..api import tokenizing
from ..api.anthropic import parser as anthropic
from ..api.openai.errors import HttpError, unavailable
from ..api.openai.parser import Endpoint, call_of
from ..api.translation import as_completion
from ..broker.connection import Unavailable
from .calls import Calls
from .deployments import Deployment
from .discovery import BROKER, describe_missing

Json = dict[str, Any]

_ADMISSION_TIMEOUT_S = 60.0


class GenerationRoutes:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._deployments = calls, calls.deployments

    async def complete(self, endpoint: Endpoint, tenant: str, request: Request) -> ASGIApp:
        async with self._calls.body_of(tenant, request) as (fields, size):
            deployment = self._deployments.choose(fields.get("model"))
            call = await self._calls.parse(tenant, size, partial(call_of, endpoint, fields, request.headers))
        return self._calls.run(tenant, request, deployment, as_completion(call, int(time.time())))

    async def messages(self, tenant: str, request: Request) -> ASGIApp:
        async with self._calls.body_of(tenant, request) as (fields, size):
            deployment = self._deployments.choose(fields.get("model"))
            translate = partial(anthropic.translate, fields, request.headers, model_reasons=_reasons(deployment))
            translation = await self._calls.parse(tenant, size, translate)
        return self._calls.run(tenant, request, deployment, translation)

    async def count_tokens(self, tenant: str, request: Request) -> ASGIApp:
        def question(fields: Json) -> TokenQuestion:
            reasons = _reasons(self._deployments.choose(fields.get("model")))
            return TokenQuestion(request=anthropic.chat_request(fields, model_reasons=reasons), detail="count")

        return await self._ask(tenant, request, question, lambda _, answer: {"input_tokens": answer.prompt_tokens})

    async def tokenize(self, tenant: str, request: Request) -> ASGIApp:
        return await self._ask(tenant, request, tokenizing.tokenize_question, tokenizing.tokenize_reply)

    async def detokenize(self, tenant: str, request: Request) -> ASGIApp:
        return await self._ask(tenant, request, tokenizing.detokenize_question, tokenizing.detokenize_reply)

    async def _ask(
        self,
        tenant: str,
        request: Request,
        question_of: Callable[[Json], TokenQuestion],
        reply_of: Callable[[TokenQuestion, TokenAnswer], Json],
    ) -> ASGIApp:
        async with self._calls.body_of(tenant, request) as (fields, size):
            connection = self._deployments.choose(fields.get("model")).connection
            question = await self._calls.parse(tenant, size, partial(question_of, fields))
            if len(data := question.encode()) > connection.max_payload:
                raise HttpError(413, "too_large", "The body is over the broker's limit for a message.")
            try:
                subject = connection.subjects.token_question(tenant)
                data = (await connection.request(subject, data, timeout=_ADMISSION_TIMEOUT_S)).data
            except Unavailable:
                raise unavailable(describe_missing("admission" if connection.connected else BROKER)) from None

        def reply() -> ASGIApp:
            if (answer := TokenAnswer.model_validate_json(data)).error:
                raise HttpError.of(answer.error)
            return JSONResponse(reply_of(question, answer))

        return await self._calls.parse(tenant, len(data), reply)


def _reasons(deployment: Deployment) -> bool:
    return deployment.view.current.reasoning_parser != "none"
