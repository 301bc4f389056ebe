"""The paged model against plain float32 transformers."""

import random
from dataclasses import replace

import pytest
import torch

from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions, load_model
from headrace.stages.decode.model.cpu.fused.step import FusedStep
from headrace.stages.decode.progress import LAYERS_RUN
from support.logits import random_tokens, reference, run_in_chunks
from support.tiny import build_checkpoint

OPTIONS = ModelOptions(device="cpu", max_model_len=256, threads=1, compute_dtype="float32")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
CHECKPOINTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama-float16-biased": ("llama", {"dtype": "float16", "attention_bias": True, "mlp_bias": True}),
    "llama-float32": ("llama", {"dtype": "float32", "rope_parameters": LLAMA3_ROPE}),
    "llama-odd-heads": ("llama", {"hidden_size": 40}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", EXPERTS),
    "mistral": ("mistral", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3_text", {"hidden_size": 72}),
    "gpt-oss": ("gpt_oss", {}),
    "granite": ("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5}),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "gemma": ("gemma", {"head_dim": 16}),
    "phi3": ("phi3", {}),
    "weightless-norms": ("nanochat", {}),
    "router-reads-its-weight": ("hunyuan_v1_moe", {"num_experts": 4, "moe_topk": 2, "head_dim": 16}),
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def checkpoint(request, tmp_path_factory):
    model_type, config = CHECKPOINTS[request.param]
    return build_checkpoint(tmp_path_factory.mktemp("model"), model_type, **config)


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "torch"])
def model(request, checkpoint):
    return load_model(checkpoint, replace(OPTIONS, kernels=request.param))


def test_ragged_chunks_give_transformers_logits(checkpoint, model):
    rng = random.Random(0)
    sequences = [random_tokens(rng, count) for count in (1, 16, 17, 65, 200)]
    expected = map(reference(checkpoint), sequences)
    for found, wanted in zip(run_in_chunks(model, sequences, rng), expected, strict=True):
        torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-4)


def test_a_row_reads_a_prefix_that_a_later_row_writes_in_the_same_step(checkpoint, model):
    rng = random.Random(1)
    prefix, tail = random_tokens(rng, 80), random_tokens(rng, 5)
    hidden = model.forward([Row(tail, 80, [4, 3, 2, 1, 0, 7], 2), Row(prefix, 0, [4, 3, 2, 1, 0], 0)])
    torch.testing.assert_close(model.logits(hidden), reference(checkpoint)(prefix + tail)[-2:], atol=2e-4, rtol=1e-4)


def test_a_subset_of_logits_equals_those_columns(model):
    hidden = model.forward([Row([5, 6, 7], 0, [0], 2)])
    tokens = torch.tensor([319, 0, 33, 32, 33])
    torch.testing.assert_close(model.logits(hidden, tokens), model.logits(hidden)[:, tokens])
    assert model.logits(hidden, tokens[:0]).shape == (2, 0)


def test_a_step_without_outputs_returns_no_states(model):
    assert len(model.forward([Row([5, 6, 7], 0, [0], 0)])) == 0


@pytest.mark.parametrize("name", ["llama-float32", "llama-float16-biased", "mistral", "qwen2-yarn", "qwen3"])
def test_fused_logits_are_the_same_to_the_bit_in_any_batch_on_any_threads(tmp_path, name):
    model_type, config = CHECKPOINTS[name]
    checkpoint, rng = build_checkpoint(tmp_path, model_type, **config), random.Random(2)
    sequences = [random_tokens(rng, count) for count in (3, 70, 200)]
    model = load_model(checkpoint, OPTIONS)
    assert isinstance(model.step, FusedStep)
    alone = [model.logits(model.forward([Row(tokens, 0, range(16), len(tokens))])) for tokens in sequences]
    together = run_in_chunks(load_model(checkpoint, replace(OPTIONS, threads=3)), sequences, rng)
    assert all(map(torch.equal, together, alone))


def test_smollm2_has_float32_transformers_logits_and_greedy_tokens(smol):
    tokens = smol.vocabulary.encode("<|im_start|>user\nWhy are there tides?<|im_end|>\n<|im_start|>assistant\n")
    model, start, found = load_model(smol, OPTIONS), 0, []
    assert isinstance(model.step, FusedStep)
    for _ in range(60):
        found.append(model.logits(model.forward([Row(tokens[start:], start, range(8), 1)]))[0])
        start, tokens = len(tokens), [*tokens, int(found[-1].argmax())]
    expected = reference(smol)(tokens[:-1])[-60:]
    assert expected.argmax(-1).tolist() == tokens[-60:]
    torch.testing.assert_close(torch.stack(found), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernels", [True, False])
def test_each_layer_shows_progress(tmp_path, kernels):
    model = load_model(build_checkpoint(tmp_path), replace(OPTIONS, kernels=kernels))
    before = LAYERS_RUN.value
    model.forward([Row([1, 2, 3], 0, [0], 1)])
    assert LAYERS_RUN.value == before + 2
