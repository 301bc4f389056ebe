"""compose.yaml: in containers where a Docker engine answers, and as local processes everywhere."""

import json
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import ExitStack

import anyio
import httpx2
import pytest

from headrace.pipeline.cli.serving import STAGES
from headrace.pipeline.client import Client, NoCluster
from headrace.pipeline.supervisor.nats_server import find_server
from support import ROOT, SMOL
from support.broker import any_port, docker_answers
from support.cluster import Cluster
from support.compose import (
    LocalCompose,
    compose_command,
    copy_image_files,
    is_healthy,
    outside_environment,
    services,
    wait_healthy,
)
from support.http import CHAT, asking
from support.installed import in_the_background
from support.wire import wire_to

JOINING = "examples/join/compose.yaml"
PASSWORDS = {"STAGE_PASSWORD": "s1", "ALICE_PASSWORD": "a1", "BOB_PASSWORD": "b1"}


async def assert_serves(http_port, nats_port, model):
    body = asking("Is water wet?", structured_outputs={"choice": ["yes", "no"]})
    async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{http_port}", timeout=120, trust_env=False) as http:
        assert (await http.get("/health")).status_code == 200
        assert (await http.post(CHAT, json=body)).json()["choices"][0]["message"]["content"] in ("yes", "no")
    async with Client(f"nats://127.0.0.1:{nats_port}", prefix="llm") as client:
        status = await client.status()
    assert status.model == model
    assert Counter(worker.stage for worker in status.workers) == Counter([*STAGES, "decode"])


@pytest.fixture
def project(tmp_path):
    """What an image is built from, away from any .env in the checkout."""
    folder = tmp_path / "project"
    folder.mkdir()
    copy_image_files(folder, ".dockerignore", "Dockerfile", "compose.yaml", "compose.gpu.yaml", "compose.shared.yaml")
    return folder


@pytest.mark.timeout(3600)
async def test_compose_serves_in_containers_with_two_decode_workers(project):
    if not docker_answers():
        pytest.skip("no Docker engine answers")
    if compose_command() != ["docker", "compose"]:
        pytest.skip("testcontainers needs Docker's compose plugin")
    from testcontainers.compose import DockerCompose

    http_port, nats_port = any_port(), any_port()
    variables = f"COMPOSE_PROJECT_NAME=headrace-test-{http_port}\nHEADRACE_PORT={http_port}\n"
    (project / ".env").write_text(f"{variables}HEADRACE_NATS_PORT={nats_port}\n")
    (project / "two.yaml").write_text("services: {decode: {scale: 2}}")
    compose = DockerCompose(project, compose_file_name=["compose.yaml", "two.yaml"], build=True, wait=True)
    try:
        compose.start()
        await assert_serves(http_port, nats_port, SMOL)
        assert compose.exec_in_container(["id", "-u"], "gateway")[0].strip() == "10001"
    finally:
        compose.stop()


async def test_the_services_own_commands_serve_with_two_decode_workers(tiny_model, tmp_path):
    if not (shutil.which("curl") and shutil.which("wget")):
        pytest.skip("the health checks need curl and wget")
    with LocalCompose(tmp_path, HEADRACE_MODEL=tiny_model) as compose:
        broker = compose.start("nats")
        wait_healthy(broker)
        names = [name for name, service in compose.services.items() if name != "nats" and "profiles" not in service]
        second_decode, stages = compose.start("decode"), {name: compose.start(name) for name in names}
        assert not is_healthy(second_decode)
        for process in (second_decode, *stages.values()):
            wait_healthy(process)
        await assert_serves(*stages["gateway"].published, *broker.published, str(tiny_model))
        assert compose.start("init").wait() == 0
    assert (tmp_path / "jetstream").is_dir()


