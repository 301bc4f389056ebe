"""The tokenizer, special tokens and templates, from the file or from --tokenizer."""

import json
import shutil

import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from support import ROOT
from support.gguf_files import build_gguf, write_gguf
from support.tiny import CHAT_TEMPLATE, write_tokenizer

TEXT = '<|im_start|>the "thing":  12345 cafe\u0301 東京 😀\r\n<think>\t[PAD300]'


def with_tokens(original, file, count, keys):
    table = np.zeros((count, 64), np.float32)
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return build_gguf(original, file, keys=keys, tensors={"token_embd.weight": table, "output.weight": None})


def test_a_file_has_the_originals_vocabulary_and_template(original, tmp_path):
    checkpoint = build_gguf(original, tmp_path / "m.gguf")
    assert checkpoint.vocabulary.fingerprint == original.vocabulary.fingerprint
    assert checkpoint.vocabulary.added == original.vocabulary.added
    assert (
        checkpoint.vocabulary.encode(TEXT) == checkpoint.tokenizer.encode(TEXT).ids == original.vocabulary.encode(TEXT)
    )
    assert checkpoint.chat_templates == {"default": CHAT_TEMPLATE}
    assert checkpoint.special_tokens["eos_token"] == "<|im_end|>"


def test_a_real_vocabulary_gives_the_originals_ids(original, smol, tmp_path):
    model = json.loads(smol.tokenizer.to_str())["model"]
    kinds = [int(TokenType.CONTROL if token in smol.vocabulary.control else TokenType.NORMAL) for token in range(49152)]
    keys = {"pre": "smollm", "tokens": sorted(model["vocab"], key=model["vocab"].get), "token_type": kinds}
    checkpoint = with_tokens(
        original, tmp_path / "m.gguf", 49152, keys | {"merges": list(map(" ".join, model["merges"]))}
    )
    text = TEXT + (ROOT / "docs" / "protocol.md").read_text()
    assert checkpoint.vocabulary.encode(text) == smol.vocabulary.encode(text)
    assert checkpoint.vocabulary.fingerprint == smol.vocabulary.fingerprint


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M|Ġ|Ġ1234|ĠaB|./|Ċ"),
        ("smollm", "I|'|M|ĠĠ|1|2|3|4|ĠaB|./|Ċ"),
        ("llama-bpe", "I|'M|Ġ|Ġ|123|4|ĠaB|./Ċ"),
        ("qwen2", "I|'M|Ġ|Ġ|1|2|3|4|ĠaB|./Ċ"),
        ("tekken", "I|'M|Ġ|Ġ|1|2|3|4|Ġa|B|./Ċ"),
        ("gpt-4o", "I'M|Ġ|Ġ|123|4|Ġa|B|./Ċ"),
    ],
)
def test_each_pre_tokenizer_cuts_in_its_own_way(original, tmp_path, pre, words):
    tokenizer = build_gguf(original, tmp_path / "m.gguf", keys={"tokenizer.ggml.pre": pre}).tokenizer
    assert "|".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("I'M  1234 aB./\n")) == words
    assert (tokenizer.encode("e\u0301").ids == tokenizer.encode("é").ids) == (pre == "qwen2")
    assert (tokenizer.encode("a").tokens[0] == "<|im_start|>") == (pre in ("llama-bpe", "tekken"))


def test_granite_3_3_is_not_cut_as_its_name_says(original, tmp_path):
    tokens = ["a", "b", "ab", *map(str, range(49_156))]
    keys = {"pre": "refact", "tokens": tokens, "token_type": [1] * len(tokens), "merges": ["a b"]}
    tokenizer = with_tokens(original, tmp_path / "m.gguf", len(tokens), keys).tokenizer
    assert [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str("  12")] == ["Ġ", "Ġ12"]


