"""The engine on a scripted model, with the real guide and real grammars."""

import itertools
import json
import math
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from headrace.parsers.output_format import resolve_output_format
from headrace.schemas.grammar import Constraint, Grammar
from headrace.schemas.job import Job, Sampling
from headrace.schemas.turn import Turn
from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.decode.guidance.guide import Guide
from headrace.stages.decode.sampling import penalties
from headrace.stages.decode.sampling.sampler import SamplerOutput
from headrace.stages.decode.sampling.selection import choose
from headrace.stages.decode.speculation.ngram import NgramProposer
from headrace.stages.decode.speculation.policy import DraftKind, StepCost
from headrace.stages.grammar.matchers import Matchers
from support.scripted import ScriptedModel, drain, recite

END = 2
GRAMMARS = {
    "xgrammar": Grammar(
        backend="xgrammar",
        syntax="ebnf",
        source=r"""root ::= "{\"customer_name\": \"" [A-Za-z ]{1,14} "\", \"größe\": " ("true" | "false") "}" """,
    ),
    "llguidance": Grammar(
        backend="llguidance",
        syntax="lark",
        source=r"""start: "{\"customer_name\": \"" /[A-Za-z ]{1,14}/ "\", \"größe\": " ("true" | "false") "}" """,
    ),
}
ANSWER = '{"customer_name": "Ada Brandt", "größe": true}'
SAMPLINGS = [
    {},
    {"temperature": 0.8, "seed": 5, "top_p": 0.9},
    {"temperature": 1, "seed": 6, "frequency_penalty": 0.3, "repetition_penalty": 1.05, "top_logprobs": 2},
]


@pytest.fixture(autouse=True)
def drafts_always_pay(monkeypatch):
    """Otherwise how much is drafted would depend on this machine's timing."""
    monkeypatch.setattr(StepCost, "record", lambda self, **_: setattr(self, "break_even", 0.1))


class Rig:
    def __init__(self, vocabulary):
        self.vocabulary, self.encode = vocabulary, vocabulary.encode
        self.output_format = resolve_output_format(vocabulary, None, reasoning_parser="deepseek_r1")
        self.open = Matchers(vocabulary).open

    def job(self, prompt, grammar=None, turn=None, *, max_tokens=40, **sampling):
        answer = grammar and Constraint(kind="grammar", source=grammar.source, param="grammar")
        return Job(
            prompt=tuple(self.encode(prompt)),
            sampling=Sampling(max_tokens=max_tokens, **sampling),
            turn=Turn(answer=answer, **turn or {}),
            constraint=answer,
            grammar=grammar,
        )

    def reciter(self, job, text, **sizes):
        return ScriptedModel(len(self.vocabulary), recite({job.prompt: self.encode(text)}, END), **sizes)

    def rambler(self, **sizes):
        """Mostly repeats itself, so that some draft tokens are right and some are wrong."""
        words = [*self.encode(' Ada of Quito",'), END]

        def script(tokens):
            following = words[(words.index(tokens[-1]) + 1) % 4] if tokens[-1] in words else words[0]
            return dict.fromkeys(words[:-1], 9.0) | {following: 9.0 + hash(tuple(tokens)) % 7 - 1.5}

        return ScriptedModel(len(self.vocabulary), script, noise=0.5, **sizes)

    def engine(self, model, **options):
        options = EngineOptions(mask_patience_s=60, mask_budget_s=120, **options)
        return closing(Engine(model, self.output_format, self.open, options))

    def run(self, model, job, tokens=(), **options):
        with self.engine(model, **options) as engine:
            engine.add("only", job, tokens)
            outcome = drain(engine)["only"]
            self.totals = engine.totals
            assert engine.load()[:3] == (0, 0, 0)
            return outcome

    def text(self, tokens):
        return b"".join(self.vocabulary.pieces[token] for token in tokens if token != END).decode()

    def one_at_a_time(self, model, job):
        """The slow, obvious decoder."""
        guide, output, sampling = Guide(job, self.output_format, self.open), [], job.sampling
        while not guide.finish:
            logits = model.logits_after([*job.prompt, *output])
            for token in {*job.prompt, *output}:
                logits[token] *= sampling.repetition_penalty ** (-1 if logits[token] > 0 else 1)
                logits[token] -= sampling.frequency_penalty * output.count(token)
            mask = np.empty(len(self.vocabulary) // 32, np.int32)
            guide.fill_mask(mask)
            logits[torch.from_numpy(np.unpackbits(mask.view(np.uint8), bitorder="little") == 0)] = -math.inf
            output.append(choose(logits[None], [sampling], [len(output)]).item())
            guide.advance(output[-1])
        return output

    def mixed_jobs(self):
        thinking = {"start": "reasoning", "thinking_token_budget": 9}
        shapes = [(None, None), (GRAMMARS["xgrammar"], None), (GRAMMARS["llguidance"], thinking)]
        return [
            self.job("One start that they share. " * 3 + " Ada of Quito" * number, grammar, turn, **sampling)
            for number, sampling in enumerate(SAMPLINGS)
            for grammar, turn in shapes
        ]


@pytest.fixture(scope="module")
def rig(smol):
    return Rig(smol.vocabulary)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"drafts": False, "prefix_caching": False}),
        ({}, {}),
        ({"page_size": 4, "page_count": 30, "step_tokens": 12}, {}),
    ],
    ids=["plain", "drafts", "preemption"],
)
def test_a_batch_equals_one_token_at_a_time(rig, sizes, options):
    model, jobs = rig.rambler(**sizes), rig.mixed_jobs()
    with rig.engine(model, jump_forward=False, **options) as engine:
        for number, job in enumerate(jobs):
            engine.add(str(number), job)
        outcomes, totals = drain(engine), engine.totals
        assert engine.load()[:3] == (0, 0, 0)
    assert [outcomes[str(number)].tokens for number in range(len(jobs))] == [rig.one_at_a_time(model, j) for j in jobs]
    assert (0 < totals.accepted_tokens < totals.drafted_tokens) == options.get("drafts", True)
    assert bool(totals.preemptions) == bool(sizes)


