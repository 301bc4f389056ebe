"""The deployment's record in the broker: written by the first stage or by `headrace init`, and obeyed by all."""

import logging
from contextlib import suppress

from ..schemas.base import FORMAT_VERSION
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
    await streams.deployment.add(streams.link.subjects.of("deployment"), startup.deployment.encode())


async def join(streams: Streams, startup: Startup) -> None:
    """Create what nobody has created yet, change nothing, and refuse to go on against the record."""
    settings = startup.settings
    await streams.create(settings.storage, replace=False)
    with suppress(Conflict):
        await streams.deployment.append(streams.link.subjects.of("deployment"), startup.deployment.encode(), after=0)
    await check_record(streams, startup)
    kept = {
        "events_retention": await streams.retention_s("out"),
        "results_retention": await streams.retention_s("results"),
    }
    for name, seconds in kept.items():
        if name in settings.model_fields_set and abs(getattr(settings, name) - seconds) > 0.001:
            log.warning("%s stays at the broker's %gs; `headrace init` changes it", flag(name), seconds)


async def check_record(streams: Streams, startup: Startup) -> None:
    stored = await streams.deployment.last(streams.link.subjects.of("deployment"))
    if stored is None:
        raise SetupError("the deployment's record is gone from the broker; run `headrace init`")
    if difference := contradiction(Deployment.model_validate_json(stored.data), startup.deployment):
        raise SetupError(difference)


def contradiction(recorded: Deployment, ours: Deployment) -> str | None:
    if recorded.v > FORMAT_VERSION:
        return f"the deployment is in format {recorded.v}, and this Headrace reads up to {FORMAT_VERSION}; upgrade it"
    for name in Deployment.model_fields:
        if name != "v" and (theirs := getattr(recorded, name)) != (mine := getattr(ours, name)):
            return (
                f"{_CALLED.get(name, flag(name))} is {mine} here but {theirs} in the deployment's record; "
                "match the record, use another --prefix, or replace it by running `headrace init` with these flags"
            )
    return None
