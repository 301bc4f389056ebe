"""The deployment's record in the broker: the model, formats and sizes that every stage must agree on.

The first stage to start writes it, and only `headrace init` replaces it. Each other write is a compare-and-set, so
when stages with different settings race, one is recorded and the others exit. The gateway only reads it.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from ...schemas.base import FORMAT_VERSION, Record
from ...schemas.errors import SetupError
from ...schemas.status import Deployment, Weights
from ..broker.layout import Streams
from ..broker.stream import Conflict, Stored
from ..startup import Startup
from .settings import Settings, flag

log = logging.getLogger(__name__)

_LABELS = {"tokenizer": "the tokenizer", "format": "the definition of the reasoning and tool formats"}
_WEIGHT_LABELS = {"format": "the weights' format", "revision": "the weights' revision"}
_SIZES = {"data_parallel_size", "tensor_parallel_size"}
_RECORD_GONE = "the deployment's record is gone from the broker; run `headrace init`"


class DeploymentRecord(Deployment):
    max_model_len: int | None = None
    """For the gateway to report. Stages need not agree on it, and a record from release 1 lacks it."""


class StageView:
    """The deployment as a stage knows it: from its own flags and model files, which must match the record."""

    def __init__(self, streams: Streams, startup: Startup) -> None:
        self._streams, self._startup = streams, startup
        self.current, self.topology = _record_for(startup), startup.topology

    async def join(self) -> None:
        await join(self._streams, self._startup)

    async def check(self, weights: Weights | None) -> None:
        await hold_to_record(self._streams, self._startup, weights)


class GatewayView:
    """The deployment as the gateway knows it: from the record, or from its own flags until a stage has written one."""

    def __init__(self, streams: Streams, startup: Startup) -> None:
        self._streams, self._settings, self._own_topology = streams, startup.settings, startup.topology
        self.record: DeploymentRecord | None = None
        self.topology = startup.topology
        self.current = DeploymentRecord(
            model=self._settings.model_name,
            tokenizer="",
            format="",
            **self._settings.model_dump(include={"reasoning_parser", "tool_call_parser", "max_model_len"}),
            **{name: getattr(self.topology, name) for name in _SIZES},
        )
        given = {"model" if name == "served_model_name" else name for name in self._settings.model_fields_set}
        self._given = self.current.model_dump(include=given & {"model", *_SIZES})

    @property
    def known_model(self) -> str | None:
        """None while neither the record nor a flag names the model."""
        return self.current.model if self.record or "model" in self._given else None

    async def join(self) -> None:
        await _create_streams(self._streams, self._settings)
        await self.check()

    async def check(self, weights: Weights | None = None) -> None:
        """Read the record again. Raises `SetupError` if it contradicts a flag that the operator gave."""
        stored = await self._streams.deployment.last(_subject(self._streams))
        if stored is None:
            if self.record:
                raise SetupError(_RECORD_GONE)
            return
        fields: dict[str, Any] = dict.fromkeys(Deployment.model_fields) | self._given
        ours = Deployment.model_construct(**fields)
        if difference := contradiction(stored.data, ours):
            raise SetupError(difference)
        if (record := DeploymentRecord.model_validate_json(stored.data)) != self.record:
            self.record = self.current = record
            self.topology = replace(self._own_topology, **record.model_dump(include=_SIZES))
            self.learn_max_model_len(record.max_model_len)

    def learn_max_model_len(self, length: int | None) -> None:
        """The gateway's own --max-model-len wins over what the record or a stage says."""
        if length := self._settings.max_model_len or length:
            self.current = self.current.model_copy(update={"max_model_len": length})


def _record_for(startup: Startup, weights: Weights | None = None) -> DeploymentRecord:
    length = startup.settings.max_model_len or startup.checkpoint.context_length
    return DeploymentRecord(**dict(startup.deployment) | {"weights": weights, "max_model_len": length})


async def initialize(streams: Streams, startup: Startup) -> None:
    """Create or update the streams, and replace the record."""
    weights = startup.describe_weights()
    if "dtype" not in startup.settings.model_fields_set:  # Operators often give --dtype to decode workers only.
        weights = weights.model_copy(update={"dtype": None})
    await streams.create(startup.settings.storage, replace=True)
    await streams.deployment.add(_subject(streams), _record_for(startup, weights).encode())


