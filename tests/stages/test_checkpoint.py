import json
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from support.families import FAMILIES, Deployment, write_family
from support.turns import read

TEXTS = ["Hi there", " two  spaces\n", "é🧭\x00", "</think>\n\n"]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\nsize 3\n"


def amend(folder, name, **fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    return Checkpoint.open(str(folder))


@pytest.fixture
def folder(tmp_path):
    write_family(tmp_path, FAMILIES["qwen3"])
    return tmp_path


@pytest.fixture(params=["normalizer", "metaspace"])
def sentencepiece(request, tmp_path):
    """Both ways in which a converted SentencePiece tokenizer adds its leading space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "H", "i", "▁H", "▁Hi"]
    ids = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "H"), ("▁H", "i")], byte_fallback=True, unk_token="<unk>"))
    if request.param == "normalizer":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.add_tokens([AddedToken("▁▁▁▁", normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text("{}")
    template = "{{ bos_token }}{{ messages[0].content }}"
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return Deployment(Checkpoint.open(str(tmp_path)))


def test_byte_level_pieces_spell_the_text(smol):
    vocabulary = smol.vocabulary
    assert (len(vocabulary), vocabulary.end_tokens, vocabulary.adds_prefix_space) == (49152, {2}, False)
    for text in TEXTS:
        assert b"".join(vocabulary.pieces[token] for token in vocabulary.encode(text)) == text.encode()


def test_sentencepiece_pieces_spell_the_text(sentencepiece):
    for text in TEXTS:
        assert sentencepiece.spell(sentencepiece.encode(text)) == text


def test_an_added_run_of_spaces_is_spaces(sentencepiece):
    tokens = [*sentencepiece.encode("Hi\n"), sentencepiece.vocabulary.added["▁▁▁▁"], *sentencepiece.encode("Hi")]
    content = read(sentencepiece, sentencepiece.admit(), tokens).content
    assert content == sentencepiece.checkpoint.tokenizer.decode(tokens) == "Hi\n    Hi"


def test_a_sentencepiece_prompt_gets_one_bos_and_is_not_truncated(sentencepiece):
    assert sentencepiece.spell(sentencepiece.admit(prompt="Hi Hi Hi Hi").prompt) == "<s> Hi Hi Hi Hi"
    prompt = sentencepiece.admit(messages=[{"role": "user", "content": "Hi<s>Hi"}]).prompt
    assert prompt.count(1) == 1
    assert sentencepiece.spell(prompt).endswith("Hi<s>Hi")


def test_a_sentencepiece_answer_loses_its_leading_space_but_a_completion_keeps_it(sentencepiece):
    tokens = sentencepiece.encode(" Hi Hi")
    assert read(sentencepiece, sentencepiece.admit(), tokens).content == "Hi Hi"
    assert read(sentencepiece, sentencepiece.admit(prompt="Say"), tokens).content == " Hi Hi"


def test_every_declared_end_token_counts(folder):
    amend(folder, "generation_config.json", eos_token_id=[7, 10**6])
    vocabulary = amend(folder, "config.json", eos_token_id=0).vocabulary
    assert vocabulary.end_tokens == {0, 7, vocabulary.added["<|im_end|>"]}


def test_the_vocabulary_is_as_wide_as_the_text_models_logits(folder):
    checkpoint = amend(folder, "config.json", text_config={"vocab_size": 400, "max_position_embeddings": 64})
    assert (len(checkpoint.vocabulary), checkpoint.vocabulary.pieces[-1], checkpoint.context_length) == (400, b"", 64)


def test_tokens_listed_only_in_the_tokenizers_config_are_added(folder):
    token = max(Checkpoint.open(str(folder)).vocabulary.added.values()) + 1
    listed = {str(token): {"content": "<|late|>", "special": True}}
    vocabulary = amend(folder, "tokenizer_config.json", added_tokens_decoder=listed).vocabulary
    assert vocabulary.encode("<|late|>") == [token]
    assert token in vocabulary.control


def test_where_templates_come_from(folder):
    (folder / "mine.jinja").write_text("{{ messages }}")
    given = Checkpoint.open(str(folder), chat_template=folder / "mine.jinja")
    assert given.chat_templates == {"default": "{{ messages }}"}
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    assert amend(folder, "tokenizer_config.json", chat_template=named).chat_templates == {
        "default": "a",
        "tool_use": "b",
    }
    with pytest.raises(SetupError, match=r"absent\.jinja"):
        _ = Checkpoint.open(str(folder), chat_template=folder / "absent.jinja").chat_templates


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_broken_file_is_named(folder, name):
    (folder / name).write_text("[")
    with pytest.raises(SetupError, match=name):
        _ = Checkpoint.open(str(folder)).vocabulary


def summary(folder):
    checkpoint = Checkpoint.open(str(folder))
    return checkpoint.vocabulary.fingerprint, checkpoint.context_length, checkpoint.chat_templates


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_file_saved_on_windows_gives_the_same_model(folder, name):
    clean = summary(folder)
    (folder / name).write_text((folder / name).read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert summary(folder) == clean


@pytest.mark.parametrize("written", [float, str])
def test_whole_numbers_in_another_type_give_the_same_model(folder, written):
    numbers = {"vocab_size": 400, "max_position_embeddings": 64, "eos_token_id": 7}
    amend(folder, "config.json", **numbers)
    clean = summary(folder)
    amend(folder, "config.json", **{name: written(number) for name, number in numbers.items()})
    assert repr(summary(folder)) == repr(clean)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("config.json", b'{"vocab_size": "many"}', "config.json of .* wrong type of value at vocab_size$"),
        ("config.json", b'{"text_config": {"vocab_size": 1.5}}', "at text_config.vocab_size$"),
        ("config.json", b"[]", "at the top level$"),
        ("config.json", b"\xef\xbb\xbf{}", "config.json of .* BOM"),
        ("config.json", "{}".encode("utf-16"), "config.json of .* UTF-8"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "generation_config.json of .* at eos_token_id$"),
        ("tokenizer_config.json", b'{\n"a": 1 // one\n}', "tokenizer_config.json of .* not JSON: .* line 2"),
        ("tokenizer.json", b'{"version": "1.0",\n', "no usable tokenizer.json: .* line 2"),
        ("tokenizer.json", LFS_POINTER, "tokenizer.json of .* Git LFS pointer"),
        ("chat_template.jinja", LFS_POINTER, "chat_template.jinja of .* Git LFS pointer"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_file_and_the_cause(folder, name, content, said):
    (folder / name).write_bytes(content)
    with pytest.raises(SetupError, match=said) as raised:
        summary(folder)
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("name", "text"),
    [("empty.jinja", ""), ("page.jinja", "<!DOCTYPE html>"), ("t.json", '{"chat_template": "{{ messages }}"}')],
)
def test_a_file_that_is_not_a_chat_template_is_refused(folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(SetupError, match=f"{name} is not a Jinja template"):
        _ = Checkpoint.open(str(folder), chat_template=folder / name).chat_templates


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}, 131072),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2}}, 81920),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}}, 40960),
        ({"rope_scaling": {"rope_type": "yarn", "factor": "many"}}, 40960),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, 40960),
    ],
)
def test_yarn_raises_the_length_limit(folder, rope, length):
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 40960} | rope))
    assert Checkpoint.open(str(folder)).context_length == length


def test_gemma_3_has_its_length_though_its_config_states_none(folder):
    (folder / "config.json").write_text('{"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}')
    assert Checkpoint.open(str(folder)).context_length == 131072


@pytest.mark.parametrize("has_config", [True, False])
def test_an_adapters_folder_is_refused_with_the_way_to_merge_it(folder, has_config):
    (folder / "adapter_config.json").write_text("{}")
    if not has_config:
        (folder / "config.json").unlink()
    with pytest.raises(SetupError, match=r"is a LoRA adapter.*merge_and_unload"):
        Checkpoint.open(str(folder), weights=True)


def test_a_url_is_not_taken_for_a_repository_and_a_tag():
    with pytest.raises(SetupError, match="takes no URL"):
        Checkpoint.open("https://example.invalid/maker/model/resolve/main/m.gguf")


@pytest.mark.parametrize("index", [None, '{"weight_map": {"w": "model-1.safetensors"}}', "{", "{}"])
def test_missing_weights_are_reported(folder, index):
    if index:
        (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(SetupError, match="weights"):
        Checkpoint.open(str(folder), weights=True)


@pytest.fixture
def hub(folder, monkeypatch):
    """A cache that lacks its chat template, and the hub's call that completes it."""
    template = folder / "chat_template.jinja"
    template.unlink()
    download = Mock(side_effect=lambda *_, **__: (template.write_text("late"), str(folder))[1])
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: str(folder / name))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return download


def test_a_half_filled_cache_is_completed_once(hub):
    assert [Checkpoint.open("maker/model").chat_templates for _ in range(2)] == [{"default": "late"}] * 2
    assert hub.call_count == 1


def test_a_first_download_takes_the_commit_that_files_are_served_from(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name: f"snapshots/abc123/{name}")
    Checkpoint.open("maker/model")
    assert hub.call_args.kwargs["revision"] == "abc123"


def test_a_cache_serves_where_the_hub_does_not_answer(hub, folder):
    hub.side_effect = ConnectionError
    assert Checkpoint.open("maker/model").folder == folder
    with pytest.raises(SetupError, match="could not be fetched"):
        Checkpoint.open("maker/model", weights=True)
