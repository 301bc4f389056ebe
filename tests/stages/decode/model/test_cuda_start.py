"""The CUDA backend at start: the float32 reference, warming the sampler, and GGUF files."""

from dataclasses import replace
from unittest import mock
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from headrace.schemas.errors import SetupError
from headrace.schemas.job import Sampling
from headrace.stages.decode.model import ModelOptions, load, load_model
from headrace.stages.decode.model.cuda.backend import CudaBackend
from headrace.stages.decode.model.cuda.reference import float32_logits
from headrace.stages.decode.model.probe import agree, paged_logits, plain_logits, probe_tokens
from headrace.stages.decode.sampling.penalties import PenaltyState
from headrace.stages.decode.sampling.sampler import Draw, Sampler
from support.gguf_files import build_gguf
from support.gpu import DEVICE, HAS_GPU, SMALL_GPU, cuda_backend, runs_kernels
from support.tiny import VOCABULARY_SIZE, build_checkpoint

TOKENS = probe_tokens(VOCABULARY_SIZE)
OPTIONS = ModelOptions(max_model_len=128, kv_cache_bytes=2**20, threads=1)
HALF = torch.bfloat16 if HAS_GPU else torch.float16  # The interpreter has no bfloat16 arithmetic.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


def plain_model(checkpoint):
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.bfloat16, attn_implementation="eager")
    return model.requires_grad_(False).to(DEVICE)


def weights_of(model):
    return [(weight.dtype, weight.data_ptr()) for weight in model.parameters()]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text", "gpt_oss", "gpt2", "opt", "qwen3_moe"])
def test_the_reference_for_graph_steps_is_float32_and_leaves_the_weights_as_they_were(tmp_path, family):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32} if family == "qwen3_moe" else {}
    model = plain_model(build_checkpoint(tmp_path, family, **experts))
    before, rounded = weights_of(model), plain_logits(model, TOKENS, DEVICE)
    found = float32_logits(model, TOKENS, DEVICE)
    assert weights_of(model) == before
    assert torch.equal(plain_logits(model, TOKENS, DEVICE), rounded), "a hook was left behind"
    exact = plain_logits(model.float(), TOKENS, DEVICE)
    assert (found - exact).norm() < 5e-3 * exact.norm()  # The output layer rounds once.


