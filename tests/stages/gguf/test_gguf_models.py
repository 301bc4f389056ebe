"""A GGUF file gives the model that it was made from."""

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.decode.batch import Row
from headrace.stages.decode.model import ModelOptions, load_model
from support.gguf_files import build_gguf, write_gguf
from support.tiny import build_checkpoint

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 700.0},
}
MULTIPLIERS = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.22}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": None, "head_dim": 32},
    "smollm3": {"no_rope_layers": [0, 1]},
    "granite": MULTIPLIERS | {"logits_scaling": 8.0},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {},
    "gemma": {"head_dim": 16},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "rope_parameters": GEMMA3_ROPE},
    "phi3": {"sliding_window": 20, "partial_rotary_factor": 0.75},
}
TOKENS = torch.arange(3, 43)[None]


def assert_same_logits(checkpoint, original):
    options = ModelOptions(max_model_len=64, device="cpu", compute_dtype="float32", kv_cache_bytes=2**20, threads=1)
    model = load_model(checkpoint, options)
    found = model.logits(model.forward([Row(TOKENS[0].tolist(), 0, [0, 1, 2], TOKENS.numel())]))
    reference = AutoModelForCausalLM.from_pretrained(original.folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        torch.testing.assert_close(found, reference(TOKENS).logits[0], atol=1e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return build_checkpoint(tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_gives_the_originals_logits(tmp_path, family):
    original = build_checkpoint(tmp_path, family, **FAMILIES[family])
    assert_same_logits(build_gguf(original, tmp_path / "model.gguf"), original)


def test_llama_3s_rotary_factors_restore_its_frequencies(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
    original = build_checkpoint(tmp_path, rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    scaled = AutoModelForCausalLM.from_pretrained(original.folder).model.rotary_emb.inv_freq.float().numpy()
    factors = (1e4 ** -(np.arange(8) / 8) / scaled).astype(np.float32)
    checkpoint = build_gguf(original, tmp_path / "model.gguf", tensors={"rope_freqs.weight": factors})
    assert_same_logits(checkpoint, original)


def test_phi_3s_longrope_tables_reach_its_config(tmp_path):
    tables = {"short_factor": [1.0 + step / 4 for step in range(8)], "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **tables}
    original = build_checkpoint(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=128)
    tensors = {f"rope_factors_{name.split('_')[0]}.weight": np.float32(table) for name, table in tables.items()}
    checkpoint = build_gguf(original, tmp_path / "model.gguf", tensors=tensors)
    assert checkpoint.gguf.rope_factors is None
    assert_same_logits(checkpoint, original)


def test_layer_patterns_that_a_file_leaves_out_are_the_familys(tmp_path):
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    gemma = build_checkpoint(tmp_path / "a", "gemma3_text", num_hidden_layers=6, layer_types=kinds)
    without = {"gemma3.attention.sliding_window_pattern": None}
    assert build_gguf(gemma, tmp_path / "a.gguf", keys=without).config["layer_types"] == kinds
    smol = build_checkpoint(tmp_path / "b", "smollm3", num_hidden_layers=5)
    without = {"smollm3.attention.rope_pattern": None}
    assert build_gguf(smol, tmp_path / "b.gguf", keys=without).config["no_rope_layers"] == [1, 1, 1, 0, 1]


@pytest.mark.parametrize("kind", ["BF16", "F16", "Q8_0", "Q4_0", "Q5_1"])
def test_blocks_are_those_of_the_originals_rows(wide, tmp_path, kind):
    plain, packed = (build_gguf(wide, tmp_path / f"{each}.gguf", each).gguf.tensors for each in ("F32", kind))
    for name in ("model.layers.0.self_attn.k_proj.weight", "lm_head.weight"):
        tensor = packed[name]
        expected = gguf.quantize(plain[name].values(), tensor.type).view(np.uint8)
        assert (tensor.type.name, tensor.nbytes, tensor.blocks().flags.c_contiguous) == (kind, expected.size, True)
        assert np.array_equal(tensor.blocks(), expected)
        assert np.array_equal(tensor.blocks(slice(5, 70)), expected[5:70])
        assert np.array_equal(tensor.values(slice(5, 70)), gguf.dequantize(expected, tensor.type)[5:70])


def test_a_file_may_mix_types(wide, tmp_path):
    model = build_gguf(wide, tmp_path / "m.gguf", lambda name: "Q6_K" if "ffn_down" in name else "Q4_K").gguf
    assert {tensor.type.name for tensor in model.tensors.values()} == {"F32", "Q4_K", "Q6_K"}
    assert model.tensors["model.layers.0.mlp.down_proj.weight"].blocks().shape == (256, 210)
    assert all(0.01 < tensor.values().std() < 0.5 for tensor in model.tensors.values())


def test_any_part_or_its_folder_names_a_split_model(wide, tmp_path):
    write_gguf(wide, tmp_path / "m.gguf", parts=3)
    parts = [tmp_path / f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    whole = build_gguf(wide, tmp_path / "mmproj-is-passed-over.gguf").gguf.tensors
    (link := tmp_path / "links" / "current.gguf").parent.mkdir()
    link.symlink_to(parts[0])
    for name in (parts[2], tmp_path, link):
        checkpoint = Checkpoint.from_json(Checkpoint.open(str(name), weights=True).as_json())
        assert checkpoint.weight_files == parts
        assert all(np.array_equal(checkpoint.gguf.tensors[name].blocks(), whole[name].blocks()) for name in whole)

    parts[1].rename(tmp_path / "lone.gguf")
    with pytest.raises(SetupError, match=r"'m-00002-of-00003\.gguf' is not beside it"):
        Checkpoint.open(str(parts[0]))
    with pytest.raises(SetupError, match="it is part 2 of 3, but is named as part 1 of 1"):
        Checkpoint.open(str(tmp_path / "lone.gguf"))
    with pytest.raises(SetupError, match=r"several GGUF models: lone\.gguf, m-00001-of-00003\.gguf"):
        Checkpoint.open(str(tmp_path))
