"""Runs a request through real admission, compile, engine and detokenizer, on a scripted model."""

import json
from contextlib import closing
from dataclasses import dataclass
from functools import cache

from headrace.schemas.errors import Failure
from headrace.stages.compile.probe import GrammarProbe
from headrace.stages.compile.room import with_room
from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.detokenize import Detokenizer
from headrace.stages.grammar.matchers import Matchers
from support.scripted import ScriptedModel


@dataclass
class Finished:
    tokens: list
    chances: list
    closings: list
    text: str
    reasoning: str | None
    finish_reason: str
    stop_reason: object
    shortened: tuple | None
    confidence: dict | None

    @property
    def value(self):
        return json.loads(self.text)


@cache
def _tools(vocabulary):
    return cache(GrammarProbe(vocabulary).choose_grammar), Matchers(vocabulary)


def compiled_job(deployment, **body):
    """The job, or the refusal of compile."""
    job = deployment.admit(**body)
    if job.constraint is None:
        return job
    grammar = with_room(job, _tools(deployment.vocabulary)[0](job.constraint), deployment.output_format)
    return grammar if isinstance(grammar, Failure) else job.model_copy(update={"grammar": grammar})


def saying(deployment, job, text, doubts=()):
    """A model that goes on with `text` from where its output parts from it. `text` may be a function of the output.

    At each of `doubts`, a text that its output may end with, it has a second choice that is nearly as likely.
    """
    pieces = deployment.vocabulary.pieces
    longest_first = sorted(
        (token for token, piece in enumerate(pieces) if piece), key=lambda token: -len(pieces[token])
    )

    def script(tokens):
        said = b"".join(pieces[token] for token in tokens[len(job.prompt) :])
        rest = text(said.decode(errors="ignore")).encode() if callable(text) else text.encode()[len(said) :]
        fitting = [token for token in longest_first if rest.startswith(pieces[token])]
        logits = {token: 60.0 - 20 * rank for rank, token in enumerate(fitting[:3])}
        if said.decode(errors="ignore").endswith(tuple(doubts)):
            logits[deployment.encode("7")[0]] = 59.9
        return logits or list(deployment.vocabulary.end_tokens)

    return ScriptedModel(len(pieces), script)


def finish(deployment, job, model, earlier=None, cut=0, **options):
    """With `earlier`, resume after its first `cut` tokens, knowing what the log would hold by then."""
    tokens, chances = (earlier.tokens[:cut], earlier.chances[:cut]) if earlier else ([], [])
    closings = [each for each in earlier.closings if each.start < cut + (not each.is_last)] if earlier else []
    opener = _tools(deployment.vocabulary)[1].open
    with closing(Engine(model, deployment.output_format, opener, EngineOptions(**options))) as engine:
        engine.add("key", job, tokens, closed_at=next((each.start for each in closings if each.is_last), None))
        while not engine.idle:
            for update in engine.step():
                assert update.failure is None, update.failure
                tokens, chances, closings = tokens + update.tokens, chances + update.chances, closings + update.closings
    detokenizer = Detokenizer(job, deployment.output_format, call_id_seed="seed")
    detokenizer.note(chances, closings)
    detokenizer.feed(tokens)
    detokenizer.flush()
    message, reason = detokenizer.message(), detokenizer.finish_reason(update.finish)
    ending = reason, detokenizer.stop_reason, *detokenizer.fields(update.finish)
    return Finished(tokens, chances, closings, message.content, message.reasoning, *ending)