@pytest.fixture(scope="module")
def alone(rig):
    """The outcome of each of the mixed jobs, with no neighbours and no drafts."""
    return [rig.run(rig.rambler(), job, drafts=False) for job in rig.mixed_jobs()]


def with_overlap(model):
    """Lets a scripted model take tokens from the device, as a GPU's does. `overlapped` counts the passes that did."""
    forward = model.forward

    def forward_from(rows, sampled=None):
        if sampled is not None:
            model.overlapped += 1
            assert sampled.min() >= 0
            rows = [replace(row, tokens=[token]) for row, token in zip(rows, sampled.tolist(), strict=True)]
        return forward(rows)

    model.forward, model.supports_overlap, model.overlapped = forward_from, True, 0
    return model


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {"drafts": False}),
        ({}, {"max_num_seqs": 2}),
        ({"page_size": 4, "page_count": 30, "step_tokens": 12}, {"drafts": False}),
    ],
    ids=["forcing", "drafts", "preemption"],
)
def test_overlap_scheduling_changes_nothing(rig, alone, sizes, options):
    jobs, model, outcomes = rig.mixed_jobs(), with_overlap(rig.rambler(**sizes)), {}
    with rig.engine(model, **options) as engine:
        for number, job in enumerate(jobs):
            engine.add(str(number), job)
            engine.add("cancelled", jobs[0])
            drain(engine, outcomes, until=lambda _, goal=3 * number: engine.totals.steps > goal)
            engine.remove("cancelled")
            outcomes.pop("cancelled", None)
        drain(engine, outcomes)
        assert engine.load()[:3] == (0, 0, 0)
    assert model.overlapped > 3
    assert [replace(outcomes[str(number)], cached_tokens=0) for number in range(len(jobs))] == alone


