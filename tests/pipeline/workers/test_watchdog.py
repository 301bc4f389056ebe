import subprocess
import sys
import threading
from types import SimpleNamespace

import anyio
import pytest

from headrace.pipeline.workers import interrupter, watchdog
from headrace.pipeline.workers.base import Worker
from headrace.pipeline.workers.probes import Probes

HANG = """
import anyio, ctypes, time
from headrace.pipeline.workers import watchdog

async def main():
    watchdog.LEAST_TIMEOUT_S, watchdog._TICK_S = 0, 0.02
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watchdog.Watchdog(0.5).serve, None)
        await anyio.sleep(0.1)
        {}

anyio.run(main)
"""


def test_a_stall_counts_neither_idle_time_nor_a_pause_and_ends_with_any_progress(monkeypatch):
    state = SimpleNamespace(now=0, progress=None)
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: state.now))
    stall = watchdog.Stall(lambda: state.progress, 2)

    def after(*gaps):
        for gap in gaps:
            state.now += gap
            stall.check()
        return stall.seconds, stall.is_hang

    assert after(*[0.25] * 20) == (0, False)
    state.progress = 1
    assert after(0.25, 0.25, 3600) == (0.75, False)
    assert after(*[0.25] * 5) == (2, True)
    state.progress = 2
    assert after() == (0, False)


async def test_a_stalled_worker_is_not_ready_and_then_not_live():
    worker = SimpleNamespace(stall=watchdog.Stall(lambda: 1, 60), draining=False, context=SimpleNamespace(name="w"))
    worker.connection = SimpleNamespace(connected=True, closed=anyio.Event())
    worker.alarms = lambda: Worker.alarms(worker)
    worker.stall.check()
    probes, answers = Probes(watchdog.Watchdog(60)), []
    probes.worker = worker
    for worker.stall._seconds in (9, 10, 60):
        answers.append((await anyio.to_thread.run_sync(probes.why_not_ready), bool(probes.why_not_live())))
    stalled = "The worker w has made no progress for {} s.".format
    assert answers == [("", False), (stalled(10), False), (stalled(60), True)]


@pytest.mark.parametrize("hang", ["time.sleep(600)", "ctypes.PyDLL(None).sleep(600)"], ids=["loop", "interpreter"])
def test_a_process_that_hangs_exits_and_says_where(hang):
    done = subprocess.run([sys.executable, "-c", HANG.format(hang)], cwd="/", capture_output=True, timeout=120)
    assert (done.returncode, b"in main" in done.stderr) == (1, True)


def test_blocked_work_is_interrupted_and_slow_work_that_goes_on_is_not(monkeypatch):
    monkeypatch.setattr(interrupter, "_TICK_S", 0.002)
    guard, ticks = interrupter.Interrupter(), []

    def until_many_ticks():
        while len(ticks) < 100:
            threading.Event().wait(0.001)
        return "done"

    with guard.installed():
        assert guard.call(until_many_ticks, lambda: ticks.append(1) or len(ticks)) == "done"
        with pytest.raises(interrupter.Stuck):
            guard.call(threading.Event().wait)
