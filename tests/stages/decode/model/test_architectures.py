"""Hybrids, mixtures of experts and multimodal wrappers, against plain float32 transformers."""

import random
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.parsers.output_format import OutputFormat
from headrace.schemas.job import Job, Sampling
from headrace.stages.decode.batch import Row, SavedState, StateUse
from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from headrace.stages.decode.speculation.ngram import NgramProposer
from headrace.stages.decode.speculation.policy import Acceptance, DraftKind, StepCost
from support.architectures import ARCHITECTURES, WRAPPERS, build_architecture, build_wrapper
from support.logits import random_tokens, reference, run_in_chunks
from support.scripted import drain
from support.tiny import END_TOKEN

OPTIONS = ModelOptions(device="cpu", max_model_len=1024, threads=1, compute_dtype="float32", kv_cache_bytes=2**23)
# One for each rule of recurrence, and one with sliding layers.
WITH_HYBRID_CACHES = ["qwen3.5", "lfm2", "granite4", "gemma4"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    checkpoints = {}
    return lambda name: (
        checkpoints.get(name)
        or checkpoints.setdefault(name, build_architecture(tmp_path_factory.mktemp("model"), name))
    )


def assert_logits(model, expected, lengths=(1, 17, 130)):
    rng = random.Random(0)
    sequences = [random_tokens(rng, count) for count in lengths]
    for found, tokens in zip(run_in_chunks(model, sequences, rng), sequences, strict=True):
        torch.testing.assert_close(found, expected(tokens), atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_ragged_chunks_give_transformers_logits_fused_and_in_torch(built, name):
    fused, expected = load_model(built(name), OPTIONS), reference(built(name))
    assert isinstance(fused.step, FusedStep)
    assert_logits(fused, expected)
    assert_logits(load_model(built(name), replace(OPTIONS, kernels=False)), expected)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "lfm2-moe", "nemotron-h-moe", "gemma4-moe"])
def test_logits_are_the_same_to_the_bit_however_a_sequence_is_cut_and_batched(built, name):
    options = replace(OPTIONS, compute_dtype="auto", quantization="int8")
    sequences = [random_tokens(random.Random(count), count) for count in (3, 70, 200)]
    one = run_in_chunks(load_model(built(name), options), sequences, random.Random(1))
    other = run_in_chunks(load_model(built(name), replace(options, threads=3)), sequences, random.Random(2))
    assert all(map(torch.equal, one, other))


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_is_served_as_its_text_model_without_its_other_weights(tmp_path, name):
    checkpoint, whole = build_wrapper(tmp_path, name)
    weights = load_file(file := checkpoint.weight_files[0])
    others = [key for key in weights if "language_model" not in key and "lm_head" not in key]
    assert others
    save_file(weights | {key: torch.zeros(3, dtype=torch.int8) for key in others}, file)
    model = load_model(checkpoint, OPTIONS)
    assert isinstance(model.step, FusedStep)
    assert_logits(model, lambda tokens: whole(input_ids=torch.tensor([tokens])).logits[0], lengths=(1, 40))


@pytest.mark.parametrize(
    "state",
    [
        None,
        StateUse(None, []),
        StateUse(None, [SavedState(10**6, 20)]),
        StateUse(SavedState(-1, 0), [SavedState(0, 20)]),
        StateUse(None, [SavedState(0, 2)]),
        StateUse(None, [SavedState(0, 21)]),
        StateUse(None, [SavedState(0, 16), SavedState(1, 12)]),
    ],
)
def test_a_state_outside_the_slots_never_reaches_a_kernel(built, state):
    with pytest.raises(ValueError, match="a row"):
        load_model(built("lfm2"), OPTIONS).forward([Row([5] * 20, 0, [0, 1], 1, state=state)])


def job_of(prompt, max_tokens=40):
    return Job(prompt=tuple(prompt), sampling=Sampling(max_tokens=max_tokens, ignore_eos=True))


def engine_for(checkpoint, model, **options):
    return closing(Engine(model, OutputFormat(checkpoint.vocabulary, None, None), None, EngineOptions(**options)))