def test_every_pre_tokenizer_is_documented():
    page = (ROOT / "docs" / "gguf.md").read_text()
    assert [name for name in PRE_TOKENIZERS if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "<s>|▁a|bc|</s>|▁|c|▁|▁a|<0xC3>|<0xA9>"),
        ({"metaspace.prepend_scheme": "first", "add_bos_token": False}, "▁a|bc|</s>|c|▁|▁a|<0xC3>|<0xA9>"),
        ({"add_space_prefix": False, "spaces": True}, "<s>|a|bc|</s>|c|▁▁|a|<0xC3>|<0xA9>"),
    ],
)
def test_sentencepiece_merges_by_score(original, tmp_path, keys, expected):
    keys, scores = dict(keys), {"ab": -3.0, "bc": -1.0, "▁a": -2.0, "a": -4.0, "b": -5.0, "c": -6.0, "▁": -7.0}
    spaces = ["  "] * keys.pop("spaces", False)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores, *spaces]
    kinds = [2, 3, 3, *[6] * 256, *[1] * len(scores), *[4] * len(spaces)]
    keys |= {
        "model": "llama",
        "tokens": tokens,
        "token_type": kinds,
        "scores": [scores.get(each, 0.0) for each in tokens],
    }
    checkpoint = with_tokens(original, tmp_path / "m.gguf", len(tokens), keys)
    assert "|".join(checkpoint.tokenizer.encode("abc</s>c  aé").tokens) == expected
    vocabulary = checkpoint.vocabulary
    assert vocabulary.adds_prefix_space == (not spaces)
    assert b"".join(vocabulary.pieces[token] for token in vocabulary.encode("ab  é</s>c")) == "ab  é</s>c".encode()


def test_end_tokens_sampling_and_named_templates(original, tmp_path):
    keys = {"tokenizer.ggml.eos_token_id": 0, "tokenizer.ggml.eot_token_id": 7, "tokenizer.chat_template.tool_use": "t"}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    checkpoint = build_gguf(original, tmp_path / "m.gguf", keys=keys)
    assert checkpoint.vocabulary.end_tokens == {0, 2, 7}  # The template ends its turns with 2.
    assert checkpoint.generation_config == {"temperature": 0.6, "top_k": 20}
    assert checkpoint.chat_templates == {"default": CHAT_TEMPLATE, "tool_use": "t"}


def test_a_given_tokenizer_serves_where_the_files_cannot(original, tmp_path):
    file = write_gguf(original, tmp_path / "m.gguf", keys={"tokenizer.ggml.pre": "later"})
    write_tokenizer(tmp_path, added_tokens=["<think>"], chat_template="given")
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.5}')
    checkpoint = Checkpoint.open(str(file), tokenizer=str(tmp_path))
    assert checkpoint.vocabulary.fingerprint == original.vocabulary.fingerprint
    assert (checkpoint.chat_templates, checkpoint.generation_config) == ({"default": "given"}, {"top_p": 0.5})

    write_tokenizer(tmp_path, added_tokens=["<plan>"])
    with pytest.raises(SetupError, match="token 268 is '<plan>' in it, and '<think>' in the model"):
        _ = Checkpoint.open(str(file), tokenizer=str(tmp_path)).vocabulary


def test_safetensors_take_a_given_tokenizer_that_fits(original, smol, tmp_path):
    bare = shutil.copytree(original.folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    checkpoint = Checkpoint.open(str(bare), tokenizer=str(original.folder))
    assert checkpoint.vocabulary.fingerprint == original.vocabulary.fingerprint
    with pytest.raises(SetupError, match="it has 49152 tokens, and the model 320"):
        _ = Checkpoint.open(str(bare), tokenizer=str(smol.folder)).vocabulary

    spec = json.loads(original.tokenizer.to_str())
    spec["model"]["vocab"] |= {"!": 4, '"': 3}
    Tokenizer.from_str(json.dumps(spec)).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match="token 3 differs"):
        _ = Checkpoint.open(str(original.folder), tokenizer=str(tmp_path)).vocabulary