def test_the_reference_for_graph_steps_holds_where_large_keys_spoil_16_bit_attention(tmp_path):
    model = plain_model(
        build_checkpoint(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    )
    for layer in model.model.layers:
        # As in Qwen2's checkpoints: a large bias where rotation is slowest, which adds the same to every score.
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.bias.view(-1, 16)[:, 7] = 64
    rounded, found = plain_logits(model, TOKENS, DEVICE), float32_logits(model, TOKENS, DEVICE)
    exact = plain_logits(model.float(), TOKENS, DEVICE)
    assert not agree(rounded, exact, torch.bfloat16)
    assert agree(found, exact, torch.bfloat16)


def test_a_reference_that_fails_leaves_the_weights_as_they_were(tmp_path):
    model = plain_model(build_checkpoint(tmp_path))
    before = weights_of(model)
    model.model.layers[1].mlp.forward = mock.Mock(side_effect=torch.OutOfMemoryError)
    with pytest.raises(torch.OutOfMemoryError):
        float32_logits(model, TOKENS, DEVICE)
    assert weights_of(model) == before


@runs_kernels
def test_loading_compares_with_the_float32_reference(tmp_path):
    checkpoint = build_checkpoint(tmp_path, dtype="float32", **SMALL)
    with (
        mock.patch.object(load, "float32_logits", lambda *given: -float32_logits(*given)),
        pytest.raises(SetupError, match="its logits differ from transformers' own"),
    ):
        load.load_share(checkpoint, cuda_backend(torch.float32, OPTIONS), OPTIONS, None)


@pytest.mark.parametrize(("family", "kind"), [("llama", "Q8_0"), ("qwen3", "Q4_0")])
@runs_kernels
def test_with_a_named_type_a_gguf_file_is_expanded_and_takes_every_fast_path(tmp_path, family, kind):
    original = build_checkpoint(tmp_path, family, intermediate_size=96, **SMALL)
    checkpoint = build_gguf(original, tmp_path / "model.gguf", kind)
    named = replace(OPTIONS, dtype=str(HALF).removeprefix("torch."))
    model = load.load_share(checkpoint, cuda_backend(HALF, named), named, None)
    assert model.supports_overlap
    assert model.step.eager.decoder.func == model.backend._dense.run
    assert (model.head.weight.dtype, model.head.weight.device) == (HALF, DEVICE)
    plain = load_model(checkpoint, replace(OPTIONS, device="cpu", dtype="float32", kernels=False))
    found, expected = paged_logits(model, TOKENS).cpu(), paged_logits(plain, TOKENS)
    assert (found - expected).norm() < 0.03 * expected.norm()


@runs_kernels
def test_by_default_a_gguf_file_stays_packed(tmp_path):
    original = build_checkpoint(tmp_path, intermediate_size=96, **SMALL)
    checkpoint = build_gguf(original, tmp_path / "model.gguf", "Q4_0")
    model = load.load_share(checkpoint, cuda_backend(HALF, OPTIONS), OPTIONS, None)
    assert (model.head.blocks.nbytes, model.head.blocks.device) == (VOCABULARY_SIZE * 64 * 18 // 32, DEVICE)
    plain = load_model(checkpoint, replace(OPTIONS, device="cpu", dtype="float32", kernels=False))
    found, expected = paged_logits(model, TOKENS).cpu(), paged_logits(plain, TOKENS)
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_float32_arithmetic_on_a_gpu_means_float32_weights(tmp_path, monkeypatch):
    checkpoint = build_checkpoint(tmp_path, **SMALL)
    monkeypatch.setattr(load, "create_cuda_backend", lambda _index, dtype, _options: Mock(dtype=dtype))
    exact = replace(OPTIONS, device="cuda", dtype="auto", compute_dtype="float32")
    assert load.choose_backend(checkpoint, exact).dtype == torch.float32
    with pytest.raises(SetupError, match="needs --dtype float32, not float16"):
        load.choose_backend(checkpoint, replace(exact, dtype="float16"))


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_quantization_is_refused_on_a_gpu(tmp_path, monkeypatch, device):
    checkpoint = build_checkpoint(tmp_path, **SMALL)
    monkeypatch.setattr(load, "has_usable_gpu", lambda: True)
    with pytest.raises(SetupError, match=r"--quantization does not work on a GPU \(cuda:0\); leave it out, or set"):
        load_model(checkpoint, replace(OPTIONS, device=device, quantization="int8"))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator)
        return operator(*args, **kwargs or {})


def test_no_request_is_the_first_to_use_one_of_the_samplers_operators(tmp_path):
    checkpoint = build_checkpoint(tmp_path)
    model = plain_model(checkpoint)
    backend = CudaBackend(DEVICE, torch.bfloat16, ModelOptions(max_model_len=128, kernels=False), SMALL_GPU)
    with Operators() as at_start:
        backend.prepare(model)
    sampler = Sampler(
        mock.Mock(logits=lambda hidden, tokens=None: backend.project(model.lm_head, hidden, tokens).float()),
        checkpoint.vocabulary,
    )
    hidden, mask = torch.randn(1, 64).to(DEVICE, torch.bfloat16), np.full(VOCABULARY_SIZE // 32, 0x0F0F, np.int32)
    penalized = Sampling(max_tokens=9, temperature=1, frequency_penalty=1, repetition_penalty=1.2, logit_bias={4: 1})
    draws = [
        Draw(0, Sampling(max_tokens=9), 0),
        Draw(0, Sampling(max_tokens=9, temperature=0.7, top_p=0.5, top_logprobs=2), 0),
        Draw(0, Sampling(max_tokens=9, temperature=1, top_k=5, min_p=0.1), 0, mask),
        Draw(0, penalized, 1, penalty_state=PenaltyState(penalized, [3, 4, 5], 2), draft=[6]),
        Draw(0, Sampling(max_tokens=9, temperature=1), 0, mask, np.array([0, 1, 2])),
    ]
    with Operators() as in_requests:
        for batch in (draws, *([draw] for draw in draws)):
            sampler.start(hidden, batch)
    assert torch.ops.aten.exp2_.default in in_requests.seen
    assert in_requests.seen <= at_start.seen