async def join(streams: Streams, startup: Startup) -> None:
    """Create the streams and the record if they are missing. Raises `SetupError` if the record contradicts us."""
    await _create_streams(streams, startup.settings)
    with suppress(Conflict):
        await streams.deployment.append(_subject(streams), _record_for(startup).encode(), after=0)
    await check_record(streams, startup)


async def _create_streams(streams: Streams, settings: Settings) -> None:
    """Streams that exist keep their settings, with a warning for each flag that asks for something else."""
    await streams.create(settings.storage, replace=False)
    kept = {
        "events_retention": (await streams.retention_s("out"), "s"),
        "results_retention": (await streams.retention_s("results"), "s"),
        "replicas": ((await streams.out.info())["config"]["num_replicas"], ""),
    }
    for name, (value, unit) in kept.items():
        if name in settings.model_fields_set and abs(getattr(settings, name) - value) > 0.001:
            log.warning("%s stays at the broker's %g%s; `headrace init` changes it", flag(name), value, unit)
    if kept["replicas"][0] > 1 and (version := streams.connection.server_version).startswith("2.9."):
        log.warning("replicas on nats-server %s can come to disagree, and requests then fail; upgrade it", version)


async def check_record(streams: Streams, startup: Startup, weights: Weights | None = None) -> Stored:
    """Raises `SetupError` if the record contradicts this stage. Weights are compared only if they are passed."""
    stored = await streams.deployment.last(_subject(streams))
    if stored is None:
        raise SetupError(_RECORD_GONE)
    ours = startup.deployment
    with suppress(ValidationError):  # `contradiction` explains a record that can't be read.
        recorded = DeploymentRecord.model_validate_json(stored.data)
        if recorded.max_model_len is None:  # Release 1 wrote this record.
            ours = startup.as_release_1_recorded(recorded)
    if difference := contradiction(stored.data, ours.model_copy(update={"weights": weights})):
        raise SetupError(difference)
    return stored


async def hold_to_record(streams: Streams, startup: Startup, weights: Weights | None) -> None:
    """Check the record, and add the fields of `weights` that it lacks."""
    while True:
        stored = await check_record(streams, startup, weights)
        if weights is None or (filled := with_weights(stored.data, weights)) is None:
            return
        with suppress(Conflict):
            await streams.deployment.append(_subject(streams), filled, after=stored.seq)
            return


async def recorded_weights(streams: Streams) -> Weights | None:
    stored = await streams.deployment.last(_subject(streams))
    try:
        return Deployment.model_validate_json(stored.data).weights if stored else None
    except ValidationError:
        return None  # The next check of the record stops this stage, and says why.


def with_weights(record: bytes, weights: Weights) -> bytes | None:
    """The record with those fields added, or None if it has them all. Editing the JSON keeps a newer writer's."""
    fields = json.loads(record)
    recorded = {name: value for name, value in (fields.get("weights") or {}).items() if value is not None}
    filled = weights.model_dump(exclude_none=True) | recorded
    return None if filled == recorded else json.dumps(fields | {"weights": filled}, separators=(",", ":")).encode()


def _subject(streams: Streams) -> str:
    """The stream listens on a wildcard, because a tenant could have a replay delivered to a literal subject."""
    return streams.deployment.subject("record")


def contradiction(record: bytes, ours: Deployment) -> str | None:
    try:
        # Read the version first, because a newer format may have other fields.
        if (version := Record.model_validate_json(record).v) > FORMAT_VERSION:
            return f"the deployment is in format {version}, and this Headrace reads up to {FORMAT_VERSION}; upgrade it"
        recorded = Deployment.model_validate_json(record)
    except ValidationError:
        return "the deployment's record in the broker cannot be read; replace it by running `headrace init`"
    for label, mine, theirs in _comparisons(ours, recorded):
        if mine is not None and theirs is not None and mine != theirs:
            return (
                f"{label} is {mine} here but {theirs} in the deployment's record; "
                "match the record, use another --prefix, or replace it by running `headrace init` with these flags"
            )
    return None


def _comparisons(ours: Deployment, recorded: Deployment) -> Iterator[tuple[str, object, object]]:
    for name in Deployment.model_fields:
        if name not in ("v", "weights"):
            yield _LABELS.get(name, flag(name)), getattr(ours, name), getattr(recorded, name)
    if ours.weights and recorded.weights:
        for name in reversed(Weights.model_fields):  # A differing revision is the least helpful message.
            yield _WEIGHT_LABELS.get(name, flag(name)), getattr(ours.weights, name), getattr(recorded.weights, name)
