"""The whole engine on SmolLM2, against plain transformers."""

from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.parsers.output_format import OutputFormat
from headrace.schemas.job import Job, Sampling
from headrace.stages.decode.engine import Engine, EngineOptions
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.speculation.policy import StepCost
from support.scripted import drain

INSTRUCTION = (
    "<|im_start|>system\nYou answer in plain words, at once, and you repeat lists exactly as given.<|im_end|>\n"
)
QUESTIONS = [
    "Hi",
    "Why is the sea salty?",
    "Repeat: red fox, blue heron, green frog, grey wolf.",
    "Name three rivers.",
    "What is 12 times 12?",
    "Translate 'good morning' into French.",
    "Write a line of Python that sorts a list.",
    "Repeat: 4, 8, 15, 16, 23, 42, 4, 8, 15, 16, 23, 42.",
]
STORY = "The keeper climbed the stairs each night, lit the lamp and wrote the weather in a book. "


def load(smol, **options):
    threads = torch.get_num_threads()
    return load_model(
        smol, ModelOptions(device="cpu", max_model_len=256, kv_cache_bytes=2**27, threads=threads, **options)
    )


@pytest.fixture(scope="module")
def model(smol):
    return load(smol)


@pytest.fixture(scope="module")
def jobs(smol):
    prompts = [f"{INSTRUCTION}<|im_start|>user\n{each}<|im_end|>\n<|im_start|>assistant\n" for each in QUESTIONS]
    prompts += [STORY * (number % 3) + each for number, each in enumerate(QUESTIONS)]
    return {
        str(number): Job(
            prompt=tuple(smol.vocabulary.encode(prompt)),
            sampling=Sampling(max_tokens=36 + number % 7, ignore_eos=True),
        )
        for number, prompt in enumerate(prompts)
    }


@pytest.fixture(autouse=True)
def steady_drafting(monkeypatch):
    """Otherwise how much is drafted would depend on this machine's timing."""
    monkeypatch.setattr(StepCost, "record", lambda self, **_: setattr(self, "break_even", 0.6))


def run(smol, model, jobs, **options):
    with closing(Engine(model, OutputFormat(smol.vocabulary, None, None), None, EngineOptions(**options))) as engine:
        for key, job in jobs.items():
            engine.add(key, job)
        return drain(engine), engine.totals


@pytest.fixture(scope="module")
def roomy(smol, model, jobs):
    return run(smol, model, jobs, drafts=False)


def test_sixteen_greedy_requests_equal_transformers_with_prefix_reuse(smol, jobs):
    # The default arithmetic rounds more, and may choose the other of two nearly equal tokens.
    outcomes, totals = run(smol, load(smol, compute_dtype="float32"), jobs, drafts=False)
    assert sum(each.cached_tokens > 0 for each in outcomes.values()) >= 8
    assert not totals.preemptions
    plain = AutoModelForCausalLM.from_pretrained(smol.folder, dtype=torch.float32)
    for key, job in jobs.items():
        output = outcomes[key].tokens
        assert len(output) == job.sampling.max_tokens
        # If every token is the best one after those before it, the whole is what greedy decoding gives.
        with torch.inference_mode():
            logits = plain(torch.tensor([[*job.prompt, *output[:-1]]]), logits_to_keep=len(output)).logits
        assert logits[0].argmax(1).tolist() == output


def test_preemption_and_drafts_give_the_same_tokens(smol, model, jobs, roomy, monkeypatch):
    monkeypatch.setattr(model, "page_count", 320 // model.page_size)
    monkeypatch.setattr(model, "step_tokens", 64)
    outcomes, totals = run(smol, model, jobs)
    assert min(totals.preemptions, totals.accepted_tokens) > 0
    assert {key: each.tokens for key, each in outcomes.items()} == {key: each.tokens for key, each in roomy[0].items()}


def test_drafts_do_not_change_seeded_output(smol, model, jobs):
    sampling = Sampling(max_tokens=16, temperature=0.7, top_p=0.95, seed=3, frequency_penalty=0.1)
    seeded = {key: jobs[key].model_copy(update={"sampling": sampling}) for key in ("2", "7", "15")}
    (drafted, totals), (plain, _) = run(smol, model, seeded), run(smol, model, seeded, drafts=False)
    assert totals.accepted_tokens
    assert drafted == plain
