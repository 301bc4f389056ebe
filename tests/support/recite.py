"""Trains a two-layer model, in seconds, to recite a family's transcripts: real weights that reason and call tools."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from headrace.stages.checkpoint import Checkpoint
from support.families import FAMILIES, VOCABULARY_SIZE, Deployment, write_family

_MAX_STEPS = 600
_MARGIN = 2.0  # In logits: far more than 16-bit weights can shift.
_IGNORED = -100

# What each family writes to call sky(at="Oslo").
_HERMES = '<tool_call>\n{"name": "sky", "arguments": {"at": "Oslo"}}\n</tool_call><|im_end|>'
CALLS = {
    "qwen3": "<think>\nAsk.\n</think>\n\n" + _HERMES,
    "openai_gptoss": (
        "<|channel|>analysis<|message|>Ask.<|end|><|start|>assistant<|channel|>commentary to=functions.sky "
        '<|constrain|>json<|message|>{"at": "Oslo"}<|call|>'
    ),
    "kimi_k3": (
        "Ask.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="sky" index="1"<|sep|><|open|>argument key="at" type="string"<|sep|>Oslo'
        "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
    ),
    "olmo3": "Ask.</think>\n\n" + _HERMES,
}


def build_reciter(folder, family, lessons):
    """Write a checkpoint into `folder` that answers each request body in `lessons` with its transcript.

    `lessons` is a list of (body, transcript), and `family` a name in `FAMILIES`. A transcript is all that the model
    writes, end token included: see `Family.transcript`. The checkpoint samples greedily unless a request says
    otherwise. Serve it with `--reasoning-parser` and `--tool-call-parser` set from the family.
    """
    family = FAMILIES[family]
    deployment = Deployment(write_family(folder, family), family.reasoning, family.tools)
    pairs = [(list(deployment.admit(**body).prompt), deployment.encode(text)) for body, text in lessons]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _train(pairs)
    model.to(torch.bfloat16).save_pretrained(folder)
    write_family(folder, family)
    return Checkpoint.open(str(folder), weights=True)


def _train(pairs):
    width = max(len(prompt) + len(answer) for prompt, answer in pairs)
    inputs = torch.zeros(len(pairs), width, dtype=torch.long)
    targets = torch.full_like(inputs, _IGNORED)
    for row, (prompt, answer) in enumerate(pairs):
        inputs[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
        targets[row, len(prompt) - 1 : len(prompt) + len(answer) - 1] = torch.tensor(answer)
    taught = targets != _IGNORED
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY_SIZE, max_position_embeddings=2048, **sizes))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    for _ in range(_MAX_STEPS):
        logits = model(inputs, use_cache=False).logits[taught]
        wanted = targets[taught][:, None]
        margins = logits.gather(1, wanted)[:, 0] - logits.scatter(1, wanted, -torch.inf).amax(1)
        if margins.min() > _MARGIN:
            return model
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, wanted[:, 0]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    raise AssertionError("the model did not learn its lessons; do two of them share a prompt?")
