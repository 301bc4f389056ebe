"""Starts Headrace or a peer on loopback, and stops it again."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx2
import psutil
from workloads import MODEL

from headrace.pipeline.supervisor.process import free_port

HOST = "127.0.0.1"
CORES = psutil.cpu_count(logical=False)
_PATIENCE_S = 900


@dataclass
class Server:
    url: str
    process: psutil.Process | None = None
    ready_s: float | None = None
    nats_url: str | None = None

    @property
    def processes(self):
        family = [self.process, *self.process.children(recursive=True)]
        return [process for process in family if process.status() != psutil.STATUS_ZOMBIE]

    def memory_bytes(self):
        """Summed PSS, with the KV cache as far as it was written. Where there is no PSS, what is not shared."""
        uses = [process.memory_full_info() for process in self.processes]
        return sum(getattr(use, "pss", use.uss) for use in uses)

    def cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


@contextmanager
def headrace(*flags, model=MODEL):
    port, nats_port = free_port(HOST, 0, ""), free_port(HOST, 0, "")
    command = [sys.executable, "-P", "-m", "headrace", "up", "--model", model, "--device", "cpu", *flags]
    with _running([*command, "--port", port, "--nats-port", nats_port], port, _says_ready) as server:
        server.nats_url = f"nats://{HOST}:{nats_port}"
        yield server


@contextmanager
def llama_cpp(program, gguf, *flags):
    port = free_port(HOST, 0, "")
    command = [program, "-m", gguf, "-np", 16, "-c", 32768, "-t", CORES, "--jinja", "--host", HOST, "--port", port]
    with _running([*command, *flags], port, _is_healthy) as server:
        yield server


@contextmanager
def vllm(program, model, dtype, *flags):
    port = free_port(HOST, 0, "")
    command = [program, "serve", model, "--dtype", dtype, "--max-model-len", 2048, *flags]
    command += ["--host", HOST, "--port", port]
    environment = {
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_CPU_OMP_THREADS_BIND": f"0-{CORES - 1}",
        "VLLM_HOST_IP": HOST,
        "VLLM_NO_USAGE_STATS": "1",
        "PATH": os.path.dirname(program) + os.pathsep + os.environ["PATH"],
    }
    with _running(command, port, _is_healthy, environment) as server:
        yield server


@contextmanager
def elsewhere(url):
    """A server that someone else started."""
    yield Server(url)


@contextmanager
def _running(command, port, is_ready, environment=None):
    url, started = f"http://{HOST}:{port}", time.perf_counter()
    with tempfile.NamedTemporaryFile("ab") as output, open(output.name, errors="replace") as log:
        options = {"stdout": output, "stderr": output, "env": os.environ | (environment or {})}
        process = psutil.Popen(list(map(str, command)), start_new_session=True, **options)
        try:
            while not is_ready(url, log):
                if process.poll() is not None or time.perf_counter() - started > _PATIENCE_S:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield Server(url, process, time.perf_counter() - started)
        finally:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.terminate()
                process.wait(15)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _says_ready(_url, log):
    return any(line.startswith("ready:") for line in log)


def _is_healthy(url, _log):
    with suppress(httpx2.TransportError):
        return httpx2.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False
