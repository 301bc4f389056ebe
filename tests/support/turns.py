"""Runs whole turns without a broker: real admission, compile, guide and detokenizer."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np

from headrace.stages.compile.probe import GrammarProbe
from headrace.stages.decode.guidance.guide import Guide
from headrace.stages.detokenize import Detokenizer
from headrace.stages.grammar.matchers import Matchers


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@dataclass
class Reading:
    """A turn as a client sees it."""

    events: list
    message: object
    finish_reason: str
    reasoning_tokens: int
    tokens: list

    @property
    def content(self):
        return self.message.content

    @property
    def reasoning(self):
        return self.message.reasoning

    @property
    def causes(self):
        return [event.cause for event in self.events if event.type == "reasoning_end"]

    @property
    def calls(self):
        return [(call.function.name, json.loads(call.function.arguments)) for call in self.message.tool_calls or ()]


def read(deployment, job, tokens, *, cuts=None, ending="stop"):
    """Detokenize `tokens` in steps that end at `cuts` (by default one a token), and join neighbouring events."""
    detokenizer = Detokenizer(job, deployment.output_format, call_id_seed="seed")
    edges = [0, *(range(1, len(tokens)) if cuts is None else cuts), len(tokens)]
    events = [event for at in range(1, len(edges)) for event in detokenizer.feed(tokens[edges[at - 1] : edges[at]])]
    events = _join(events + detokenizer.flush())
    message = detokenizer.message()
    assert "".join(event.text for event in events if event.type == "content") == (message.content or "")
    assert "".join(event.text for event in events if event.type == "reasoning") == (message.reasoning or "")
    streamed = [(event.call_id, event.name, event.arguments) for event in events if event.type == "tool_call"]
    assert streamed == [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return Reading(events, message, detokenizer.finish_reason(ending), detokenizer.reasoning_tokens, list(tokens))


def _join(events):
    joined = []
    for event in events:
        last = joined[-1] if joined and joined[-1].type == event.type else None
        if last and event.type in ("content", "reasoning"):
            joined[-1] = last.model_copy(update={"text": last.text + event.text})
        elif last and event.type == "tool_call" and last.index == event.index:
            assert event.name is None
            joined[-1] = last.model_copy(update={"arguments": last.arguments + event.arguments})
        else:
            joined.append(event)
    return joined


@cache
def matchers(vocabulary):
    return Matchers(vocabulary)


@cache
def _probe(vocabulary):
    return GrammarProbe(vocabulary)


@cache
def _compile(vocabulary, constraint):
    return _probe(vocabulary).choose_grammar(constraint)


def prepare(deployment, **body):
    """An admitted job, with its grammar if it has a constraint."""
    job = deployment.admit(**body)
    return (
        job.model_copy(update={"grammar": _compile(deployment.vocabulary, job.constraint)}) if job.constraint else job
    )


def open_guide(deployment, job):
    return Guide(job, deployment.output_format, lambda grammar: matchers(deployment.vocabulary).open(grammar))


def legal_next(deployment, guide):
    """One boolean a token."""
    size = len(deployment.vocabulary)
    if not guide.masked:
        return np.ones(size, dtype=bool)
    mask = np.full(-(-size // 32), 0x55555555, dtype=np.int32)
    guide.fill_mask(mask)
    return np.unpackbits(mask.view(np.uint8), bitorder="little")[:size].astype(bool)


def generate(deployment, job, choose):
    """Run a turn in which `choose(legal)` picks each token, and check that guide and detokenizer agree."""
    guide, tokens = open_guide(deployment, job), []
    while not guide.finish:
        legal = legal_next(deployment, guide)
        tokens.append(int(choose(legal)))
        assert legal[tokens[-1]], f"{deployment.spell(tokens[-1:])!r} is masked after {deployment.spell(tokens[:-1])!r}"
        guide.advance(tokens[-1])
    reading = read(deployment, job, tokens, ending=guide.finish)
    assert guide.take_transitions() == [event for event in reading.events if event.type == "reasoning_end"]
    return reading


def say(deployment, job, script):
    """The model writes `script` (text or tokens). Every token of it has to be legal."""
    tokens = iter(deployment.encode(script) if isinstance(script, str) else script)
    return generate(deployment, job, lambda legal: next(tokens))


def insist(deployment, job, script):
    """The model writes each token of `script` as soon as it is legal, and otherwise ends or says the least it can."""
    wanted = list(deployment.encode(script) if isinstance(script, str) else script)
    fallback = [*deployment.vocabulary.end_tokens, *(deployment.encode(text)[0] for text in '"}]')]

    def choose(legal):
        if wanted and legal[wanted[0]]:
            return wanted.pop(0)
        return next((token for token in fallback if legal[token]), legal.argmax())

    return generate(deployment, job, choose)
