"""Shows how far a long command has got, and counts its answers truthfully."""

from collections.abc import Callable, Mapping

import anyio

from .session import note

_REDRAW_S = 0.25
_LOG_LINE_S = 30.0


def kinds_of(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts.get(kind, 0)} {kind}" for kind in ("whole", "shortened", "cut", "failed"))


async def show_progress(total: int, counts: Mapping[str, int], tally: Callable[[], str]) -> None:
    """A bar on a terminal, and an occasional line in a log. `counts` changes as the command works."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

    console = Console(stderr=True)
    while not console.is_terminal:
        await anyio.sleep(_LOG_LINE_S)
        note(tally())
    columns = (BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        bar = progress.add_task("", total=total, completed=sum(counts.values()))
        while True:
            progress.update(bar, completed=sum(counts.values()), description=kinds_of(counts))
            progress.refresh()
            await anyio.sleep(_REDRAW_S)
