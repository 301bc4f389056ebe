"""The CUDA backend as a whole: fused layers, padded steps on fixed buffers, and what start-up does when they fail."""

import gc
import logging
import sys
from contextlib import closing, contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from headrace.parsers.output_format import OutputFormat
from headrace.schemas.errors import SetupError
from headrace.schemas.job import Job, Sampling
from headrace.stages.decode.batch import Row
from headrace.stages.decode.engine import Engine
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cuda import backend as cuda
from headrace.stages.decode.model.cuda.capture import GraphRecorder, forbid_waits
from headrace.stages.decode.model.cuda.steps import EagerStep, GraphStep
from headrace.stages.decode.model.load import load_share
from headrace.stages.decode.sampling.penalties import PenaltyState
from headrace.stages.decode.sampling.sampler import Draw, Sampler
from headrace.stages.decode.speculation.policy import StepCost
from support.gpu import HAS_GPU, SMALL_GPU, UncapturedBackend, cuda_backend, runs_kernels
from support.scripted import drain
from support.tiny import VOCABULARY_SIZE, build_checkpoint

pytest.importorskip("triton", reason="Triton is not installed on this platform")

OPTIONS = ModelOptions(device="cpu", max_model_len=128, kv_cache_bytes=2**20, threads=1)
SMALL = {"dtype": "float32", "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
GIB = 2**30


def load(checkpoint, options=OPTIONS):
    return load_share(checkpoint, cuda_backend(torch.float32, options), options, None)


def generate(checkpoint, model, prompts, count):
    engine = Engine(model, OutputFormat(checkpoint.vocabulary, None, None), None)
    with closing(engine), mock.patch.object(StepCost, "record", lambda self, **_: setattr(self, "break_even", 0.1)):
        for number, prompt in enumerate(prompts):
            sampling = Sampling(max_tokens=count + number, ignore_eos=True, temperature=number / 2, seed=number)
            engine.add(str(number), Job(prompt=tuple(prompt), sampling=sampling))
        return {key: outcome.tokens for key, outcome in drain(engine).items()}


def assert_gives_the_cpus_tokens(checkpoint, model, prompts=([5, 6, 7],), count=2):
    assert generate(checkpoint, model, prompts, count) == generate(
        checkpoint, load_model(checkpoint, OPTIONS), prompts, count
    )


@contextmanager
def warnings_of_the_backend():
    with mock.patch.object(cuda.log, "warning") as warn:
        said = []
        yield said
    said += [call.args[0] % call.args[1:] for call in warn.call_args_list]


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3", {"num_hidden_layers": 2, "attention_bias": True}), ("gemma2", {"num_hidden_layers": 2})],
    ids=["qwen3", "gemma2"],
)
@runs_kernels
def test_graph_steps_give_the_same_tokens(tmp_path, family, config):
    checkpoint = build_checkpoint(tmp_path, family, **SMALL | config)
    with warnings_of_the_backend() as said:
        model = load(checkpoint)
    assert said == []
    assert isinstance(model.step, GraphStep)
    sizes = []
    for size, replay in model.step._replays.items():
        model.step._replays[size] = lambda size=size, replay=replay: sizes.append(size) or replay()
    model.forward = mock.Mock(wraps=model.forward)
    long = range(3, 80 if family == "gemma2" else 17)
    assert_gives_the_cpus_tokens(checkpoint, model, [[9], long, [4, 5, 4, 5, 4]], 4)
    assert {1, 4} <= set(sizes), "the batch was to shrink through the buckets, with padding"
    assert any(len(call.args) == 2 for call in model.forward.call_args_list), "no pass ran ahead"


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("granite", {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 0.1}),
    ],
    ids=["smollm3", "granite"],
)
@runs_kernels
def test_fused_triton_layers_serve_unrotated_layers_and_multipliers(tmp_path, family, config):
    checkpoint = build_checkpoint(tmp_path, family, **SMALL | {"num_hidden_layers": 2} | config)
    model = load(checkpoint)
    assert model.step.eager.decoder.func == model.backend._dense.run
    assert_gives_the_cpus_tokens(checkpoint, model)


@runs_kernels
def test_a_graph_replay_leaves_earlier_results_and_recovers_from_a_lack_of_memory(tmp_path):
    from headrace.stages.decode.model.cuda import cache

    checkpoint = build_checkpoint(tmp_path, **SMALL)
    model, reference = load(checkpoint), load_model(checkpoint, OPTIONS)
    rows = [Row([3, 4, 5], 0, [7], 2)]
    with mock.patch.object(cache, "upload", side_effect=torch.OutOfMemoryError), pytest.raises(MemoryError):
        model.forward(rows)
    hidden = model.forward(rows)
    model.forward([Row([6, 7, 8], 0, [0], 3)])
    later = [Row([9], 3, [7], 1)]  # A new table: it finds the keys only if the retry stored them through the right one.
    found = model.logits(torch.cat([hidden, model.forward(later)])).cpu()
    expected = reference.logits(torch.cat([reference.forward(rows), reference.forward(later)]))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_no_garbage_is_collected_while_a_graph_is_captured():
    with mock.patch.object(torch, "cuda") as driver:
        replay = GraphRecorder()(gc.isenabled)
        assert replay() is False
        driver.CUDAGraph().replay.assert_called_once()
        assert gc.isenabled()
        with pytest.raises(torch.OutOfMemoryError):
            GraphRecorder()(mock.Mock(side_effect=[None, None, torch.OutOfMemoryError]))
        assert gc.isenabled()


