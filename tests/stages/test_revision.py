"""The same weights have one revision wherever they lie, and other weights another."""

import json
import shutil

import pytest
from safetensors.torch import load, save

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.checkpoint.revision import identify_weights
from support.gguf_files import build_gguf
from support.tiny import build_checkpoint


def test_safetensors(tiny_model, tmp_path):
    def identity(**config):
        file = tmp_path / "config.json"
        file.write_text(json.dumps(json.loads((tiny_model / "config.json").read_text()) | config))
        return identify_weights(Checkpoint.open(str(tmp_path)))

    first = identify_weights(Checkpoint.open(str(tiny_model)))
    assert first.format == "safetensors F32"
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    assert identity(transformers_version="9") == first
    assert identity(rms_norm_eps=0.5).revision != first.revision
    assert identify_weights(build_checkpoint(tmp_path, dtype="float32", seed=1)).revision != first.revision

    (tmp_path / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(SetupError, match="damaged"):
        identity()
    (tmp_path / "model.safetensors").unlink()
    assert identity() is None


def test_gguf(tiny_model, tmp_path):
    def identity(name, types="F16", **changes):
        return identify_weights(build_gguf(Checkpoint.open(str(tiny_model)), tmp_path / name, types, **changes))

    first = identity("a.gguf")
    assert identity("b.gguf", keys={"general.name": "Renamed"}, parts=2) == first
    assert identity("c.gguf", keys={"llama.rope.freq_base": 5.0}).revision != first.revision
    mixed = identity("d.gguf", lambda name: "F16" if "ffn_down" in name else "Q8_0")
    assert (first.format, mixed.format) == ("GGUF F16", "GGUF Q8_0+F16")
    (tmp_path / "a.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:-1] + b"\1")
    assert identify_weights(Checkpoint.open(str(tmp_path / "a.gguf"))).revision != first.revision


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf"])
def test_a_download_that_left_zeros_is_refused(tmp_path, name):
    build_gguf(build_checkpoint(tmp_path), tmp_path / "model.gguf")
    whole = (file := tmp_path / name).read_bytes()
    file.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    with pytest.raises(SetupError, match="only zeros"):
        identify_weights(Checkpoint.open(str(file if file.suffix == ".gguf" else tmp_path)))


def test_a_merge_may_zero_what_a_layer_adds(tmp_path):
    checkpoint = build_checkpoint(tmp_path)
    before, weights = identify_weights(checkpoint), load((file := tmp_path / "model.safetensors").read_bytes())
    file.write_bytes(
        save({name: each * ("o_proj" not in name and "down_proj" not in name) for name, each in weights.items()})
    )
    assert identify_weights(checkpoint).revision != before.revision


def test_a_file_in_place_of_a_tokenizers_folder_is_explained(tiny_model):
    with pytest.raises(SetupError, match="is a file; name its folder with --tokenizer"):
        Checkpoint.open(str(tiny_model), tokenizer=str(tiny_model / "tokenizer.json"))
