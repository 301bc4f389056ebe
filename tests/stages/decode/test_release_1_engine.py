"""Programs that were written against release 1's engine, with its import paths and keywords, still run."""

import inspect
from dataclasses import asdict

import pytest
import torch

from headrace.parsers.dialect import Dialect, resolve_dialect
from headrace.schemas.job import Job, Sampling
from headrace.stages.compile.matchers import Matchers
from headrace.stages.decode.engine import Engine, EngineOptions, MaskThreadsWedged
from headrace.stages.decode.model import ModelOptions, load, load_model
from headrace.stages.decode.model.backend import Backend
from headrace.stages.decode.model.plain_cache import PlainCache
from support.scripted import drain
from support.tiny import build_checkpoint

# From release 1's docs/engine.md, unchanged.
EXAMPLE = """
engine = Engine(model, dialect, Matchers(vocabulary).open, EngineOptions())
engine.add("key", job)  # To resume, pass the tokens that were logged as a third argument.
while not engine.idle:
    for update in engine.step():
        ...  # update.tokens, .logprobs, .transitions, .cached_tokens, .finish, .failure
"""
JOB = Job(prompt=(5, 6, 7), sampling=Sampling(max_tokens=6, ignore_eos=True))
MODEL_OPTIONS = ModelOptions(max_model_len=64, device="cpu", kernels=False, threads=torch.get_num_threads())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="float32")


@pytest.fixture(scope="module")
def model(checkpoint):
    return load_model(checkpoint, MODEL_OPTIONS)


def generate(model, vocabulary, logged=()):
    dialect = Dialect(vocabulary=vocabulary, reasoning=None, tools=None)
    engine = Engine(model=model, dialect=dialect, open_matcher=Matchers(vocabulary).open, options=EngineOptions())
    engine.add(key="key", job=JOB, tokens=logged)
    return drain(engine)["key"].tokens


def test_the_documented_example_runs_as_it_was_written(checkpoint, model):
    names = {"Engine": Engine, "EngineOptions": EngineOptions, "Matchers": Matchers, "model": model, "job": JOB}
    names |= {"vocabulary": checkpoint.vocabulary, "dialect": resolve_dialect(checkpoint.vocabulary, None)}
    exec(EXAMPLE, names)
    update, totals = names["update"], asdict(names["engine"].totals)
    assert update.tokens
    assert (update.logprobs, update.transitions, update.cached_tokens) == (None, [], 0)
    assert (update.finish, update.failure, totals["output_tokens"]) == ("length", None, 6)
    counted = (f"{kind}_tokens" for kind in ("fed", "output", "forced", "drafted", "accepted"))
    assert totals.keys() >= {"steps", "preemptions", *counted}


def test_every_argument_keeps_its_keyword(checkpoint, model):
    whole = generate(model, checkpoint.vocabulary)
    assert len(whole) == 6
    assert generate(model, checkpoint.vocabulary, whole[:2]) == whole[2:]


def test_the_documented_options_keep_their_names_and_defaults():
    switches = {"max_num_seqs": 64, "prefix_caching": True, "jump_forward": True, "drafts": True}
    masks = {"mask_patience_s": 0.005, "mask_budget_s": 5, "mask_token_s": 0.05, "mask_threads": 16}
    assert EngineOptions(**switches, **masks) == EngineOptions()
    assert issubclass(MaskThreadsWedged, Exception)


@pytest.mark.parametrize(
    ("method", "parameters"),
    [
        (Backend.prepare, "model"),
        (Backend.create_cache, "layers page_count"),
        (Backend.create_step, "decoder layers cache length"),
        (Backend.project, "head hidden tokens"),
        (PlainCache.__init__, "layers page_count device dtype"),
    ],
)
def test_the_documented_backend_methods_keep_their_parameters(method, parameters):
    assert list(inspect.signature(method).parameters) == ["self", *parameters.split()]


def test_a_backend_with_only_what_release_1_required_serves_a_model(checkpoint, model, monkeypatch):
    class NewDevice(Backend):
        device, weight_dtype, dtype, cache_share = torch.device("cpu"), torch.float32, torch.float32, 0.5

        def free_bytes(self):
            return 2**24

        def step_tokens(self, weight_count):
            return 17

    monkeypatch.setattr(load, "choose_backend", lambda *_: NewDevice())
    on_new_device = load_model(checkpoint, MODEL_OPTIONS)
    assert on_new_device.step_tokens == 17
    assert generate(on_new_device, checkpoint.vocabulary) == generate(model, checkpoint.vocabulary)
