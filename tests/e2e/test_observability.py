"""Every stage's metrics, log and spans, after a few requests through a whole cluster."""

import json
import logging
import re
import signal
from functools import partial
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from headrace.pipeline.observability import logging as logs
from headrace.pipeline.observability import metrics as telemetry
from headrace.pipeline.observability.tracing import traceparent_in
from support.broker import any_port
from support.cluster import STAGES, Cluster
from support.collector import collector, observe
from support.faults import instant_model, paced_model
from support.http import CHAT, asking, plain
from support.wire import eventually, wire_to

EVERY_STAGE = {*STAGES, "gateway"}
KEY, PRIVATE = "hushkey", "mydiary"
BODY = asking(f"{PRIVATE} " * 8, structured_outputs={"choice": [f"{PRIVATE}!"]})
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"


@pytest.fixture(scope="module")
def cluster(broker_url, tiny_model, tmp_path_factory):
    settings = {"log_format": "json", "log_level": "debug", "api_key": (f"acme:{KEY}",)}
    with collector() as (url, spans), Cluster(broker_url, tiny_model, **settings) as cluster:
        cluster.spans, cluster.log, cluster.own_port = spans, tmp_path_factory.mktemp("log") / "all", any_port()
        prepare = partial(observe, cluster.log, url)
        starting = [
            cluster.launch(name, prepare=prepare, metrics_port=cluster.own_port if name == "compile" else None)
            for name in (*STAGES, "gateway")
        ]
        *_, cluster.gateway = [stage.wait_ready() for stage in starting]
        yield cluster


@pytest.fixture
async def http(cluster):
    async with plain(cluster.gateway, headers={"authorization": f"Bearer {KEY}"}) as http:
        yield http


