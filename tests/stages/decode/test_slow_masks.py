"""Matchers that block, drag or raise. A blocked one waits on an event, so nothing here depends on speed."""

import hashlib
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from headrace.parsers.output_format import OutputFormat
from headrace.parsers.vocabulary import Vocabulary
from headrace.pipeline.workers.decode.worker import _STUCK_MASKS_BEFORE_RESTART
from headrace.schemas.grammar import Grammar
from headrace.schemas.job import Job, Sampling
from headrace.stages.decode.engine import Engine, EngineOptions, MaskThreadsWedged
from headrace.stages.decode.guidance import executor, mask_threads
from support.scripted import ScriptedModel, drain

LENGTH = 12
A, B = ord("a"), ord("b")
VOCABULARY = Vocabulary(
    pieces=(b"<end>", *(bytes([byte]) for byte in range(1, 128))),
    added={"<end>": 0},
    control=frozenset({0}),
    end_tokens=frozenset({0}),
    encode=lambda text: list(text.encode()),
)


class FakeMatcher:
    """Allows everything, and calls `hook` with the name of each call and the tokens accepted so far."""

    def __init__(self, hook):
        self.hook, self.tokens = hook, []
        hook("open", self.tokens)

    def fill_mask(self, mask):
        mask[:] = 0 if self.hook("fill_mask", self.tokens) == "empty" else -1

    def accept(self, token):
        self.hook("accept", self.tokens)
        self.tokens.append(token)
        return True

    def rollback(self, tokens):
        del self.tokens[len(self.tokens) - tokens :]

    def forced_bytes(self):
        self.hook("forced_bytes", self.tokens)
        return b""


def job_with(hook, prompt=(1,)):
    grammar = Grammar(backend="xgrammar", syntax="ebnf", source=hook) if hook else None
    return Job(prompt=prompt, sampling=Sampling(max_tokens=LENGTH), grammar=grammar)


def engine_with(hooks, model=None, prompt=(1,), **options):
    """One constrained request for each hook, beside a free and a constrained one that are healthy."""
    hooks = hooks | {"constrained": lambda *_: None}
    model = model or ScriptedModel(len(VOCABULARY), lambda _: A)
    options = EngineOptions(**{"mask_budget_s": 120, "drafts": False} | options)
    engine = Engine(
        model, OutputFormat(VOCABULARY, None, None), lambda grammar: FakeMatcher(hooks[grammar.source]), options
    )
    for key in [*hooks, "free"]:
        engine.add(key, job_with(key if key in hooks else None, prompt))
    return closing(engine)


def healthy_ones_finished(outcomes):
    return all(key in outcomes and outcomes[key].finish for key in ("free", "constrained"))