def test_a_steady_batch_has_its_next_pass_launched_before_its_tokens_are_read(rig, monkeypatch):
    model, launched, read = with_overlap(rig.rambler(page_size=4)), [], SamplerOutput.read
    monkeypatch.setattr(SamplerOutput, "read", lambda output: launched.append(len(model.steps)) or read(output))
    job = rig.job("Go.", GRAMMARS["llguidance"], {"start": "reasoning"}, max_tokens=12, presence_penalty=0.1)
    with rig.engine(model, drafts=False) as engine:
        for key in "abc":
            engine.add(key, job)
        drain(engine)
    assert launched == list(range(2, 14))


@pytest.mark.parametrize(("streams", "drafts_are_fed"), [(2, True), (17, False)])
def test_a_stray_guess_does_not_stop_a_large_batch_from_with_overlap(rig, monkeypatch, streams, drafts_are_fed):
    model, drafting = with_overlap(rig.rambler()), rig.job("Guess.", max_tokens=6, ignore_eos=True)
    draft = rig.encode(" of")[0], DraftKind()
    monkeypatch.setattr(
        NgramProposer, "propose", lambda self, fed: None if fed or self._tokens[0] != drafting.prompt[0] else draft
    )
    with rig.engine(model) as engine:
        for number in range(streams):
            engine.add(str(number), rig.job("Or not.", max_tokens=6, ignore_eos=True) if number else drafting)
        drain(engine)
        assert (engine.totals.drafted_tokens > 0) == drafts_are_fed
    assert (model.overlapped == 6) != drafts_are_fed


def test_a_failed_sample_is_not_fed_to_an_overlapped_step(rig):
    model = with_overlap(ScriptedModel(len(rig.vocabulary), lambda _: {7: math.nan}))
    assert rig.run(model, rig.job("Go."), drafts=False).failure.code == "internal"
    assert model.overlapped == 1


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")],
    ids=["torch", "driver", "cublas"],
)
def test_a_lack_of_memory_anywhere_in_an_overlapped_step_changes_nothing(rig, monkeypatch, error):
    job = rig.job("Go.", max_tokens=20, ignore_eos=True, frequency_penalty=2)
    wanted, model, calls = rig.run(rig.rambler(), job).tokens, with_overlap(rig.rambler()), itertools.count()

    def now_and_then(work):
        return lambda *arguments: Mock(side_effect=error)() if next(calls) % 11 == 10 else work(*arguments)

    monkeypatch.setattr(penalties, "_write", now_and_then(penalties._write))
    model.forward, model.logits = now_and_then(model.forward), now_and_then(model.logits)
    with rig.engine(model, drafts=False) as engine:
        engine.add("one", job)
        engine.add("other", job)
        assert [outcome.tokens for outcome in drain(engine).values()] == [wanted] * 2
    assert model.overlapped > 3


def test_with_jump_forward_on_neither_drafts_nor_preemption_change_the_output(rig, alone):
    jobs = rig.mixed_jobs()
    with rig.engine(rig.rambler(page_size=4, page_count=30, step_tokens=12)) as engine:
        for number, job in enumerate(jobs):
            engine.add(str(number), job)
        outcomes, totals = drain(engine), engine.totals
    assert min(totals.preemptions, totals.forced_tokens, totals.accepted_tokens) > 0
    for number, wanted in enumerate(alone):
        got = outcomes[str(number)]
        assert (got.tokens, got.logprobs, got.finish) == (wanted.tokens, wanted.logprobs, wanted.finish)
        assert got.transitions == wanted.transitions


@pytest.mark.parametrize("backend", GRAMMARS)
@pytest.mark.parametrize("sampling", SAMPLINGS[::2], ids=["greedy", "seeded"])
def test_resuming_at_any_token_gives_the_unbroken_run(rig, backend, sampling):
    turn = {"start": "reasoning", "thinking_token_budget": 3}
    job, model = rig.job("Who? Ada of Quito", GRAMMARS[backend], turn, **sampling), rig.rambler()
    whole = rig.run(model, job)
    assert whole.finish == "stop"
    assert set(json.loads(rig.text(whole.tokens).partition("</think>")[2])) == {"customer_name", "größe"}
    assert [each.cause for each in whole.transitions] == ["budget"]
    cuts = range(len(whole.tokens) + 1)
    with rig.engine(model) as engine:
        for cut in cuts:
            engine.add(str(cut), job, whole.tokens[:cut])
        rests = drain(engine)
    for cut in cuts:
        rest = rests[str(cut)]
        assert (rest.tokens, rest.logprobs, rest.finish) == (whole.tokens[cut:], whole.logprobs[cut:], "stop")
        assert rest.transitions == whole.transitions


