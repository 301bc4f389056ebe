"""The routes that the console is built on, and its files."""

import signal
import subprocess
import sys
import zipfile

import httpx2
import pytest

from headrace.pipeline.gateway.console import listing
from headrace.pipeline.gateway.console.listing import Query, ended_requests, open_requests
from headrace.schemas.errors import failure
from headrace.schemas.events import Usage
from headrace.schemas.results import Message
from headrace.schemas.work import WorkItem
from support import ROOT
from support.agent import FORECAST
from support.compose import copy_image_files
from support.http import asking, plain, read_events
from support.installed import running
from support.streams import header_of, request_log_of, start, streams_on


@pytest.fixture
async def http(agent):
    async with plain(agent.gateway, headers={"authorization": "Bearer k"}) as http:
        yield http


async def test_a_request_is_stored_followed_resumed_and_described_for_its_tenant_alone(http):
    body, path = asking("Is water wet?"), "/v1/requests/over-http"
    assert "Is water wet?" in (await http.post("/v1/check", json=body)).json()["prompt"]
    assert [(await http.put(path, json=body)).status_code for _ in range(2)] == [202, 202]
    events = read_events((await http.get(f"{path}/events")).text)
    assert [int(each.id) for each in events] == [each.data["seq"] for each in events] == list(range(len(events)))
    assert read_events((await http.get(f"{path}/events", params={"after": 1})).text) == events[2:]
    described = (await http.get(path)).json()
    assert (described["state"], described["result"]["message"]["content"]) == ("ended", FORECAST)
    assert [row["preview"] for row in (await http.get("/v1/requests?id=over-h")).json()["data"]] == [FORECAST]

    other = {"authorization": "Bearer other"}
    for method, tail in (("GET", ""), ("GET", "/events"), ("POST", "/cancel")):
        assert (await http.request(method, f"{path}{tail}", headers=other)).status_code == 404
    assert (await http.get("/v1/requests?id=over-http", headers=other)).json()["data"] == []
    status = (await http.get("/v1/status", headers=other)).json()
    assert (status["tenant"], {"host", "pid"} & status["workers"][0].keys()) == ("bolt", set())


@pytest.mark.parametrize(
    "query", ["/*", "/a.b/events", "?id=>", "?limit=0", "?cursor=x", "?state=all", "/a/events?after=²"]
)
async def test_a_wrong_id_or_parameter_is_refused_by_name(http, query):
    error = (await http.get(f"/v1/requests{query}")).json()["error"]
    assert (error["code"], error["param"] in f"id {query}") == ("invalid_request", True)


async def all_pages(list_some, streams, **asked):
    ids, cursor = [], 0
    while cursor is not None:
        rows, cursor, _ = await list_some(streams, Query("t", cursor=cursor, **asked))
        assert len(rows) <= asked["limit"]
        ids += [row["id"] for row in rows]
    return ids


@pytest.mark.parametrize("search_s", [0.001, 60])
async def test_pages_hold_each_matching_result_once_and_newest_first(broker_url, monkeypatch, search_s):
    monkeypatch.setattr(listing, "_SEARCH_S", search_s)
    async with streams_on(broker_url) as streams:
        for number in range(300):
            header = header_of(f"r{number}", tenant="u" if number % 3 == 0 or 100 < number < 200 else "t")
            why = failure("timeout", "decode", "Late.") if number % 7 == 0 else None
            result = request_log_of(streams).result(header, None, "stop", why, Usage(), Message(content="timeout"))
            await streams.results.add(streams.results.subject(header.tenant, header.id), result.encode())
        own = [number for number in reversed(range(300)) if number % 3 and not 100 < number < 200]
        for limit in (1, 25, 200):
            assert await all_pages(ended_requests, streams, limit=limit) == [f"r{number}" for number in own]
        late = [f"r{number}" for number in own if number % 7 == 0]
        assert await all_pages(ended_requests, streams, limit=4, outcome="timeout") == late
        assert await all_pages(ended_requests, streams, limit=4, id="r1") == [
            "r1",
            "r100",
            *(f"r{each}" for each in own if 10 <= each < 20),
        ]
        assert await all_pages(ended_requests, streams, limit=1, id="r1", outcome="stop") == [
            "r1",
            "r100",
            *(f"r{each}" for each in own if 10 <= each < 20 and each != 14),
        ]
        assert await all_pages(ended_requests, streams, limit=25, since=296) == ["r299", "r298", "r296"]


async def test_open_requests_are_listed_from_the_running_ones_to_those_before_admission(broker_url, monkeypatch):
    monkeypatch.setattr(listing, "_SEARCH_S", 60)
    async with streams_on(broker_url) as streams:
        for stream, address in (
            (streams.jobs, "t.rb"),
            (streams.jobs, "u.x"),
            (streams.jobs, "t.ra"),
            (streams.requests, "t.r"),
        ):
            await stream.add(stream.subject(address), b"{}")
        await start(streams, header_of("ra"), "text")
        item = WorkItem(ticket=header_of("ra"), fingerprint="", job=(3,))
        await streams.work.add(streams.connection.subjects.work("detokenize", None, 0, "t"), item.encode())
        await request_log_of(streams).cancel("t", "r")
        assert await all_pages(open_requests, streams, limit=1) == ["ra", "rb", "r"]
        assert await all_pages(open_requests, streams, limit=1, id="r") == ["r", "ra", "rb"]
        rows = (await open_requests(streams, Query("t", 25))).data
    assert [row["state"] for row in rows] == ["running", "waiting", "waiting"]


async def test_the_console_has_a_strict_policy_and_can_be_turned_off(agent, http):
    policy = (await http.get("/")).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert (await http.get("/console/..%2fpage.py")).status_code == 404
    without = agent.start("gateway", console=False)
    async with plain(without, headers=http.headers) as other:
        statuses = [
            (await other.get(path)).status_code for path in ("/", "/console/main.js", "/v1/requests", "/v1/models")
        ]
    without.send(signal.SIGTERM)
    assert statuses == [404, 404, 404, 200]


def test_a_wheel_that_is_unpacked_outside_the_checkout_serves_every_file_of_the_console(broker_url, tmp_path):
    copy_image_files(tmp_path)
    build = "from setuptools import build_meta; print(build_meta.build_wheel('.'))"
    wheel = subprocess.check_output([sys.executable, "-c", build], cwd=tmp_path, text=True).split()[-1]
    zipfile.ZipFile(tmp_path / wheel).extractall(site := tmp_path / "site")
    index = site / "headrace/pipeline/gateway/console/static/index.html"
    index.write_text(f"{index.read_text()}from the wheel")
    flags = ("--nats-url", broker_url, "--prefix", "wheel", "--port", 0, "--storage-size", "16MiB")
    with (
        running("stage", "gateway", *flags, env={"PYTHONPATH": str(site)}) as gateway,
        httpx2.Client(base_url=gateway.ready.split()[-1], timeout=60, trust_env=False) as http,
    ):
        assert http.get("/").text.endswith("</html>\nfrom the wheel")
        for path in (ROOT / "pipeline/gateway/console/static").glob("*.[jcs]*"):
            assert http.get(f"/console/{path.name}").content == path.read_bytes()
