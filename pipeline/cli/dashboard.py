"""Draws the deployment's status as tables."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ...schemas.status import Status, Weights, WorkerStatus
from .common import printable

_PIPE_WIDTH = 160
_DROPPED = {
    "request": "requests with an illegal tenant or id",
    "cancel": "cancels with an illegal tenant or id",
    "reused_id": "requests whose id was used for another body",
}


@contextmanager
def dashboard(*, live: bool) -> Iterator[Callable[[Status], None]]:
    """Yields a function that draws a status. With `live`, on a terminal, each replaces the last."""
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    if live and console.is_terminal:
        with Live(console=console, auto_refresh=False) as screen:
            yield lambda status: screen.update(_view(status), refresh=True)
    else:
        yield lambda status: console.print(_view(status))


def _view(status: Status) -> Group:
    topology = status.topology
    rate = sum(worker.load.tokens_per_s for worker in status.workers if worker.load)
    findings = dict.fromkeys(line for worker in status.workers for line in worker.template or ())
    template = "".join(f"chat template: {line}\n" for line in findings)
    summary = (
        f"{status.model}: {rate:,.0f} tokens/s\n"
        f"{_weights_line(status.weights)}"
        f"context {status.max_model_len:,}, reasoning parser {status.reasoning_parser}, "
        f"tool-call parser {status.tool_call_parser}\n"
        f"{template}"
        f"world size {topology.world_size} (data {topology.data_parallel_size}, tensor {topology.tensor_parallel_size})"
    )
    stages = [worker.stage for worker in status.workers]
    queues = [
        (stage, str(stages.count(stage) or "none running"), f"{status.queues.get(stage, 0):,}")
        for stage in dict.fromkeys([*status.queues, *stages])
    ]
    workers = ("worker", "host:pid", "rank", "held", "running", "waiting", "KV use", "tokens/s")
    storage = [
        (name, decimal(use.bytes), decimal(use.max_bytes) if use.max_bytes > 0 else "none", _full_in(use.fills_in_s))
        for name, use in status.storage.items()
    ]
    return Group(
        Text(printable("\n".join([summary, *_health_lines(status)]))),
        _table(("stage", "workers", "requests"), queues),
        _table(workers, [_worker_row(worker) for worker in status.workers]),
        _table(("stream", "stored", "limit", "full in"), storage),
    )


def _full_in(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return str(timedelta(seconds=round(seconds))) if seconds else "now"


def _health_lines(status: Status) -> Iterator[str]:
    if status.healthy is not None:
        yield "healthy" if status.healthy else "NOT HEALTHY: a new request would not be served"
    for alarm in status.alarms:
        yield f"{'alarm' if alarm.blocking else 'warning'} {alarm.name}: {alarm.message}"
    dropped = sum((Counter(worker.dropped) for worker in status.workers), Counter[str]())
    for kind, what in _DROPPED.items():
        if dropped[kind]:
            yield f"dropped {what}: {dropped[kind]:,}; the stages' logs name them"


def _weights_line(weights: Weights | None) -> str:
    known = weights.model_dump(exclude_none=True) if weights else {}
    listed = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in known.items())
    return f"weights: {listed}\n" if known else ""


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    rank = "" if worker.rank is None else str(worker.rank)
    row = (worker.worker, f"{worker.host}:{worker.pid}", rank, str(worker.requests))
    if (load := worker.load) is None:
        return row
    kv_use = load.kv_pages_used / (load.kv_pages_total or 1)
    return *row, str(load.running), str(load.waiting), f"{kv_use:.1%}", f"{load.tokens_per_s:,.0f}"


def _table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> Padding:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return Padding(table, (1, 0, 0, 0), expand=False)
