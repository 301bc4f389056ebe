"""The files in deploy/, checked with the real Prometheus."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import anyio
import httpx2
import pytest
import yaml

from support import ROOT
from support.broker import any_port
from support.http import CHAT, asking, base_url, plain
from support.installed import in_the_background
from support.wire import eventually

DEPLOY = ROOT / "deploy"
RULES = {
    rule["alert"]: rule for rule in yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
}
# For each rule: series that raise it, the labels that it then has, and nearby series that must not.
CASES = {
    "HeadraceNotScraped": ({'up{job="headrace"}': "0x30"}, {"job": "headrace"}, {'up{job="headrace"}': "1x30"}),
    "HeadraceNotServing": (
        {'headrace_alarm{name="storage_full",blocking="true"}': "1x30"},
        {"name": "storage_full"},
        {'headrace_alarm{name="stage_missing",blocking="true"}': "1x30"},
    ),
    "HeadraceStageMissing": (
        {'headrace_workers{stage="decode"}': "0x30", 'headrace_stage_requests{stage="decode"}': "2x30"},
        {"stage": "decode"},
        {'headrace_workers{stage="decode"}': "0x30", 'headrace_stage_requests{stage="decode"}': "0x30"},
    ),
    "HeadraceDegraded": (
        {'headrace_alarm{name="rank_missing",blocking="false"}': "1x30"},
        {"name": "rank_missing"},
        {'headrace_alarm{name="rank_missing",blocking="false"}': "0x30"},
    ),
    "HeadraceStorageFilling": (
        {'headrace_storage_usage_ratio{stream="results"}': "0.8x30"},
        {"stream": "results"},
        {'headrace_storage_usage_ratio{stream="out"}': "0.7x30"},
    ),
    "HeadraceRequestsFailing": (
        {'headrace_endings_total{code="internal"}': "0+1x30", 'headrace_endings_total{code="stop"}': "0+9x30"},
        {},
        {'headrace_endings_total{code="invalid_request"}': "0+9x30"},
    ),
    "HeadraceWorkersDying": (
        {'headrace_takeovers_total{cause="death"}': "0+1x30"},
        {},
        {'headrace_takeovers_total{cause="handover"}': "0+1x30"},
    ),
}


def program(name):
    found = shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    return found or pytest.skip(f"{name} is not installed")


def test_each_alert_fires_on_its_fault_and_not_beside_it(tmp_path):
    def case(name, series, labels):
        alerts = []
        if labels is not None:
            summary = re.sub(
                r"\{\{ \$labels\.(\w+) \}\}", lambda it: labels[it[1]], RULES[name]["annotations"]["summary"]
            )
            alerts = [{"exp_labels": labels | RULES[name]["labels"], "exp_annotations": {"summary": summary}}]
        return {
            "interval": "1m",
            "input_series": [{"series": each, "values": values} for each, values in series.items()],
            "alert_rule_test": [{"eval_time": "20m", "alertname": name, "exp_alerts": alerts}],
        }

    assert CASES.keys() == RULES.keys()
    tests = [case(name, fault, labels) for name, (fault, labels, _) in CASES.items()]
    tests += [case(name, nearby, None) for name, (*_, nearby) in CASES.items()]
    (file := tmp_path / "cases.yml").write_text(
        yaml.safe_dump({"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": tests})
    )
    checked = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


async def test_every_query_of_the_board_and_of_keda_has_an_answer_from_a_running_cluster(agent, tmp_path):
    shutil.copytree(DEPLOY / "prometheus", tmp_path, dirs_exist_ok=True)
    (tmp_path / "key").write_text("k")
    config, address = tmp_path / "prometheus.yml", f"127.0.0.1:{any_port()}"
    local = {"gateway:8000": base_url(agent.gateway).removeprefix("http://"), "/run/headrace.key": "key", "15s": "2s"}
    config.write_text(re.sub("|".join(local), lambda match: local[match[0]], config.read_text()))
    await anyio.run_process([program("promtool"), "check", "config", config])

    panels = json.loads((DEPLOY / "grafana/dashboards/headrace.json").read_text())["panels"]
    (source,) = yaml.safe_load((DEPLOY / "grafana/datasources/prometheus.yml").read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
    unanswered = {each["expr"].replace("$__rate_interval", "1m") for panel in panels for each in panel["targets"]}
    unanswered.add(yaml.safe_load((DEPLOY / "keda.yaml").read_text())["spec"]["triggers"][0]["metadata"]["query"])
    # A rule's own result is empty on a healthy cluster, so each metric that it reads is asked for.
    unanswered |= {name for rule in RULES.values() for name in re.findall(r"headrace_\w+", rule["expr"])}

    async def all_are_answered():
        # A long answer is written in several records, and so has a time between tokens.
        await gateway.post(CHAT, json=asking("Is water wet?", max_tokens=300, ignore_eos=True))
        with suppress(httpx2.TransportError, json.JSONDecodeError):  # Prometheus is starting.
            for query in list(unanswered):
                answer = (await prometheus.get("/api/v1/query", params={"query": query})).json()
                if any(math.isfinite(float(series["value"][1])) for series in answer["data"]["result"]):
                    unanswered.remove(query)
        return not unanswered

    flags = f"--config.file={config}", f"--storage.tsdb.path={tmp_path / 'data'}", f"--web.listen-address={address}"
    with in_the_background([program("prometheus"), *flags]):
        async with (
            plain(agent.gateway, headers={"authorization": "Bearer k"}) as gateway,
            httpx2.AsyncClient(base_url=f"http://{address}", timeout=60, trust_env=False) as prometheus,
        ):
            await eventually(all_are_answered, unanswered)
