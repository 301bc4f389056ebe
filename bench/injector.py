"""The faults of `chaos.py`: to a stage, to its link, or to a broker."""

import json
import signal
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import _paths  # noqa: F401
import anyio
import nats.errors

from support.cluster import STAGES, Stage
from support.proxy import Relay, relay_to
from support.wire import eventually, wire_to

# How often each kind of fault is drawn, in proportion.
ON_ONE_BROKER = {"kill": 6, "freeze": 6, "cut": 3, "term": 2, "broker": 2}
ON_A_CLUSTER = ON_ONE_BROKER | {"silence": 3, "hang": 2, "leader": 2, "disk": 1}
_OF_A_BROKER = ("broker", "leader", "disk")
# A stage takes up to 15 s to give up a silent link, and the longer silences outlast that.
_SILENCE_FACTOR = 4
_HANG_LIMIT_S = 30


@dataclass
class Replica:
    """One process of a stage, and its successors. It has a relay to each broker."""

    name: str
    relays: list[Relay]
    stage: Stage | None = None
    under_fault: bool = False


class FaultInjector:
    """Runs two replicas of each stage. At most one broker is harmed at a time."""

    def __init__(self, brokers, cluster, prepare):
        self._brokers, self._cluster, self._prepare = brokers, cluster, prepare
        self._replicas, self._one_broker_fault = [], anyio.Lock()
        self.injected, self._deaths = Counter(), []

    async def start_stages(self, stack):
        for name in STAGES * 2:
            relays = [await stack.enter_async_context(relay_to(broker.url)) for broker in self._brokers]
            self._replicas.append(Replica(name, relays))
            await self._start(self._replicas[-1])

    async def inject(self, kind, replica_number, seconds):
        if kind in _OF_A_BROKER:
            self.injected[kind] += 1
            async with self._one_broker_fault:
                await self._harm_broker(kind, replica_number, seconds)
            return
        among = [each for each in self._replicas if kind != "hang" or each.name == "decode"]
        replica = among[replica_number % len(among)]
        while replica.under_fault:  # noqa: ASYNC110
            await anyio.sleep(0.1)
        replica.under_fault = True
        self.injected[f"{kind} {replica.name}"] += 1
        try:
            if not replica.stage.alive:
                self._deaths.append(replica.stage.cause_of_exit())
                await self._start(replica)
            await self._harm_stage(kind, replica, seconds)
        finally:
            replica.under_fault = False

    def deaths(self):
        """Why stages have died by themselves, or have failed to drain."""
        return self._deaths + [replica.stage.cause_of_exit() for replica in self._replicas if not replica.stage.alive]

    async def _harm_stage(self, kind, replica, seconds):
        if kind in ("cut", "silence"):
            for relay in replica.relays:
                if kind == "cut":
                    relay.cut()
                elif relay.is_in_use:
                    relay.silence()
            await anyio.sleep(seconds if kind == "cut" else _SILENCE_FACTOR * seconds)
            for relay in replica.relays:
                relay.mend()
        elif kind == "freeze":
            replica.stage.send(signal.SIGSTOP)
            await anyio.sleep(seconds)
            replica.stage.send(signal.SIGCONT)
        else:
            if kind == "hang":
                await self._hang(replica.stage)
            else:
                replica.stage.send(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            status = await anyio.to_thread.run_sync(replica.stage.wait)
            if kind == "term" and status != 0:
                self._deaths.append(f"after SIGTERM, {replica.stage.cause_of_exit()}")
                replica.stage.kill()
            await self._start(replica)

    async def _hang(self, stage):
        (self._cluster.settings["data_dir"] / f"hang-{stage.pid}").touch()
        with anyio.move_on_after(_HANG_LIMIT_S):
            while stage.alive:  # noqa: ASYNC110
                await anyio.sleep(0.1)
            return
        self.injected["hang without an exit"] += 1  # An engine that gets no more requests takes no step to hang in.
        stage.kill()

    async def _harm_broker(self, kind, number, seconds):
        if kind != "broker":
            leader = await eventually(self._leader_of_the_logs, "the request logs to have a leader")
            number = int(leader.removeprefix("node"))
        broker = self._brokers[number % len(self._brokers)]
        if kind == "disk":
            with broker.full_disk():
                await anyio.sleep(seconds)
        broker.kill()  # After a full disk, this is the restart that the alarm asks for.
        await anyio.sleep(seconds / 4)
        await anyio.to_thread.run_sync(broker.start)
        if len(self._brokers) > 1:
            await eventually(self._replicas_are_current, "the broker to catch up")

    async def _leader_of_the_logs(self):
        return (await self._placements("TOKENS"))[0].get("leader")

    async def _replicas_are_current(self):
        await anyio.sleep(0.5)
        placements = await self._placements("REQUESTS", "WORK", "JOBS", "TOKENS", "OUT", "RESULTS")
        return all(each.get("leader") and all(peer["current"] for peer in each["replicas"]) for each in placements)

    async def _placements(self, *streams):
        async with wire_to(self._cluster) as wire:
            with suppress(nats.errors.Error):
                subjects = [f"$JS.API.STREAM.INFO.{wire.prefix.upper()}_{stream}" for stream in streams]
                answers = [await wire.client.request(subject, timeout=2) for subject in subjects]
                return [json.loads(answer.data).get("cluster", {}) for answer in answers]
        return [{}]

    async def _start(self, replica):
        url = ",".join(relay.url for relay in replica.relays)
        replica.stage = self._cluster.launch(replica.name, nats_url=url, prepare=self._prepare)
        await anyio.to_thread.run_sync(replica.stage.wait_ready)
