"""The deployment's record in the broker: written by the first stage or by `headrace init`, and obeyed by all."""

import logging
from contextlib import suppress

from pydantic import ValidationError

from ..schemas.base import FORMAT_VERSION, Record
from ..schemas.errors import SetupError
from ..schemas.status import Deployment
from .broker.layout import Streams
from .broker.stream import Conflict
from .settings import flag
from .startup import Startup

log = logging.getLogger(__name__)

_CALLED = {"tokenizer": "the tokenizer", "format": "the definition of the reasoning and tool formats"}


async def initialize(streams: Streams, startup: Startup) -> None:
    """Create or update the streams, and replace the record."""
    await streams.create(startup.settings.storage, replace=True)
    await streams.deployment.add(_subject(streams), startup.deployment.encode())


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


async def check_record(streams: Streams, startup: Startup) -> None:
    stored = await streams.deployment.last(_subject(streams))
    if stored is None:
        raise SetupError("the deployment's record is gone from the broker; run `headrace init`")
    if difference := contradiction(stored.data, startup.deployment):
        raise SetupError(difference)


def _subject(streams: Streams) -> str:
    """The stream listens on a wildcard, because a tenant could have a replay delivered to a literal subject."""
    return streams.link.subjects.of("deployment", "record")


def contradiction(record: bytes, ours: Deployment) -> str | None:
    try:
        # The version first, as a newer format may have other fields.
        if (version := Record.model_validate_json(record).v) > FORMAT_VERSION:
            return f"the deployment is in format {version}, and this Headrace reads up to {FORMAT_VERSION}; upgrade it"
        recorded = Deployment.model_validate_json(record)
    except ValidationError:
        return "the deployment's record in the broker cannot be read; replace it by running `headrace init`"
    for name in Deployment.model_fields:
        if name != "v" and (theirs := getattr(recorded, name)) != (mine := getattr(ours, name)):
            return (
                f"{_CALLED.get(name, flag(name))} is {mine} here but {theirs} in the deployment's record; "
                "match the record, use another --prefix, or replace it by running `headrace init` with these flags"
            )
    return None
