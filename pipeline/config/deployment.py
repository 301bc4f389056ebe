"""The deployment's record in the broker: written by the first stage or by `headrace init`, and obeyed by all."""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress

from pydantic import ValidationError

from ...schemas.base import FORMAT_VERSION, Record
from ...schemas.errors import SetupError
from ...schemas.status import Deployment, Weights
from ..broker.layout import Streams
from ..broker.stream import Conflict, Stored
from ..startup import Startup
from .settings import flag

log = logging.getLogger(__name__)

_CALLED = {"tokenizer": "the tokenizer", "format": "the definition of the reasoning and tool formats"}
_WEIGHTS_CALLED = {"format": "the weights' format", "revision": "the weights' revision"}


async def initialize(streams: Streams, startup: Startup) -> None:
    """Create or update the streams, and replace the record."""
    weights = startup.describe_weights()
    if "dtype" not in startup.settings.model_fields_set:  # Many give it to their decode workers alone.
        weights = weights.model_copy(update={"dtype": None})
    await streams.create(startup.settings.storage, replace=True)
    await streams.deployment.add(_subject(streams), startup.deployment.model_copy(update={"weights": weights}).encode())


async def join(streams: Streams, startup: Startup) -> None:
    """Create what nobody has created yet, change nothing, and refuse to go on against the record."""
    settings = startup.settings
    await streams.create(settings.storage, replace=False)
    with suppress(Conflict):
        await streams.deployment.append(_subject(streams), startup.deployment.encode(), after=0)
    await check_record(streams, startup)
    kept = {
        "events_retention": (await streams.retention_s("out"), "s"),
        "results_retention": (await streams.retention_s("results"), "s"),
        "replicas": ((await streams.out.info())["config"]["num_replicas"], ""),
    }
    for name, (value, unit) in kept.items():
        if name in settings.model_fields_set and abs(getattr(settings, name) - value) > 0.001:
            log.warning("%s stays at the broker's %g%s; `headrace init` changes it", flag(name), value, unit)


async def check_record(streams: Streams, startup: Startup, weights: Weights | None = None) -> Stored:
    """Only a stage that gives its weights is held to the record's."""
    stored = await streams.deployment.last(_subject(streams))
    if stored is None:
        raise SetupError("the deployment's record is gone from the broker; run `headrace init`")
    if difference := contradiction(stored.data, startup.deployment.model_copy(update={"weights": weights})):
        raise SetupError(difference)
    return stored


async def hold_to_record(streams: Streams, startup: Startup, weights: Weights | None) -> None:
    """Check the record, and fill in what it leaves open of the weights. Of unlike workers that race, one wins."""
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
    """None if there is nothing to add. It works on the JSON itself, so that a newer writer's fields survive."""
    fields = json.loads(record)
    recorded = {name: value for name, value in (fields.get("weights") or {}).items() if value is not None}
    filled = weights.model_dump(exclude_none=True) | recorded
    return None if filled == recorded else json.dumps(fields | {"weights": filled}, separators=(",", ":")).encode()


def _subject(streams: Streams) -> str:
    """The stream listens on a wildcard, because a tenant could have a replay delivered to a literal subject."""
    return streams.connection.subjects.of("deployment", "record")


def contradiction(record: bytes, ours: Deployment) -> str | None:
    try:
        # The version first, as a newer format may have other fields.
        if (version := Record.model_validate_json(record).v) > FORMAT_VERSION:
            return f"the deployment is in format {version}, and this Headrace reads up to {FORMAT_VERSION}; upgrade it"
        recorded = Deployment.model_validate_json(record)
    except ValidationError:
        return "the deployment's record in the broker cannot be read; replace it by running `headrace init`"
    for called, mine, theirs in _comparisons(ours, recorded):
        if mine is not None and theirs is not None and mine != theirs:
            return (
                f"{called} is {mine} here but {theirs} in the deployment's record; "
                "match the record, use another --prefix, or replace it by running `headrace init` with these flags"
            )
    return None


def _comparisons(ours: Deployment, recorded: Deployment) -> Iterator[tuple[str, object, object]]:
    for name in Deployment.model_fields:
        if name not in ("v", "weights"):
            yield _CALLED.get(name, flag(name)), getattr(ours, name), getattr(recorded, name)
    if ours.weights and recorded.weights:
        for name in reversed(Weights.model_fields):  # The revision last, as it says the least.
            yield _WEIGHTS_CALLED.get(name, flag(name)), getattr(ours.weights, name), getattr(recorded.weights, name)
