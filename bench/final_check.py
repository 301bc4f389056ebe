"""How many short answers a second the final check passes, with its child processes, on one core."""

import json
import os
import time

import anyio
from driver import print_table

from headrace.schemas.request import parse_request
from headrace.schemas.results import Message
from headrace.schemas.turn import Turn
from headrace.stages.grammar.validator import SchemaValidator

ANSWERS = 5000
ANSWER = Message(content=json.dumps({"name": "Ada", "day": "2024-02-29", "tags": ["a", "b"]}))


def turn_of(number):
    properties = {"name": {"type": "string"}, "day": {"format": "date"}, "tags": {"uniqueItems": True}}
    schema = {"title": str(number), "type": "object", "properties": properties, "required": list(properties)}
    return Turn(answer=parse_request(json.dumps({"prompt": "a", "json_schema": schema}).encode()).constraint)


async def rate(schemas):
    turns = [turn_of(number) for number in range(schemas)]
    async with SchemaValidator() as validator:
        started = time.perf_counter()
        for number in range(ANSWERS):
            if failure := await validator.verify(turns[number % schemas], ANSWER):
                raise SystemExit(failure.message)
        return ANSWERS / (time.perf_counter() - started)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print_table(
        ["Different schemas", "Answers/s"], ((str(each), f"{anyio.run(rate, each):,.0f}") for each in (1, ANSWERS))
    )