@pytest.mark.parametrize("backend", GRAMMARS)
def test_forced_text_takes_no_steps_and_is_tokenized_as_the_model_would(rig, backend):
    job, wanted = rig.job("Go.", GRAMMARS[backend]), [*rig.encode(ANSWER), END]
    assert rig.run(rig.reciter(job, ANSWER), job, jump_forward=False, drafts=False).tokens == wanted
    assert rig.totals.steps == len(wanted)
    model = rig.reciter(job, ANSWER)
    assert rig.run(model, job, drafts=False).tokens == wanted
    # The space before `true` is forced text too, but it merges with the word, so it is the model's to choose.
    assert rig.totals.steps == len(rig.encode('Ada Brandt",') + rig.encode(" true"))
    assert sum(outputs for step in model.steps for *_, outputs in step) == rig.totals.steps


def test_the_last_forced_token_may_merge_with_what_follows(rig):
    grammar = Grammar(backend="llguidance", syntax="lark", source='start: "It is inter" /[a-z]+/')
    job = rig.job("Go.", grammar)
    assert rig.run(rig.reciter(job, "It is international"), job).tokens == [*rig.encode("It is international"), END]


def test_a_forced_opening_is_reported_before_the_prefill(rig):
    job = rig.job("Go.", GRAMMARS["xgrammar"])
    model = rig.reciter(job, ANSWER)
    with rig.engine(model) as engine:
        engine.add("only", job)
        assert rig.text(engine.step()[0].tokens) == '{"customer_name": "'
        assert not model.steps


def test_arrivals_that_need_no_model_do_not_stall_it(rig):
    free, fixed = rig.job("Go."), rig.job("Go.", Grammar(backend="llguidance", syntax="lark", source='start: "yes"'))
    with rig.engine(rig.reciter(free, "one two three")) as engine:
        engine.add("free", free)
        finished = {}
        for number in range(8):
            engine.add(str(number), fixed)
            finished |= {update.key: update.finish for update in engine.step()}
    assert finished == dict.fromkeys(["free", *"01234567"], "stop")


def test_forced_tokens_get_their_true_logprobs(rig):
    job, model = rig.job("Go.", GRAMMARS["xgrammar"], top_logprobs=1), rig.rambler()
    outcome = rig.run(model, job)
    assert rig.totals.steps < len(outcome.tokens) / 2
    assert outcome.tokens == rig.run(model, rig.job("Go.", GRAMMARS["xgrammar"])).tokens
    for at, (token, reported) in enumerate(zip(outcome.tokens, outcome.logprobs, strict=True)):
        true = model.logits_after([*job.prompt, *outcome.tokens[:at]]).log_softmax(0)
        assert reported.logprob == pytest.approx(true[token].item())
        assert reported.top[0][1] == pytest.approx(true.max().item())


def test_a_draft_crosses_the_end_of_reasoning_into_the_grammar(rig):
    turn = f"I will copy this one</think>{ANSWER}"
    job = rig.job(f"Say:\n{turn}\nSay:\n", GRAMMARS["xgrammar"], {"start": "reasoning"})
    with rig.engine(rig.reciter(job, turn)) as engine:
        engine.add("only", job)
        updates = []
        while not engine.idle:
            updates += engine.step()
    assert rig.text(token for update in updates for token in update.tokens) == turn
    (crossing,) = (update for update in updates if update.transitions)
    assert '>{"customer_name": "' in rig.text(crossing.tokens)
    assert rig.vocabulary.pieces[crossing.tokens[0]] != b">", "the marker's end was sampled, not drafted"


