"""Tiny checkpoints with random weights, a byte-level tokenizer and a ChatML template."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from headrace.stages.checkpoint import Checkpoint

VOCABULARY_SIZE = 320  # Wider than the tokenizer, as in real models.
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # Ids 0, 1 and 2.
END_TOKEN = 2
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("Ġ", "a"), ("{", '"'), ('"', ":"), ('"', ","), (">", '"')]
_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
    "pad_token_id": 0,
}
_MIXED_LAYERS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_FAMILIES = {
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 20},
    "gemma2": _MIXED_LAYERS | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 12},
    "gemma3_text": _MIXED_LAYERS | {"query_pre_attn_scalar": 12, "final_logit_softcapping": 5.0},
    "gpt_oss": _MIXED_LAYERS | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
}


def build_checkpoint(
    folder, model_type="llama", *, dtype="bfloat16", added_tokens=(), chat_template=CHAT_TEMPLATE, seed=0, **config
):
    """Write a checkpoint into `folder` and open it. `config` overrides fields of the model's configuration."""
    import torch
    from transformers import AutoModelForCausalLM

    folder = Path(folder)
    model = randomized(lambda: AutoModelForCausalLM.from_config(text_settings(model_type, **config)), seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder, added_tokens=added_tokens, chat_template=chat_template)
    return Checkpoint.open(str(folder), weights=True)


def text_settings(kind, **config):
    from transformers import AutoConfig

    return AutoConfig.for_model(kind, **_SIZES | _FAMILIES.get(kind, {}) | config)


def randomized(build, seed):
    import torch

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = build()
        learned_buffers = (each for name, each in model.named_buffers() if name.endswith(("_bias", "layer_scalar")))
        for weight in (*model.parameters(), *learned_buffers):
            if weight.ndim == 1:  # Norms and biases start as ones and zeros, which would hide their omission.
                weight.add_(torch.randn_like(weight), alpha=0.2)
            elif not weight.any():  # So do some routers, whose choice would then be a tie.
                weight.normal_(std=0.15)
    return model


def write_tokenizer(folder, *, added_tokens=(), chat_template=CHAT_TEMPLATE):
    """`added_tokens` are markers such as `<think>` that get one id each."""
    pieces = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in _MERGES]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROL_TOKENS[END_TOKEN]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if chat_template:
        (folder / "chat_template.jinja").write_text(chat_template)