def compute_for(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        hashlib.sha256(bytes(2**16))


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize("call", ["open", "accept", "fill_mask", "forced_bytes"])
def test_blocked_matchers_delay_only_their_own_requests(gate, call):
    def block(name, tokens):
        if name == call and (len(tokens) == 3 or name == "open"):
            gate.wait()

    blocked = [f"blocked{number}" for number in range(5)]
    with engine_with(dict.fromkeys(blocked, block)) as engine:
        outcomes = drain(engine, until=healthy_ones_finished)
        assert engine.load().running == len(blocked)
        gate.set()
        assert [each.tokens for each in drain(engine, outcomes).values()] == [[A] * LENGTH] * 7


def test_a_step_with_nothing_to_run_waits_rather_than_spins(gate):
    with engine_with({"blocked": lambda *_: gate.wait()}) as engine:
        drain(engine, until=healthy_ones_finished)
        started = time.monotonic()
        assert [engine.step() for _ in range(5)] == [[]] * 5
        assert time.monotonic() - started > 0.02


def test_a_mask_is_filled_while_the_model_runs():
    model, together = ScriptedModel(len(VOCABULARY), lambda _: A), threading.Barrier(2, timeout=60)
    forward = model.forward
    model.forward = lambda rows: (together.wait(), forward(rows))[1]
    with engine_with(
        {"meets": lambda name, _: name == "fill_mask" and together.wait()}, model, mask_patience_s=60
    ) as e:
        assert drain(e)["meets"].tokens == [A] * LENGTH


@pytest.mark.parametrize("dragging", [False, True], ids=["one long call", "many short calls"])
def test_a_request_ends_past_its_budget(gate, dragging):
    hooks = {"slow": lambda *_: compute_for(0.03) if dragging else gate.wait()}
    with engine_with(hooks, mask_budget_s=0.5, mask_token_s=0.001) as engine:
        outcomes = drain(engine)
        assert engine.load()[:3] == (0, 0, 0)
    assert outcomes["slow"].failure.code == "grammar_too_complex"
    assert healthy_ones_finished(outcomes)


def test_tokens_earn_the_budget_back():
    hooks = {"steady": lambda name, _: compute_for(0.06 * (name == "fill_mask"))}
    with engine_with(hooks, mask_budget_s=0.6, mask_token_s=0.6) as engine:
        assert drain(engine)["steady"].finish == "length"


def test_a_pause_of_the_process_costs_a_grammar_nothing(gate, monkeypatch):
    clock = SimpleNamespace(**vars(time))
    for module in (executor, mask_threads):
        monkeypatch.setattr(module, "time", clock)
    with engine_with({"paused": lambda *_: gate.wait()}, mask_budget_s=5) as engine:
        outcomes = drain(engine, until=healthy_ones_finished)
        clock.monotonic = lambda: time.monotonic() + 3600
        assert engine.step() == []
        gate.set()
        assert drain(engine, outcomes)["paused"].finish == "length"


def test_stuck_grammars_end_alone_and_leave_threads_for_the_others(gate):
    hooks = {f"stuck{number}": lambda *_: gate.wait() for number in range(20)}
    with engine_with(hooks) as engine:
        assert healthy_ones_finished(drain(engine, until=healthy_ones_finished))
    with engine_with(hooks, mask_budget_s=0.2, mask_threads=_STUCK_MASKS_BEFORE_RESTART) as engine:
        outcomes = drain(engine)
        assert {outcomes[key].failure.code for key in hooks} == {"grammar_too_complex"}
        engine.add("later", job_with("constrained"))
        assert drain(engine)["later"].finish == "length"


def test_too_many_stuck_threads_wedge_the_engine_once_their_requests_have_ended(gate):
    hooks = {f"stuck{number}": lambda *_: gate.wait() for number in range(3)}
    with engine_with(hooks, mask_budget_s=0.1, mask_threads=3) as engine:
        drain(engine, until=lambda outcomes: all(key in outcomes for key in hooks))
        with pytest.raises(MaskThreadsWedged):
            engine.step()


def test_a_request_can_be_removed_while_its_matcher_is_blocked(gate):
    with engine_with({"blocked": lambda *_: gate.wait()}) as engine:
        drain(engine, until=healthy_ones_finished)
        engine.remove("blocked")
        gate.set()
        assert engine.idle
        assert (engine.step(), engine.load().pages_used) == ([], 0)


@pytest.mark.parametrize("call", ["open", "accept", "fill_mask", "forced_bytes"])
def test_a_raising_matcher_ends_only_its_own_request(call):
    def explode(name, tokens):
        if name == call and (len(tokens) == 3 or name == "open"):
            raise RuntimeError("/secret/path")

    with engine_with({"raising": explode}) as engine:
        outcomes = drain(engine)
    assert outcomes["raising"].failure.code == "internal"
    assert "secret" not in outcomes["raising"].failure.message
    assert healthy_ones_finished(outcomes)


def test_an_empty_mask_ends_only_its_own_request():
    with engine_with({"stuck": lambda _, tokens: "empty" if len(tokens) == 3 else None}) as engine:
        outcomes = drain(engine)
    assert (outcomes["stuck"].tokens, outcomes["stuck"].failure.code) == ([A] * 3, "grammar_invalid")
    assert healthy_ones_finished(outcomes)


def test_a_dead_end_that_only_a_draft_goes_down_harms_nothing(monkeypatch):
    monkeypatch.setattr("headrace.stages.decode.guidance.lookahead.worth_feeding", lambda *_: True)
    visits = []

    def dead_after_b(_, tokens):
        visits.append(B in tokens)
        return "empty" if B in tokens else None

    with engine_with({"drafted": dead_after_b}, prompt=tuple(b"xyb xy"), drafts=True, mask_patience_s=60) as engine:
        assert drain(engine)["drafted"].tokens == [A] * LENGTH
    assert any(visits)