async def scrape(http, url="/metrics"):
    """Gives a function that sums the series with a name and some labels."""
    families = list(text_string_to_metric_families((await http.get(url)).text))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        named = (sample for sample in samples if sample.name == f"headrace_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    return total, samples


async def spans_of(cluster, id, count):
    async def probe():
        found = {
            span.name: span for span in cluster.spans if id in (each.value.string_value for each in span.attributes)
        }
        return len(found) == count and found

    return await eventually(probe, f"the spans of {id}")


async def test_one_scrape_counts_what_every_stage_did(http):
    assert (await http.get("/health")).json() == {"status": "ok"}
    before, _ = await scrape(http)
    body = asking("Count me. " * 8, regex="[0-9]{9}", logprobs=True)
    usages = [(await http.post(CHAT, json=body)).json()["usage"] for _ in range(2)]
    await http.post(CHAT, json=BODY | {"top_p": 2})
    expected = [
        (2, "endings_total", {"code": "stop", "stage": "detokenize"}),
        (1, "endings_total", {"code": "invalid_request", "stage": "admission"}),
        (2, "http_calls_total", {"status": "200"}),
        (1, "http_calls_total", {"status": "400"}),
        (3, "queue_wait_seconds_count", {"stage": "admission"}),
        *((2, "queue_wait_seconds_count", {"stage": stage}) for stage in STAGES[1:]),
        (2, "grammar_compile_seconds_count", {}),
        (1, "grammar_cache_misses_total", {}),
        (1, "grammar_cache_hits_total", {}),
        (2, "time_to_first_token_seconds_count", {}),
        (sum(usage["prompt_tokens"] for usage in usages), "prompt_tokens_total", {}),
        (sum(usage["completion_tokens"] for usage in usages), "generation_tokens_total", {}),
        (usages[1]["prompt_tokens_details"]["cached_tokens"], "prefix_cache_hit_tokens_total", {}),
    ]
    assert all(count > 0 for count, *_ in expected)

    async def all_counted():
        after, _ = await scrape(http)
        return all(after(name, **labels) - before(name, **labels) == count for count, name, labels in expected)

    await eventually(all_counted, "the counts")


async def test_each_series_names_its_worker_and_stands_only_in_its_own_stage(cluster, http):
    _, samples = await scrape(http)
    about_stages = ("headrace_stage_requests", "headrace_workers")  # The gateway gives these for each stage.
    for name, labels, *_ in samples:
        assert labels["worker"].startswith("gateway" if name in about_stages else labels["stage"])
    assert {sample.labels["stage"] for sample in samples if sample.name == "headrace_requests_held"} == EVERY_STAGE
    assert [each.labels["stage"] for each in samples if each.name == "headrace_kv_cache_usage_ratio"] == ["decode"]
    _, own = await scrape(http, f"http://127.0.0.1:{cluster.own_port}/metrics")
    names = {sample.name for sample in own}
    assert "headrace_grammar_cache_hits_total" in names
    assert "headrace_generation_tokens_total" not in names


async def test_a_takeover_and_the_gaps_between_tokens_are_counted(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model) as cluster:
        stages = cluster.start_all("admission", "detokenize", "gateway")
        first = cluster.start("decode", load_model=paced_model)
        async with wire_to(cluster) as wire, plain(stages["gateway"]) as http:
            id = await wire.submit(asking("Go.", max_tokens=1000, ignore_eos=True))
            await wire.seen(id, "content")
            first.send(signal.SIGTERM)
            first.wait()
            cluster.start("decode", load_model=instant_model)
            await wire.answer(id)
            total, _ = await scrape(http)
    assert (total("takeovers_total", cause="handover"), total("takeovers_total", cause="death")) == (1, 0)
    assert total("inter_token_latency_seconds_count") > 0


def test_the_manual_lists_every_metric():
    manual = (Path(__file__).parents[2] / "docs" / "observability.md").read_text()
    listed = {name.removesuffix("_total") for name in re.findall(r"^\| `(headrace_\w+)`", manual, re.MULTILINE)}
    metrics = [
        value for value in vars(telemetry).values() if hasattr(value, "describe") and not isinstance(value, type)
    ]
    assert listed == {family.name for metric in metrics for family in metric.describe()}


async def test_the_log_is_json_with_the_id_and_trace_and_no_text_or_key(cluster, http):
    await http.post(CHAT, json=BODY)
    await http.post(CHAT, json=BODY, headers={"authorization": f"Bearer {KEY}typo"})
    broken = asking(PRIVATE, grammar="root ::= gone")
    id = (await http.post(CHAT, json=broken, headers={"traceparent": TRACEPARENT})).headers["x-request-id"]
    refused = (await http.post(CHAT, json=BODY | {PRIVATE: 1}, headers={"traceparent": TRACEPARENT})).headers

    async def both_logged():
        lines = [json.loads(line) for line in cluster.log.read_text().splitlines()]
        ours = [line for line in lines if line.get("id") in (id, refused["x-request-id"])]
        return {"admission", "gateway"} <= {line["stage"] for line in ours} and ours

    assert {(line["tenant"], line["trace_id"]) for line in await eventually(both_logged, "the log")} == {
        ("acme", TRACE)
    }
    assert not re.search(f"{KEY}|{PRIVATE}", cluster.log.read_text())


def test_a_message_cannot_forge_a_line_of_the_text_log():
    record = logging.makeLogRecord({"msg": "one\ntwo\x1b[2J", "levelname": "INFO"})
    with logs.about_request("acme", "r1", None):
        line = logs._Formatter("decode", as_json=False).format(record)
    assert line.endswith(r" info decode one\ntwo\x1b[2J tenant=acme id=r1")


async def test_the_stages_spans_hang_under_the_gateways_and_that_under_the_callers(cluster, http):
    id = (await http.post(CHAT, json=BODY, headers={"traceparent": TRACEPARENT})).json()["id"]
    spans = await spans_of(cluster, id, len(EVERY_STAGE))
    assert {span.trace_id.hex() for span in spans.values()} == {TRACE}
    assert spans["gateway"].parent_span_id.hex() == CALLER
    assert {spans[stage].parent_span_id for stage in STAGES} == {spans["gateway"].span_id}
    assert not any(PRIVATE.encode() in span.SerializeToString() for span in spans.values())


async def test_a_request_with_no_trace_gets_one_named_by_its_result_id(cluster):
    async with wire_to(cluster) as wire:
        result = (await wire.ask(BODY)).result
    spans = await spans_of(cluster, result["id"], len(STAGES))
    assert {span.trace_id.hex() for span in spans.values()} == {result["result_id"]}


async def test_without_opentelemetry_the_header_is_passed_on_unchanged(broker_url, tiny_model):
    with Cluster(broker_url, tiny_model) as cluster:
        async with plain(cluster.start_all("admission", "gateway")["gateway"]) as http, wire_to(cluster) as wire:
            live = [await wire.client.subscribe(f"{wire.prefix}.{kind}.default.*") for kind in ("out", "results")]
            await wire.client.flush()
            await http.post(CHAT, json=BODY | {"top_p": 2}, headers={"traceparent": TRACEPARENT})
            assert [(await each.next_msg(60)).headers["traceparent"] for each in live] == [TRACEPARENT] * 2


@pytest.mark.parametrize("text", [f"{TRACEPARENT}\r\nX: y", TRACEPARENT.upper(), f"00-{'0' * 32}-{CALLER}-01", ""])
def test_a_malformed_traceparent_is_dropped(text):
    assert (traceparent_in({"TraceParent": TRACEPARENT}), traceparent_in({"traceparent": text})) == (TRACEPARENT, None)
