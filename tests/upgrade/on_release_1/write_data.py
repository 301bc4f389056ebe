"""Writes a model, a broker that was stopped with requests at every point of their life, and a half-done batch."""

import json
import shutil
import tempfile
from pathlib import Path

import anyio

from support import client_commands, faults
from support.broker import Broker
from support.cluster import Cluster
from support.families import FAMILIES, VOCABULARY_SIZE, write_family
from support.tiny import build_checkpoint
from support.turns import schema_format, tool
from support.wire import eventually, wire_to
from upgrade import snapshot
from upgrade.on_release_1 import FOLDER, MODEL_NAME, write_json

SCHEMA = {
    "type": "object",
    "properties": {"river": {"type": "string", "pattern": "^[a-zé ]{40}$"}, "navigable": {"type": "boolean"}},
    "required": ["river", "navigable"],
    "additionalProperties": False,
}


def chat(seed, **fields):
    usual = {"max_tokens": 150, "temperature": 1, "seed": seed, "thinking_token_budget": 10}
    return {"messages": [{"role": "user", "content": "A river?"}], "metadata": {"seed": seed}} | usual | fields


JSON = {"response_format": schema_format(SCHEMA)}
CALL = {"tools": [tool("sky", at={"enum": ["Oslo", "Lima"]})], "tool_choice": "required", "parallel_tool_calls": False}
ENDED = {
    "ended-stop": chat(1, structured_outputs={"choice": ["Nile", "Po"]}),
    "ended-length": chat(2, max_tokens=5),
    "ended-tool_calls": chat(3, **CALL),
    "ended-cancelled": chat(4),
    "ended-invalid_request": chat(5, temperature=-1),
    "ended-context_length": chat(6, max_tokens=100_000),
    "ended-grammar_invalid": chat(7, structured_outputs={"grammar": "root ::= missing"}),
    "ended-timeout": chat(8, timeout_s=0.0001),
}
# The decode worker logs as many tokens as the id's last number, and is then killed.
CUT = {"cut-in-json-40": chat(9, **JSON), "cut-in-reasoning-6": chat(10, **JSON, logprobs=True, top_logprobs=1)}
QUEUED = {
    "before-admission": chat(11, **JSON),
    "before-compile": chat(12, **JSON),
    "before-decode": chat(13, max_tokens=30, temperature=0, repetition_penalty=1.3, priority=-1),
    "before-decode-with-json": chat(14, **JSON),
    "before-decode-with-tools": chat(15, **CALL),
    "before-detokenize": chat(16, **JSON),
}
BATCH = [
    {"custom_id": f"line-{number}", "method": "POST", "url": "/v1/chat/completions", "body": chat(20 + number, **JSON)}
    for number in range(6)
]


def write_model(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    build_checkpoint(folder, vocab_size=VOCABULARY_SIZE, tie_word_embeddings=True, **sizes)
    write_family(folder, FAMILIES["qwen3"])
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text())) + "\n")


def deploy(url, **settings):
    return Cluster(url, FOLDER / "model", served_model_name=MODEL_NAME, kv_cache_size="16MiB", **settings)


async def logged(wire, id, kind):
    async def probe():
        return any(record["type"] == kind for record in await wire.stored("tokens", id))

    await eventually(probe, f"the {kind} record of {id}")


async def submit(wire, *ids):
    for id in ids:
        await wire.submit((ENDED | CUT | QUEUED)[id], id)


async def unbroken_answers(url):
    with deploy(url) as cluster:
        cluster.start_all()
        async with wire_to(cluster) as wire:
            return {id: (await wire.ask(body)).result["message"] for id, body in (CUT | QUEUED).items()}


async def stop_stage_by_stage(cluster, wire, scratch):
    def write_batch(lines):
        (scratch / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    async def queued(stage, count):
        async def probe():
            return (await wire.control("status"))["queues"][stage] == count

        await eventually(probe, f"{count} requests at {stage}")

    batch = ["batch", scratch / "in.jsonl", "-o", scratch / "out.jsonl", "--concurrency", 2]
    stages = cluster.start_all()
    await wire.cancel("ended-cancelled")
    await submit(wire, *ENDED)
    for id in ENDED:
        ending = (await wire.answer(id)).ending
        assert f"ended-{ending.get('code', ending['finish_reason'])}" == id, ending
    write_batch(BATCH[:2])
    with client_commands.started(cluster, *client_commands.HEADRACE, *batch) as process:
        assert await anyio.to_thread.run_sync(process.wait) == 0

    stages["decode"].kill()
    cutting = cluster.start("decode", prepare=faults.stop_logging_at_the_cut, max_num_seqs=len(CUT))
    await submit(wire, *CUT)
    await wire.seen("cut-in-json-40", "content")
    await wire.seen("cut-in-reasoning-6", "reasoning")
    await anyio.sleep(2)
    stages["detokenize"].kill()

    healthy = cluster.start("decode")
    await submit(wire, "before-detokenize")
    await logged(wire, "before-detokenize", "end")
    await queued("decode", len(CUT))
    healthy.kill()
    cutting.kill()

    await submit(wire, "before-decode", "before-decode-with-json", "before-decode-with-tools")
    await wire.submit(chat(17, timeout_s=300, data_parallel_rank=0), "overdue")
    await wire.submit(chat(18, data_parallel_rank=0), "cancel-queued")
    await queued("decode", len(CUT) + 5)
    await queued("compile", 0)
    stages["compile"].kill()

    await submit(wire, "before-compile")
    write_batch(BATCH)
    with client_commands.started(cluster, *client_commands.HEADRACE, *batch):
        await queued("compile", 3)
    await wire.cancel("cancelled-early")
    await logged(wire, "cancelled-early", "early_cancel")
    await anyio.sleep(1)
    stages["admission"].kill()

    await submit(wire, "before-admission")
    await wire.submit(chat(19), "cancelled-early")
    await wire.cancel("cancel-queued")


async def main(scratch):
    shutil.rmtree(FOLDER / "model", ignore_errors=True)
    write_model(FOLDER / "model")
    with Broker(scratch / "broker") as broker:
        answers = await unbroken_answers(broker.url)
        # A rank that no worker has keeps a pinned request in its queue.
        with deploy(broker.url, prefix="llm", lease=2) as cluster:
            async with wire_to(cluster) as wire:
                await stop_stage_by_stage(cluster, wire, scratch)
                write_json("broker.json", await snapshot.save(wire.client, cluster.prefix))
    write_json("requests.json", {"ended": ENDED, "unfinished": CUT | QUEUED, "unbroken_answers": answers})
    (FOLDER / "batch").mkdir(exist_ok=True)
    for name in ("in.jsonl", "out.jsonl", "out.jsonl.state"):
        shutil.copy(scratch / name, FOLDER / "batch")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        anyio.run(main, Path(folder))
