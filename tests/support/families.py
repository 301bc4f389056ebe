"""Small byte-level tokenizers with each family's markers, and short chat templates written for the tests."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from headrace.parsers.output_format import resolve_output_format
from headrace.schemas.request import parse_request
from headrace.stages.admission import Admission, rendered_probes
from headrace.stages.checkpoint import Checkpoint

VOCABULARY_SIZE = 384
# Some words, and tokens that hold a marker's edge together with the text beside it.
_WORDS = ["\n\n", "</", "think", "final", "assistant", "response", '{"', '":', '>"', ">{", ">\n", ":{", "!<", " H"]

_TOOL_NAMES = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
_CHATML = (
    _TOOL_NAMES + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n%s{% endif %}"
)
_HARMONY = (
    _TOOL_NAMES + "{# Reasoning goes on the analysis channel. #}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
_KIMI_K3 = (
    _TOOL_NAMES + '{% for m in messages %}<|open|>message role="{{ m.role }}"<|sep|>{{ m.content }}'
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    '<|close|>message<|sep|><|end_of_msg|>{% endfor %}{% if add_generation_prompt %}<|open|>message role="assistant"'
    "<|sep|><|open|>{{ 'response' if thinking is false else 'think' }}<|sep|>{% endif %}"
)


def _chatml(tail=""):
    return _CHATML.replace("%s", tail)


@dataclass(frozen=True)
class Family:
    reasoning: str
    thought: str
    """How the model writes reasoning (`{}`) and leads over to its answer, after the prompt of `template`."""
    tools: str = "none"
    added: str = ""
    """Markers that have a token each, separated by spaces."""
    control: str = "<|im_start|>"
    ends: str = "<|im_end|>"
    template: str = _chatml()
    wrap_up: str = ""
    """What stands between the answer and the end token."""

    def transcript(self, reasoning, answer):
        """A whole turn as the model writes it, end token included."""
        return self.thought.format(reasoning) + answer + self.wrap_up + self.ends.split()[0]


_THINK = "<think> </think>"
_CALL = f"{_THINK} <tool_call> </tool_call>"
_BLOCK = "<think>\n{}\n</think>\n\n"
_OPENED = _chatml("<think>\n")
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"
_KIMI_K2 = (
    "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|> "
    "<|tool_calls_section_end|>"
)

FAMILIES = {
    each.reasoning: each
    for each in (
        Family(
            "qwen3",
            _BLOCK,
            "hermes",
            _CALL,
            template=_chatml("{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"),
        ),
        Family("deepseek_r1", "{}\n</think>\n\n", added=_THINK, template=_OPENED),
        Family("deepseek_v3", "{}</think>", "deepseek_v31", f"{_THINK} {_DEEPSEEK}", template=_OPENED),
        Family(
            "openai_gptoss",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
            "openai",
            control="<|start|> <|channel|> <|message|> <|end|> <|constrain|>",
            ends="<|return|> <|call|>",
            template=_HARMONY,
        ),
        Family("kimi_k2", "<think>{}</think>", "kimi_k2", _THINK, control=f"<|im_start|> {_KIMI_K2}"),
        Family(
            "kimi_k3",
            "{}<|close|>think<|sep|><|open|>response<|sep|>",
            "kimi_k3",
            control="<|open|> <|close|> <|sep|>",
            ends="<|end_of_msg|>",
            template=_KIMI_K3,
            wrap_up="<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        Family("step3", "{}\n</think>\n", added=_THINK, template=_OPENED),
        Family("step3p5", "{}\n</think>\n", "qwen3_xml", _CALL, template=_OPENED),
        Family("minimax_m2", "{}\n</think>\n\n", added=_THINK, template=_OPENED),
        Family("minimax_m3", "<mm:think>{}</mm:think>", added="<mm:think> </mm:think>"),
        Family("mistral", "[THINK]{}[/THINK]", control="<|im_start|> [THINK] [/THINK]"),
        Family("granite", "Here is my thought process:\n{}\nHere is my response:\n", "llama3_json"),
        Family("granite3_3", "<think>{}</think><response>", wrap_up="</response>"),
        Family("seed_oss", "<seed:think>{}</seed:think>", added="<seed:think> </seed:think>"),
        Family("glm45", "\n<think>{}</think>\n", "glm45", f"{_CALL} <arg_key> </arg_key> <arg_value> </arg_value>"),
        Family("gemma4", "<|channel>thought\n{}\n<channel|>", control="<|im_start|> <|channel> <channel|>"),
        Family("olmo3", "{}</think>\n\n", "hermes", template=_chatml("<think>")),
        Family("hunyuan_a13b", "<think>\n{}\n</think>\n<answer>\n", wrap_up="\n</answer>"),
    )
}


def write_family(folder, family, *, template=None):
    """Write the tokenizer, the template and a config into `folder`. An existing config.json is kept and amended."""
    folder = Path(folder)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spell.pre_tokenize_str(word)[0][0] for word in _WORDS]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    tokenizer.add_special_tokens([*family.control.split(), *family.ends.split()])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in family.added.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(text) for text in family.ends.split()]
    config = folder / "config.json"
    fields = json.loads(config.read_text()) if config.exists() else {"vocab_size": VOCABULARY_SIZE}
    config.write_text(json.dumps(fields | {"eos_token_id": ends}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends, "temperature": 0}))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family.ends.split()[0], "bos_token": ""}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(template or family.template)
    return Checkpoint.open(str(folder))


class Deployment:
    """What the stages share for one checkpoint, with short ways to make a job and to spell tokens."""

    def __init__(self, checkpoint, reasoning="auto", tools="auto", *, max_model_len=16384):
        self.checkpoint, self.vocabulary = checkpoint, checkpoint.vocabulary
        self.output_format = resolve_output_format(
            self.vocabulary, rendered=rendered_probes(checkpoint), reasoning_parser=reasoning, tool_call_parser=tools
        )
        self.admission = Admission(checkpoint, self.output_format, max_model_len=max_model_len)
        self.encode = self.vocabulary.encode

    def admit(self, **body):
        if "prompt" not in body:
            body.setdefault("messages", [{"role": "user", "content": "Hi"}])
        return self.admission.admit(parse_request(json.dumps(body).encode()), seed=0)

    def spell(self, tokens):
        return b"".join(self.vocabulary.pieces[token] for token in tokens).decode(errors="replace")


@cache
def deploy(family, template=None):
    """A deployment without weights, for a `Family` or a name in `FAMILIES`."""
    family = FAMILIES.get(family, family)
    with TemporaryDirectory() as folder:
        return Deployment(write_family(folder, family, template=template), family.reasoning, family.tools)
