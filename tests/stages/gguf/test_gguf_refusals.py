"""Whatever a file holds, it is served or refused in one short line."""

import random
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from support.gguf_files import write_gguf

QUERY = b"blk.0.attn_q.weight"
TYPE_AT, OFFSET_AT = 20, 24  # From the end of a matrix's name: its rank and two sizes come first.


@pytest.fixture(scope="module")
def good(original, tmp_path_factory):
    return write_gguf(original, tmp_path_factory.mktemp("good") / "m.gguf", "F16").read_bytes()


def refusal(file):
    """None if every stage could start on it."""
    try:
        checkpoint = Checkpoint.open(str(file), weights=True)
        _ = checkpoint.vocabulary, checkpoint.chat_templates, checkpoint.special_tokens, checkpoint.gguf.rope_factors
        checkpoint.tokenizer.encode("the <think>")
    except SetupError as error:
        line = str(error)
    else:
        return None
    assert line.startswith(f"the GGUF file {file} ")
    assert line.isprintable()
    assert len(line) < len(str(file)) + 1000
    return line


def put(place, new, after=b""):
    def change(data):
        start = data.index(after) + len(after) + place
        return data[:start] + new + data[start + len(new) :]

    return change


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda data: b"", "it has 0 bytes"),
        (lambda data: data[:900], "header goes on beyond its 900 bytes"),
        (lambda data: data[:-1], "and its tensors need"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\n<!DOCTYPE html>", "web page"),
        (put(0, b"tjgg"), "older GGML format"),
        (put(0, b"PK"), "does not begin with GGUF"),
        (put(4, b"\1"), "version 1"),
        (put(4, b"\0\0\0\3"), "big-endian"),
        (put(8, struct.pack("<Q", 2**60)), f"claims {2**60} tensors"),
        (put(16, struct.pack("<Q", 2**40)), f"claims {2**40} keys"),
        (put(24, struct.pack("<Q", 2**33)), "bytes for one name"),
        (put(32, b"\xff"), "a name in its header is not UTF-8"),
        (put(0, b"\x63", b"general.architecture"), "unknown type 99"),
        (put(4, struct.pack("<Q", 2**62), b"general.architecture"), "header goes on beyond"),
        (put(8, struct.pack("<Q", 2**50), b"ggml.tokens"), "items in 'tokenizer.ggml.tokens'"),
        (put(24, b"\xff", b"ggml.tokens"), "'tokenizer.ggml.tokens' is not UTF-8"),
        (put(0, b"\x09", QUERY), "claims 9 dimensions"),
        (put(4, struct.pack("<QQ", 2**63, 2**63), QUERY), "and its tensors need"),
        (put(TYPE_AT, b"\xc8", QUERY), "unknown type 200"),
        (put(TYPE_AT, b"\x0c", QUERY), "which Q4_K cannot hold"),
        (put(OFFSET_AT, bytes(8), QUERY), "overlap"),
        (put(OFFSET_AT, struct.pack("<Q", 3), QUERY), "not aligned"),
        (lambda data: data.replace(b"attn_k.", b"attn_v."), "'blk.0.attn_v.weight' twice"),
    ],
)
def test_damaged_bytes(good, tmp_path, change, said):
    (tmp_path / "m.gguf").write_bytes(change(good))
    assert said in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"general.architecture": "deepseek2"}, "architecture 'deepseek2' is not one of llama"),
        ({"general.architecture": "\x1b[2J\n" * 9999}, r"architecture '\x1b[2J\n"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "LoRA"),
        ({"general.type": "imatrix", "general.architecture": None}, "importance matrix"),
        ({"general.alignment": 0}, "power of two"),
        ({"llama.expert_count": 8}, "'llama' has experts"),
        ({"llama.attention.causal": False}, "embedding model"),
        ({"llama.block_count": 2**31}, "block_count is 2147483648, and must be from 1 to 1024"),
        ({"llama.block_count": 2}, "lacks the tensor blk.1."),
        ({"llama.block_count": "1"}, "'llama.block_count' is not a whole number"),
        ({"llama.context_length": 2**40}, "context_length is 1099511627776"),
        ({"llama.context_length": None}, "lacks the key 'llama.context_length'"),
        ({"llama.vocab_size": 2**23}, "differs from the 320 rows"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.feed_forward_length": 96}, "has the shape [64, 88], but its keys call for [64, 96]"),
        ({"llama.rope.freq_base": float("nan")}, "not a finite number"),
        ({"llama.rope.dimension_count": 8}, "rotates 8 of each head's 16"),
        ({"llama.rope.scaling.type": "new"}, "rope scaling 'new'"),
        ({"tokenizer.ggml.tokens": ["a"]}, "lists 1 tokens, and has embeddings for 320"),
        ({"tokenizer.ggml.token_type": [1]}, "not a list of 320 whole numbers"),
        ({"tokenizer.ggml.eos_token_id": 320}, "eos_token_id is 320, and must be from 0 to 319"),
        ({"tokenizer.ggml.merges": ["t h", "no\n such"]}, r"merge 'no\n such'"),
        ({"tokenizer.ggml.pre": "later"}, "pre-tokenizer 'later' is unknown; pass --tokenizer"),
        ({"tokenizer.ggml.model": "bert"}, "kind 'bert'; pass --tokenizer"),
    ],
)
def test_wrong_keys(original, tmp_path, keys, said):
    assert said in refusal(write_gguf(original, tmp_path / "m.gguf", keys=keys))