@pytest.mark.parametrize("max_tokens", range(1, 19, 2))
def test_max_tokens_cuts_forced_text_and_drafts(rig, max_tokens):
    job = rig.job(f"Say {ANSWER}", GRAMMARS["xgrammar"], max_tokens=max_tokens)
    outcome = rig.run(rig.reciter(job, ANSWER), job)
    assert (outcome.tokens, outcome.finish) == (rig.encode(ANSWER)[:max_tokens], "length")


def test_cached_tokens_are_reported_within_a_scope(rig):
    job = rig.job("word " * 40, max_tokens=2)
    with rig.engine(rig.rambler()) as engine:
        for key, scope in (("first", "a"), ("second", "a"), ("other", "b")):
            engine.add(key, job.model_copy(update={"cache_scope": scope}))
        assert {key: each.cached_tokens for key, each in drain(engine).items()} == {
            "first": 0,
            "second": 32,
            "other": 0,
        }


def test_remove_frees_a_request_at_any_point(rig):
    job = rig.job("Go.", presence_penalty=0.1)
    with rig.engine(rig.rambler(), max_num_seqs=1) as engine:
        engine.add("running", job)
        engine.add("waiting", job)
        engine.step()
        assert engine.load() == (1, 1, 1, 1024)
        engine.add("finished", job, [END])
        with pytest.raises(ValueError, match="already has"):
            engine.add("running", job)
        for key in ("running", "waiting", "finished", "unknown"):
            engine.remove(key)
        assert engine.idle
        assert engine.load() == (0, 0, 0, 1024)
        assert engine.step() == []


def test_what_one_request_contains_ends_that_request_only(rig):
    healthy, poisoned = rig.job("Go."), rig.job("Poison.")
    speak = recite({healthy.prompt: rig.encode("all is well")}, END)
    model = ScriptedModel(
        len(rig.vocabulary),
        lambda tokens: {7: math.nan} if tuple(tokens) == poisoned.prompt else speak(tokens),
        page_count=4,
    )
    bad = {
        "nan": (poisoned, "internal"),
        "foreign token": (healthy.model_copy(update={"prompt": (10**6,)}), "invalid_request"),
        "no prompt": (healthy.model_copy(update={"prompt": ()}), "invalid_request"),
        "foreign bias": (rig.job("Go.", logit_bias={10**6: 1}), "invalid_request"),
        "too long": (rig.job("word " * 70), "context_length"),
        "outgrows": (rig.job("word " * 50, ignore_eos=True), "context_length"),
        "broken": (rig.job("Go.", Grammar(backend="llguidance", syntax="lark", source="((")), "grammar_too_complex"),
    }
    with rig.engine(model) as engine:
        for key, (job, _) in bad.items():
            engine.add(key, job)
        engine.add("healthy", healthy)
        outcomes = drain(engine)
        assert engine.load()[:3] == (0, 0, 0)
    assert rig.text(outcomes.pop("healthy").tokens) == "all is well"
    assert {key: each.failure.code for key, each in outcomes.items()} == {key: code for key, (_, code) in bad.items()}


@pytest.mark.parametrize("most_tokens", [1, 5, 40])
def test_running_out_of_memory_shrinks_the_step_and_changes_nothing(rig, most_tokens):
    jobs, model = rig.mixed_jobs()[:5], rig.rambler(page_size=4)
    wanted = [rig.run(model, job).tokens for job in jobs]
    model = rig.rambler(page_size=4)
    forward = model.forward

    def small_forward(rows):
        if sum(len(row.tokens) for row in rows) > most_tokens:
            raise MemoryError
        return forward(rows)

    model.forward = small_forward
    with rig.engine(model) as engine:
        for number, job in enumerate(jobs):
            engine.add(str(number), job)
        outcomes = drain(engine)
    assert [outcomes[str(number)].tokens for number in range(len(jobs))] == wanted


def test_a_request_that_has_no_memory_even_alone_is_told(rig):
    def no_memory(rows):
        raise MemoryError

    model = rig.rambler()
    model.forward = no_memory
    assert rig.run(model, rig.job("Go on.")).failure.code == "overloaded"
