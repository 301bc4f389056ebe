"""A scripted model that reasons, calls a tool and answers by what its prompt holds, and a cluster that serves it."""

import json

from support.cluster import Cluster
from support.families import FAMILIES, VOCABULARY_SIZE, write_family
from support.scripted import ScriptedModel

MODEL, THOUGHT, FORECAST = "acme/agent", "Let me see.", "Yes ☂"
PERSON = {"name": "Ada", "age": 36}
KEYS = ("acme:k", "bolt:other")
_QWEN = FAMILIES["qwen3"]
_HEADER = "<|im_start|>assistant\n"


def _call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def reply_to(prompt):
    tools = prompt.partition("<|im_start|>")[0]
    if "wet" in prompt:
        return FORECAST
    if "[final_result]" in tools:  # pydantic-ai asks for a typed answer through a tool.
        return _call("final_result", PERSON)
    if "[patch]" in tools:
        return _call("patch", {"input": "a\nb"})
    if "[get_weather]" in tools:
        return _call("get_weather", {"city": "Oslo"})
    if "sky]" in tools:
        return _call(tools.rpartition("[")[2].rstrip("]"), {"at": "Oslo"})
    if "Ada" in prompt:
        return json.dumps(PERSON)
    return "one <|im_start|>two three" if "Count" in prompt else f"{prompt.count('<|im_end|>')} messages"


def agent_model(startup):
    pieces = startup.checkpoint.vocabulary.pieces
    longest_first = sorted(
        (token for token, piece in enumerate(pieces) if piece), key=lambda token: -len(pieces[token])
    )

    def script(tokens):
        prompt, _, said = b"".join(pieces[token] for token in tokens).rpartition(_HEADER.encode())
        thought = "" if said.startswith(b"<think>\n\n") else THOUGHT
        rest = _QWEN.transcript(thought, reply_to(prompt.decode())).encode()[len(said) :] or b"<|im_end|>"
        return next(token for token in longest_first if rest.startswith(pieces[token]))

    return ScriptedModel(VOCABULARY_SIZE, script, step_tokens=2048)


def agent_cluster(broker_url, folder, **settings):
    write_family(folder, _QWEN)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 1024})
    )
    parsers = {"reasoning_parser": _QWEN.reasoning, "tool_call_parser": _QWEN.tools}
    defaults = {"served_model_name": MODEL, "api_key": KEYS, "drafts": False, **parsers}
    return Cluster(broker_url, folder, load_model=agent_model, **defaults | settings)
