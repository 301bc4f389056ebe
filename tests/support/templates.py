"""Every chat template at hand: small ones that each have a known habit, and the makers' own where they are present."""

import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from huggingface_hub import try_to_load_from_cache

from headrace.stages.checkpoint import Checkpoint
from support import ROOT, SMOL, shared_data
from support.families import FAMILIES, Deployment, write_family
from support.tool_formats import MODELS

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n"
_CALLS = (
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}"
)
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"


def chatml(*, before="", where="", each="", calls=_CALLS, tools=_TOOLS, tail=""):
    turn = _TURN.replace("CALLS", calls)
    loop = f"{{% for m in messages {where} %}}{each}{turn}{{% endfor %}}"
    return f"{before}{tools}{loop}{{% if add_generation_prompt %}}<|im_start|>assistant\n{tail}{{% endif %}}"


def _refuse(condition):
    return f"{{{{ raise_exception('Not allowed.') if {condition} }}}}"


_FIRST_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}\n{% endif %}"
SMALL = {
    "plain": chatml(),
    "first system only": chatml(before=_FIRST_SYSTEM, where="if m.role != 'system'"),
    "last system only": chatml(
        before="{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}",
        where="if m.role != 'system'",
    ),
    "no system": chatml(where="if m.role in ['user', 'assistant', 'tool']"),
    "alternating": chatml(each=_refuse("m.role != loop.cycle('user', 'assistant')"), calls="", tools=""),
    "alternating after system": chatml(
        before=_FIRST_SYSTEM + "{% set messages = messages[(messages[0].role == 'system') | int:] %}",
        each=_refuse("m.role != loop.cycle('user', 'assistant')"),
    ),
    "no calls": chatml(calls=""),
    "no results": chatml(where="if m.role != 'tool'"),
    "first call only": chatml(calls=_CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")),
    "calls hide text": chatml().replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "no empty answers": chatml(each=_refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")),
    "arguments as text": chatml(calls=_CALLS.replace("c.function.arguments | tojson", "'' + c.function.arguments")),
    "short ids": chatml(each=_refuse("m.role == 'tool' and m.tool_call_id | length != 9")),
    "parts": chatml().replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "cuts at the close": chatml().replace(
        "{{ m.content }}", "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
    ),
    "strips its flag": chatml().replace("{{ m.content }}", "{{ m.content.replace('/think', '') }}"),
    "prints parts": chatml().replace("m.content }}", "m.content if m.content is string else m.content | tojson }}"),
    "system before developer": chatml(
        before="{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
        where="if m.role != 'system'",
    ).replace("{{ m.role }}", "{{ m.role | replace('developer', 'user') }}"),
    "tools by another name": chatml(tools=_TOOLS.replace("tools", "custom_tools")),
}
# For each: the family whose tokenizer it takes, and its end tokens.
MAKERS = {
    "deepseek-r1": ("deepseek_r1", "<｜end▁of▁sentence｜>"),
    "deepseek-r1-0528": ("deepseek_r1", "<｜end▁of▁sentence｜>"),
    "deepseek-v3.1": ("deepseek_v3", "<｜end▁of▁sentence｜>"),
    "deepseek-v4": ("deepseek_v3", "<｜end▁of▁sentence｜>"),
    "deepseek-v4.1": ("deepseek_v3", "<｜end▁of▁sentence｜>"),
    "gemma-4": ("gemma4", "<turn|>"),
    "glm-4.5": ("glm45", "<|user|> <|observation|>"),
    "glm-4.7": ("glm45", "<|user|> <|observation|>"),
    "gpt-oss": ("openai_gptoss", "<|return|> <|call|>"),
    "granite-3.3": ("granite3_3", "<|end_of_text|>"),
    "kimi-k2-thinking": ("kimi_k2", "<|im_end|>"),
    "kimi-k3": ("kimi_k3", "<|end_of_msg|>"),
    "lfm2": ("lfm2", "<|im_end|>"),
    "lfm2.5": ("lfm2", "<|im_end|>"),
    "llama-3.1": ("granite", "<|eot_id|>"),
    "minimax-m2": ("minimax_m2", "[e~["),
    "minimax-m3": ("minimax_m3", "[e~["),
    "ministral-3": ("mistral", "</s>"),
    "mistral-medium-3.5": ("mistral", "</s>"),
    "olmo3-think": ("olmo3", "<|im_end|>"),
    "qwen3": ("qwen3", "<|im_end|>"),
    "qwen3-thinking": ("qwen3", "<|im_end|>"),
    "qwen3.5": ("qwen3", "<|im_end|>"),
    "seed-oss": ("seed_oss", "<seed:eos>"),
    "step-3.5": ("step3p5", "<|im_end|>"),
}
SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"
EXAMPLE = "smollm2-tools.jinja"
EVERY_TEMPLATE = [*SMALL, *MAKERS, SMOL, SMOLLM3, GRANITE, EXAMPLE]


def makers_source(name):
    """From the folder that `MORE_TEMPLATES` names, or else from beside the checkout."""
    folder = os.environ.get("MORE_TEMPLATES")
    if folder and (path := Path(folder, f"{name}.jinja")).exists():
        return path.read_text()
    return shared_data(f"templates/{name}.jinja").read_text()


def with_template(source, family=FAMILIES["qwen3"], reasoning="auto", tools="auto"):
    with TemporaryDirectory() as folder:
        return Deployment(write_family(folder, family, template=source), reasoning, tools, max_model_len=2**16)


@cache
def served(name):
    """A deployment without weights. Only the small templates are given a format."""
    if name in SMALL:
        return with_template(SMALL[name], reasoning="qwen3", tools="hermes")
    if name in MAKERS:
        family, ends = MAKERS[name]
        source = makers_source(name)
        return with_template(source, replace((MODELS | FAMILIES)[family], ends=ends))
    if name in (SMOL, EXAMPLE):
        return Deployment(Checkpoint.open(SMOL, chat_template=ROOT / "examples" / name if name == EXAMPLE else None))
    if not isinstance(file := try_to_load_from_cache(name, "tokenizer.json"), str):
        pytest.skip(f"the tokenizer of {name} is not in the Hugging Face cache; `make test-models` fetches it")
    return Deployment(Checkpoint.open(str(Path(file).parent)))