def break_path(fault):
    from headrace.stages.decode.model.cuda import cache, dense

    attend = cache.TritonCache.attend
    backend = cuda.CudaBackend if HAS_GPU else UncapturedBackend
    return {
        "wrong-attention": mock.patch.object(cache.TritonCache, "attend", lambda *each: attend(*each) * 1.01),
        "no-compiler": mock.patch.object(cache.kernels.store, "run", side_effect=RuntimeError),
        "no-triton": mock.patch.dict(sys.modules, {cache.__name__: None, dense.__name__: None}),
        "wrong-fusion": mock.patch.object(dense, "gate", lambda both: both.chunk(2, 1)[0]),
        "stale-graph": mock.patch.object(backend, "recorder", return_value=lambda work: lambda: torch.ones(512, 64)),
    }[fault]


@pytest.mark.parametrize(
    ("fault", "warning", "step"),
    [
        ("wrong-attention", "without the attention kernels: their results differ", None),
        ("no-compiler", "without the attention kernels: their self-check failed (RuntimeError", None),
        ("no-triton", "without the attention kernels: their self-check failed (ModuleNotFoundError", None),
        ("wrong-fusion", "without the fused layers: their results differ", GraphStep),
        ("stale-graph", "without CUDA graphs", EagerStep),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
@runs_kernels
def test_a_faulty_triton_or_graph_path_is_left_out_with_a_warning(tmp_path, fault, warning, step):
    checkpoint = build_checkpoint(tmp_path, **SMALL)
    with break_path(fault):
        with warnings_of_the_backend() as said:
            model = load(checkpoint)
        assert len(said) == 1
        assert warning in said[0]
        assert isinstance(model.step, step) if step else not isinstance(model.step, GraphStep | EagerStep)
        assert_gives_the_cpus_tokens(checkpoint, model)


def test_a_triton_fault_that_spoils_the_device_names_the_way_round_it(tmp_path):
    backend = UncapturedBackend(torch.float32, OPTIONS)
    backend.wait = backend._triton_cache = mock.Mock(side_effect=RuntimeError("an illegal memory access"))
    with pytest.raises(SetupError, match="unusable; start with --no-kernels"):
        load_share(build_checkpoint(tmp_path, **SMALL), backend, OPTIONS, None)


@runs_kernels
def test_a_triton_path_that_failed_on_another_tensor_rank_is_left_out_here_too(tmp_path):
    backend, group = cuda_backend(torch.float32, OPTIONS), mock.Mock(rank=0, size=1, sum=lambda part: part)
    group.least.side_effect = lambda number: 0 if number == 1 else number
    with warnings_of_the_backend() as said:
        load_share(build_checkpoint(tmp_path, **SMALL), backend, OPTIONS, group)
    assert [each.partition("without ")[2] for each in said] == [
        "the attention kernels: their self-check failed on another tensor rank"
    ]


def test_no_kernels_means_no_triton_and_no_graphs(tmp_path, caplog):
    checkpoint = build_checkpoint(tmp_path, **SMALL)
    with caplog.at_level(logging.WARNING):
        model = load(checkpoint, replace(OPTIONS, kernels=False))
    assert not caplog.records
    assert not isinstance(model.step, GraphStep | EagerStep)
    assert_gives_the_cpus_tokens(checkpoint, model)


@pytest.mark.parametrize(("share", "free", "expected"), [(None, 60, 52), (0.5, 60, 20), (None, 10, 10), (0.1, 60, 0)])
def test_the_pool_gets_what_is_free_within_the_share_of_the_gpu(monkeypatch, share, free, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 * GIB)
    backend = cuda.CudaBackend(torch.device("cuda:0"), torch.bfloat16, replace(OPTIONS, memory_share=share), SMALL_GPU)
    assert backend.free_bytes() == expected * GIB


def varied_draws():
    mask = np.full(VOCABULARY_SIZE // 32, 0x0F0F, np.int32)
    penalized = Sampling(max_tokens=9, temperature=1, top_p=0.9, repetition_penalty=1.2, logit_bias={4: 1})
    return [
        Draw(0, Sampling(max_tokens=9, top_logprobs=2), 0),
        Draw(0, Sampling(max_tokens=9, temperature=1, top_k=5, min_p=0.1), 0, mask),
        Draw(0, penalized, 1, penalty_state=PenaltyState(penalized, [3, 4, 5], 2), draft=[6]),
        Draw(0, Sampling(max_tokens=9, temperature=1), 0, mask, np.array([0, 1, 2])),
    ]


def test_sampling_after_a_graph_step_makes_one_download_with_the_logprobs_in_it(tmp_path):
    """A tensor on the meta device has no values, so any other reading of one raises."""
    model = mock.Mock()
    model.logits = lambda hidden, tokens=None: hidden.new_empty(
        len(hidden), VOCABULARY_SIZE if tokens is None else len(tokens)
    )
    draws, downloads = varied_draws(), []

    def download(tensors):
        downloads.append(tensors)
        return lambda: [torch.ones(each.shape, dtype=each.dtype).tolist() for each in tensors]

    with mock.patch("headrace.stages.decode.sampling.sampler.download", download):
        Sampler(model, build_checkpoint(tmp_path, **SMALL).vocabulary).sample(torch.empty(1, 64, device="meta"), draws)
    assert len(downloads) == 1
    assert [draw.token for draw in draws] == [1] * 4
    assert len(draws[0].logprobs.top) == 2


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
@runs_kernels
def test_captured_graphs_and_sampling_are_launched_without_waiting(tmp_path):
    checkpoint = build_checkpoint(tmp_path, "qwen3")
    model = load_model(checkpoint, replace(OPTIONS, device="auto"))
    assert isinstance(model.step, GraphStep)
    sampler = Sampler(model, checkpoint.vocabulary)
    sampler.sample(model.forward([Row([3], 0, [0], 1)]), varied_draws())
    with forbid_waits():
        for length in (3, 100):
            sampler.start(model.forward([Row([3] * length, 0, range(8), 1)]), varied_draws())