@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        ({"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "'blk.0.attn_sinks.weight' has no place"),
        ({"output_norm.weight": None}, "lacks the tensor output_norm.weight"),
        ({"output_norm.weight": np.ones(64, np.int32)}, "has the type I32"),
        ({"rope_freqs.weight": np.zeros(8, np.float32)}, "not a positive number"),
    ],
)
def test_wrong_tensors(original, tmp_path, tensors, said):
    assert said in refusal(write_gguf(original, tmp_path / "m.gguf", tensors=tensors))


def test_a_file_that_shrinks_or_is_absent(good, tmp_path):
    file = tmp_path / "m.gguf"
    assert "No such file" in refusal(file)
    file.write_bytes(good)
    tensor = Checkpoint.open(str(file)).gguf.tensors["model.norm.weight"]
    file.write_bytes(good[:1000])
    with pytest.raises(SetupError, match="shrank"):
        tensor.values()


def test_random_damage_to_a_header_is_refused_within_bounded_memory(good, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(good)
    assert refusal(file) is None
    rng, refused = random.Random(0), 0
    # Most of a header is its vocabulary, so half of the damage is aimed at what follows a name.
    header = good[: good.rindex(b".weight") + 40]
    names = [place for place in range(len(header)) if header[place : place + 6] in (b"llama.", b".ggml.", b"weight")]
    numbers = [struct.pack("<Q", number) for number in (0, 1, 9, 2**20, 2**21, 2**27, 2**32, 2**63, 2**64 - 1)]
    tracemalloc.start()
    try:
        for _ in range(200):
            place = rng.choice([rng.randrange(len(header)), rng.choice(names) + rng.randrange(40)])
            file.write_bytes(put(place, rng.choice([rng.randbytes(1), rng.choice(numbers)]))(good))
            refused += refusal(file) is not None
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert refused > 130
    assert peak < 4 * 2**20


def test_a_stage_exits_with_status_2(good, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(good[:-1])
    command = [sys.executable, "-P", "-m", "headrace", "stage", "admission", "--model", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == f"headrace: {refusal(file)}\n"


def test_other_models_do_not_import_the_gguf_package(original):
    code = f"import sys, headrace.stages.checkpoint as s; s.Checkpoint.open({str(original.folder)!r}).vocabulary\n"
    subprocess.run([sys.executable, "-P", "-c", code + "assert 'gguf' not in sys.modules"], check=True)
