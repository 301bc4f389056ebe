"""Callers of a gateway: the official package, and plain HTTP."""

import json
from dataclasses import dataclass

import httpx2
import openai

from support.wire import PATIENCE_S

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def base_url(gateway):
    return gateway.ready_line.split()[-1]


def plain(gateway, **options):
    return httpx2.AsyncClient(base_url=base_url(gateway), timeout=PATIENCE_S, trust_env=False, **options)


def official(gateway, api_key="unused"):
    return openai.AsyncOpenAI(
        base_url=f"{base_url(gateway)}/v1", api_key=api_key, max_retries=0, http_client=plain(gateway)
    )


def asking(text, **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


@dataclass
class Sent:
    """One server-sent event."""

    id: str | None
    data: dict | str


def read_events(text):
    """Comments are left out."""
    blocks = [dict(line.split(": ", 1) for line in block.splitlines()) for block in text.split("\n\n")]
    return [
        Sent(block.get("id"), block["data"] if block["data"] == "[DONE]" else json.loads(block["data"]))
        for block in blocks
        if "data" in block
    ]


def texts_of(events):
    """By choice."""
    texts = {}
    for event in events:
        for choice in [] if event.data == "[DONE]" else event.data.get("choices", []):
            piece = choice["delta"].get("content", "") if "delta" in choice else choice["text"]
            texts[choice["index"]] = texts.get(choice["index"], "") + piece
    return texts


def impatient():
    """A `prepare` for a gateway that soon gives up on a missing stage, and sends keep-alives often."""
    from headrace.pipeline.gateway import completions

    completions._TICK_S, completions._KEEP_ALIVE_S, completions._MISSING_BEFORE_ACCEPTED_S = 0.05, 0.1, 0.5
