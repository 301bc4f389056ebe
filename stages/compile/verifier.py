"""Checks a finished message against the schemas that it was asked to meet."""

import json
from typing import Self

import jsonschema_rs

from ...schemas.errors import Failure, failure
from ...schemas.results import Message
from ...schemas.turn import Turn


class Verifier:
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def verify(self, turn: Turn, message: Message) -> Failure | None:
        if turn.answer and turn.answer.kind == "json" and not message.tool_calls:
            try:
                jsonschema_rs.validate(json.loads(turn.answer.source), json.loads(message.content or ""), offline=True)
            except ValueError:
                return failure("schema_violation", "detokenize", "The answer breaks its schema.", turn.answer.param)
        return None
