"""The whole pipeline on the GPU: `headrace up` with its own broker, asked over NATS. Needs Headrace installed."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import anyio
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.logging import disable_progress_bar

from .rig import Finding, made_up_word

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "city": {"type": "string", "maxLength": 30},
    "nights": {"type": "integer", "minimum": 1, "maximum": 30},
    "category": {"enum": ["cancel_booking", "change_dates", "invoice_copy"]},
    "breakfast": {"type": "boolean"},
}
_SCHEMA = {"type": "object", "properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}


def whole_pipeline(rig, shape):
    streams, tokens = rig.size(64, 2), rig.size(256, 4)
    text = {"max_tokens": tokens, "ignore_eos": True}
    workloads = [
        ("one stream of text", 1, text),
        (f"{streams} streams of text", streams, text),
        (f"{streams} streams of JSON", streams, {"max_tokens": 400, "structured_outputs": {"json": _SCHEMA}}),
    ]
    with TemporaryDirectory() as folder:
        _write_checkpoint(rig, rig.config(shape), Path(folder))
        with _deployment(rig, folder) as url:
            for name, concurrency, body in workloads:
                anyio.run(_ask_all, url, body, concurrency, range(concurrency))  # Warms up.
                seeds = range(concurrency, 4 * concurrency)
                answers, seconds = anyio.run(_ask_all, url, body, concurrency, seeds)
                good = sum(_is_complete(body, *answer) for answer in answers)
                rate = sum(end.usage.completion_tokens for _, end in answers if end.type == "done") / seconds
                figure = f"{good} of {len(seeds)} complete, {rate:.0f} tokens/s, {good / seconds:.1f} answers/s"
                yield Finding(f"{shape}: served, {name}", figure, "all complete", good == len(seeds))


def _is_complete(body, text, end):
    if end.type != "done":
        return False
    if "structured_outputs" in body:
        return end.finish_reason == "stop" and list(json.loads(text)) == list(_FIELDS)
    return end.usage.completion_tokens == body["max_tokens"]


async def _ask_all(url, body, concurrency, seeds):
    """Returns each answer's text and terminal event, and the seconds that all of them took."""
    from headrace import Client

    waiting, answers = iter(seeds), []

    async def stream(client):
        for seed in waiting:
            # The prompt is about 128 tokens. The seed comes first, so that prompts share no page.
            prompt = {"messages": [{"role": "user", "content": f"{seed} " + "word " * 22}]}
            request = await client.submit(body | prompt | {"stream": True, "temperature": 1, "seed": seed})
            events = [event async for event in request.events()]
            answers.append(("".join(event.text for event in events if event.type == "content"), events[-1]))

    async with Client(url) as client:
        started = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for _ in range(concurrency):
                tasks.start_soon(stream, client)
        return answers, time.perf_counter() - started


@contextmanager
def _deployment(rig, folder):
    """Yields the broker's URL."""
    from headrace.pipeline.supervisor.process import free_port

    port = free_port("127.0.0.1", 0, "")
    flags = {"model": folder, "device": rig.device, "max-model-len": 1024, "port": 0, "nats-port": port}
    command = [sys.executable, "-P", "-m", "headrace", "up", "--log-level=warning"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith("ready:") for line in process.stdout):
                raise RuntimeError("`headrace up` did not start")
            yield f"nats://127.0.0.1:{port}"
        finally:
            process.terminate()


def _write_checkpoint(rig, config, folder):
    """The tokenizer has a piece for every logit, so that masks and sampling cost what a real vocabulary's do."""
    controls = ["<|im_end|>", "<|im_start|>"]
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [made_up_word(number).replace(" ", "Ġ") for number in range(config.vocab_size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": controls[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_CHAT_TEMPLATE)
    config.eos_token_id = 0
    disable_progress_bar()
    rig.plain_model(config).save_pretrained(folder)
    torch.cuda.empty_cache()