def answers(engine, jobs, begun=None):
    for key, job in jobs.items():
        engine.add(key, job, begun[key] if begun else ())
    return drain(engine)


def words(rng, count):
    return [rng.randrange(3, 259) for _ in range(count)]


def mixed_jobs():
    rng = random.Random(3)
    instruction = [*words(rng, 100), END_TOKEN]
    prompts = [instruction * (number % 2) + words(rng, length) for number, length in enumerate((1, 5, 40, 33, 150, 70))]
    return {str(number): job_of(prompt) for number, prompt in enumerate(prompts)}


@pytest.mark.parametrize("name", [*WITH_HYBRID_CACHES, "qwen3-moe"])
def test_greedy_text_equals_transformers_in_a_mixed_batch_cached_and_not(built, name):
    checkpoint, jobs = built(name), mixed_jobs()
    with engine_for(checkpoint, load_model(checkpoint, OPTIONS), drafts=False) as engine:
        first, again = answers(engine, jobs), answers(engine, jobs)
    assert again["4"].cached_tokens >= 128 > first["4"].cached_tokens
    plain = reference(checkpoint)
    for key, job in jobs.items():
        logits = plain([*job.prompt, *first[key].tokens[:-1]])[len(job.prompt) - 1 :, : len(checkpoint.vocabulary)]
        logits[:, [not piece for piece in checkpoint.vocabulary.pieces[: logits.shape[1]]]] = -torch.inf
        assert first[key].tokens == again[key].tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize("name", WITH_HYBRID_CACHES)
def test_drafts_preemption_and_takeover_change_no_token(built, monkeypatch, name):
    checkpoint, jobs = built(name), mixed_jobs()
    model = load_model(checkpoint, replace(OPTIONS, compute_dtype="auto"))
    with engine_for(checkpoint, model, drafts=False, prefix_caching=False) as engine:
        expected = {key: each.tokens for key, each in answers(engine, jobs).items()}

    def propose(self, lookahead):
        """Every fourth draft token is wrong."""
        known = [*self._tokens, *lookahead]
        texts = ([*job.prompt, *expected[key], 0] for key, job in jobs.items())
        text = next((each for each in texts if each[: len(known)] == known), None)
        return (7 if not text or len(known) % 4 == 0 else text[len(known)]), DraftKind(ngram_grade=9)

    monkeypatch.setattr(NgramProposer, "propose", propose)
    monkeypatch.setattr(Acceptance, "record", lambda *_: None)
    monkeypatch.setattr(StepCost, "record", lambda self, **_: setattr(self, "break_even", 0.01))
    model.page_count, model.step_tokens = 14, 37
    with engine_for(checkpoint, model) as engine:
        assert {key: each.tokens for key, each in answers(engine, jobs).items()} == expected
        assert engine.totals.drafted_tokens > engine.totals.accepted_tokens > 20
        assert engine.totals.preemptions
    with engine_for(checkpoint, model) as engine:
        resumed = answers(engine, jobs, {key: tokens[:9] for key, tokens in expected.items()})
        assert {key: expected[key][:9] + each.tokens for key, each in resumed.items()} == expected


@pytest.mark.parametrize("name", WITH_HYBRID_CACHES)
def test_a_second_turn_and_a_shared_instruction_compute_little_more_than_what_is_new(built, name):
    rng, checkpoint = random.Random(4), built(name)
    instruction, question, header = [*words(rng, 400), END_TOKEN], [*words(rng, 200), END_TOKEN], words(rng, 5)
    with engine_for(checkpoint, load_model(checkpoint, OPTIONS), drafts=False) as engine:
        answers(engine, {"first": job_of(instruction + question + header)})
        # The template writes the finished turn in another way than the model did.
        later = answers(engine, {"turn": job_of(instruction + question + words(rng, 60))})
        later |= answers(engine, {"other": job_of(instruction + words(rng, 60))})
    assert later["turn"].cached_tokens > len(instruction + question) - 32
    assert later["other"].cached_tokens > len(instruction) - 16
