"""Release 1's record and jobs still open where the probes find a tool format or an end of turn that it missed."""

import json
from dataclasses import replace

import pytest

from headrace.parsers.dialect import resolve_dialect
from headrace.pipeline.config.settings import Settings
from headrace.pipeline.startup import start_up
from support.cluster import Cluster
from support.families import FAMILIES, write_family
from support.templates import chatml
from support.turns import tool
from support.wire import eventually, wire_to

CALL = "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
TEMPLATE = chatml(calls=CALL + "{% endfor %}")
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def startups(cluster):
    """Today's view of the model, and release 1's: formats from the template's source, and declared end tokens."""
    today, old = (start_up(Settings(**cluster.settings)) for _ in range(2))
    vars(old.checkpoint)["vocabulary"] = old.checkpoint.declared_vocabulary
    vars(old)["output_format"] = resolve_dialect(old.checkpoint.vocabulary, TEMPLATE)
    assert (old.deployment.tool_call_parser, today.deployment.tool_call_parser) == ("none", "mistral")
    return today, old


@pytest.mark.parametrize("declares_its_end", [True, False])
async def test_an_old_worker_is_given_only_the_jobs_that_it_serves_rightly(broker_url, tmp_path, declares_its_end):
    async def fingerprint_of(body, tenant):
        async def queued():
            state = (await jetstream.stream_info(stream, subjects_filter=f"{cluster.prefix}.work.*.*.*.{tenant}")).state
            return state.subjects

        await wire.submit(body, tenant=tenant)
        (subject,) = await eventually(queued, f"a work item of {tenant}")
        return json.loads((await jetstream.get_last_msg(stream, subject)).data)["fingerprint"]

    fine_tune = {"ends": "<|endoftext|>", "control": "<|im_start|> <|im_end|>"}
    write_family(tmp_path, replace(FAMILIES["qwen3"], **{} if declares_its_end else fine_tune), template=TEMPLATE)
    with Cluster(broker_url, tmp_path, max_model_len=512) as cluster:
        today, old = startups(cluster)
        cluster.start("admission").kill()
        async with wire_to(cluster) as wire:
            jetstream, stream = wire.client.jetstream(timeout=30), f"{cluster.prefix.upper()}_WORK"
            await jetstream.publish(f"{cluster.prefix}.deployment.record", old.deployment.encode())
            cluster.start("admission")
            plain = await fingerprint_of(CHAT, "plain")
            assert await fingerprint_of(CHAT | {"tools": [tool("f")]}, "tools") == today.fingerprint != old.fingerprint
    assert plain == (old if declares_its_end else today).fingerprint
    assert {old.fingerprint, today.fingerprint} <= today.readable_fingerprints


def test_a_flag_that_contradicts_release_1s_record_is_still_noticed(tmp_path):
    write_family(tmp_path, FAMILIES["qwen3"], template=TEMPLATE)
    cluster = Cluster("nats://127.0.0.1", tmp_path, max_model_len=512)
    today, old = startups(cluster)
    named = start_up(Settings(**cluster.settings, tool_call_parser="hermes"))
    assert today.as_release_1_recorded(old.deployment) == old.deployment
    assert named.as_release_1_recorded(old.deployment).tool_call_parser == "hermes"
    assert named.fingerprint not in today.readable_fingerprints
