"""Real brokers: a container where a Docker engine answers, and a private nats-server that tests may harm."""

import itertools
import json
import os
import random
import resource
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from headrace.pipeline.supervisor.nats_server import find_server
from headrace.pipeline.supervisor.process import free_port
from headrace.schemas.errors import SetupError

IMAGE = "nats:2.11-alpine"
# Every test has streams of its own, and the broker reserves each one's limit.
CONFIG = {"jetstream": {"max_file_store": 2**50}}
# The system gives out ports from 32768 up, and could give one of those away between its choice and its use. So each of
# pytest's workers takes ports in turn from a block of its own below that. Runs side by side start at different places.
_BLOCK = 2000
_FIRST_PORT = 12_000 + _BLOCK * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9").removeprefix("gw")) % 10)
_turns = itertools.count(random.SystemRandom().randrange(_BLOCK))


def any_port():
    """A free port that no other test is about to use."""
    for turn in itertools.islice(_turns, _BLOCK):
        with suppress(SetupError):
            return free_port("127.0.0.1", _FIRST_PORT + turn % _BLOCK, "")
    raise AssertionError(f"none of the {_BLOCK} ports from {_FIRST_PORT} is free")


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def accepts(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


class Broker:
    """`config` is added to the server's configuration, as a dict or as its own text."""

    def __init__(self, folder, config=None):
        self.folder, self.port = Path(folder), any_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.folder.mkdir(parents=True, exist_ok=True)
        own = {"listen": f"127.0.0.1:{self.port}", "jetstream": CONFIG["jetstream"] | {"store_dir": str(folder)}}
        lines = [
            f"{name}: {json.dumps(value)}"
            for name, value in (own | (config if isinstance(config, dict) else {})).items()
        ]
        (self.folder / "nats.conf").write_text("\n".join([*lines, config if isinstance(config, str) else ""]))
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with (self.folder / "nats.log").open("a") as log:
            self.process = subprocess.Popen([find_server(), "-c", self.folder / "nats.conf"], stderr=log)
        wait_until(lambda: self.process.poll() is not None or accepts(self.port), "the broker")
        assert self.process.poll() is None, (self.folder / "nats.log").read_text()

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    @contextmanager
    def full_disk(self):
        """Every write of the server to a file fails meanwhile. It needs Linux."""
        before = resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (0, before[1]))
        try:
            yield
        finally:
            if self.process.poll() is None:
                resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, before)


def docker_answers():
    import docker

    try:
        return docker.from_env(timeout=3).ping()
    except (docker.errors.DockerException, OSError):
        return False


@contextmanager
def shared_broker(folder):
    """Yields the URL of a broker that tests share, each under its own prefix."""
    if not docker_answers():
        with Broker(folder) as broker:
            yield broker.url
        return
    from testcontainers.core.container import DockerContainer
    from testcontainers.core.wait_strategies import LogMessageWaitStrategy

    config = Path(folder) / "nats.conf"
    config.write_text(json.dumps(CONFIG))
    container = DockerContainer(IMAGE).with_exposed_ports(4222).with_volume_mapping(str(config), "/etc/nats.conf")
    with container.with_command("-c /etc/nats.conf").waiting_for(LogMessageWaitStrategy("Server is ready")):
        yield f"nats://{container.get_container_host_ip()}:{container.get_exposed_port(4222)}"


@contextmanager
def broker_cluster(folder, size=3, **options):
    """Yields the nodes once JetStream has a leader. `options` go in each one's `cluster` block."""
    ports = [any_port() for _ in range(size)]
    routes = [f"nats://127.0.0.1:{port}" for port in ports]
    with ExitStack() as stack:
        nodes = []
        for number, port in enumerate(ports):
            peers = {"name": "test", "listen": f"127.0.0.1:{port}", "routes": routes} | options
            config = {"server_name": f"node{number}", "cluster": peers}
            nodes.append(stack.enter_context(Broker(Path(folder) / f"node{number}", config)))

        def has_leader():
            return any("metadata leader" in (node.folder / "nats.log").read_text() for node in nodes)

        wait_until(has_leader, "a JetStream leader")
        yield nodes