def test_compose_accepts_the_file_and_its_gpu_override(project):
    if (command := compose_command()) is None:
        pytest.skip("neither `docker compose` nor `docker-compose` is installed")

    def config(*options):
        reading = [*command, *options, "config", "--format", "json"]
        return json.loads(subprocess.check_output(reading, cwd=project, env=outside_environment()))["services"]

    assert config()["decode"]["environment"] == services()["decode"]["environment"]
    (project / ".env").write_text("HEADRACE_MODEL=another/model\nHEADRACE_THREADS=3\nHEADRACE_PORT=80\n")
    read = config("-f", "compose.yaml", "-f", "compose.gpu.yaml")
    for stage in STAGES:
        settings = read[stage]["environment"]
        assert (settings["HEADRACE_MODEL"], settings["HEADRACE_THREADS"]) == ("another/model", "3")
        assert settings.get("HEADRACE_DEVICE") == ("cuda" if stage == "decode" else None)
    (port,) = read["gateway"]["ports"]
    assert (port["published"], port["target"]) == ("80", int(read["gateway"]["environment"]["HEADRACE_PORT"]))
    assert read["decode"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def test_compose_accepts_the_shared_broker_the_monitoring_and_another_teams_project(project):
    if (command := compose_command()) is None:
        pytest.skip("neither `docker compose` nor `docker-compose` is installed")

    def config(*options, **variables):
        reading, environment = [*command, *options, "config", "--format", "json"], outside_environment() | variables
        return subprocess.run(reading, cwd=project, env=environment, capture_output=True, text=True)

    files = ("-f", "compose.yaml", "-f", "compose.shared.yaml", "--profile", "*")
    assert "_PASSWORD" in config(*files).stderr
    ours = json.loads(config(*files, METRICS_KEY="k", **PASSWORDS).stdout)
    theirs = json.loads(config("-f", ROOT / JOINING, **PASSWORDS).stdout)
    assert theirs["networks"]["headrace"] | {"ipam": {}} == {
        "name": ours["networks"]["shared"]["name"],
        "external": True,
        "ipam": {},
    }
    assert [name for name, service in ours["services"].items() if "shared" in service["networks"]] == ["nats"]
    for name in (*STAGES, "init"):
        assert ours["services"][name]["environment"]["HEADRACE_NATS_URL"] == "nats://stage:s1@nats:4222"
    assert "--http_port" not in ours["services"]["nats"]["command"]
    assert ours["configs"]["metrics_key"]["content"] == "k"
    assert int(ours["services"]["decode"]["shm_size"]) >= 2**30


async def test_another_teams_service_publishes_with_its_own_credentials_and_no_others(tiny_model, tmp_path):
    shared, (joiner,) = services("compose.shared.yaml", **PASSWORDS), services(JOINING, **PASSWORDS).values()
    (alias,), (mount,), port = shared["nats"]["networks"]["shared"]["aliases"], shared["nats"]["volumes"], any_port()
    source, target, _ = mount.split(":")
    places = {target: ROOT / source, "/data": tmp_path, "0.0.0.0": "127.0.0.1", "4222": port}
    command = [find_server(), *(str(places.get(word, word)) for word in shared["nats"]["command"])]

    def local(service, host):
        return service["environment"]["HEADRACE_NATS_URL"].replace(f"@{host}:4222", f"@127.0.0.1:{port}")

    async def publish():
        environment = outside_environment() | joiner["environment"] | {"HEADRACE_NATS_URL": local(joiner, alias)}
        script = ROOT / "examples" / "publisher.py"
        return await anyio.run_process([sys.executable, script], env=environment)

    with ExitStack() as stack:
        stack.enter_context(in_the_background(command, env=shared["nats"]["environment"]))
        cluster = stack.enter_context(Cluster(local(shared["decode"], "nats"), tiny_model, prefix="llm"))
        cluster.start_all("admission", "decode", "detokenize")
        id = (await publish()).stdout.decode().strip()
        async with wire_to(cluster) as wire:
            assert (await wire.answer(id, joiner["environment"]["HEADRACE_TENANT"])).ending["type"] == "done"
        with pytest.raises(NoCluster, match=r"(?i)credentials|authoriz"):
            async with Client(f"nats://127.0.0.1:{port}"):
                pass


def test_ports_are_on_loopback_and_nothing_keeps_a_stage_from_being_scaled():
    ports = {name: service["ports"] for name, service in services().items() if "ports" in service}
    published = {"nats": 4222, "gateway": 8000, "prometheus": 9090, "grafana": 3000}
    assert ports == {name: [f"127.0.0.1:{port}:{port}"] for name, port in published.items()}
    assert not any("container_name" in service for service in services().values())


def test_an_image_is_given_every_package(project):
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert [name for name in packages if not project.joinpath(*name.split(".")[1:], "__init__.py").exists()] == []
