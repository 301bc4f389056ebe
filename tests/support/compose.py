"""compose.yaml without a Docker engine: Compose's own reading of it, and its services as local processes."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import yaml

from headrace.pipeline.supervisor.nats_server import find_server
from support import ROOT
from support.broker import any_port, wait_until


def compose_command():
    """The plugin or the standalone program, or None."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    return None


def copy_image_files(folder, *others):
    """Copy what .dockerignore admits, and the `others`."""
    admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    for name in (*admitted, *others):
        (folder / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


def outside_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("HEADRACE_", "COMPOSE_"))}


def services(file="compose.yaml", **variables):
    def fill(match):
        return str(variables.get(match[1], match[2]))

    return yaml.safe_load(re.sub(r"\$\{(\w+):[-?]([^}]*)\}", fill, (ROOT / file).read_text()))["services"]


class LocalCompose(ExitStack):
    """Only what a container would provide is replaced: its addresses, its volumes and the program of its image."""

    def __init__(self, folder, **variables):
        super().__init__()
        self.services, self._folder = services(**variables), folder
        self._broker_port = any_port()
        self._volumes = {"streams": folder, "cache": os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"}

    def start(self, name):
        service = self.services[name]
        ports = {"4222": self._broker_port} | {port: any_port() for port in ("8000", "8222", "9090")}
        places = {"//nats:": "//127.0.0.1:", "0.0.0.0": "127.0.0.1"} | ports
        places |= {path: self._volumes[volume] for volume, path in (each.split(":") for each in service["volumes"])}
        pattern = re.compile("|".join(map(re.escape, places)))

        def local(text):
            return pattern.sub(lambda match: str(places[match[0]]), text)

        environment = {
            variable: text if variable == "HEADRACE_MODEL" else local(text)
            for variable, text in service.get("environment", {}).items()
        }
        program = find_server() if "image" in service else Path(sys.executable).with_name("headrace")
        command = [program, *map(local, service["command"])]
        process = self.enter_context(
            subprocess.Popen(command, env=outside_environment() | environment, cwd=self._folder)
        )
        self.callback(process.terminate)
        process.health_check = [local(word) for word in service.get("healthcheck", {}).get("test", [])[1:]]
        process.published = [ports[each.rpartition(":")[2]] for each in service.get("ports", [])]
        return process


def is_healthy(process):
    assert process.poll() is None, f"{process.args} exited"
    without_proxy = {"PATH": os.environ["PATH"]}
    return subprocess.run(process.health_check, capture_output=True, env=without_proxy).returncode == 0


def wait_healthy(process):
    wait_until(lambda: is_healthy(process) or time.sleep(0.2), f"{process.args} to be healthy", seconds=180)
