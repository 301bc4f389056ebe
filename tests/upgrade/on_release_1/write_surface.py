"""Writes surface.json: release 1's Python names, commands, variables, metrics, fingerprints and stored fields."""

import headrace
import headrace.parsers
from headrace.pipeline import settings, telemetry
from upgrade import surface
from upgrade.on_release_1 import write_json

# Beside the two packages' exports: what the docs use or name, and what a program needs in order to call that.
DOCUMENTED = [
    "headrace.pipeline.topology:Topology",
    "headrace.stages.decode.engine:Engine",
    "headrace.stages.decode.engine:EngineOptions",
    "headrace.stages.decode.engine:Update",
    "headrace.stages.decode.engine:Totals",
    "headrace.stages.compile.matchers:Matchers",
    "headrace.parsers.dialect:Dialect",
    "headrace.parsers.dialect:resolve_dialect",
    "headrace.schemas.job:Job",
    "headrace.schemas.job:Sampling",
    "headrace.stages.checkpoint:Checkpoint.open",
    "headrace.stages.decode.model:ModelOptions",
    "headrace.stages.decode.model:load_model",
    "headrace.stages.decode.model.backend:Backend",
    "headrace.stages.decode.model.plain_cache:PlainCache",
]
# A program gets these from a client, and never calls their constructors.
HANDLES = ["headrace:Handle", "headrace:SyncHandle"]

if __name__ == "__main__":
    exported = [f"{package.__name__}:{name}" for package in (headrace, headrace.parsers) for name in package.__all__]
    paths = [each for path in exported + DOCUMENTED for each in (path, *surface.members(path))]
    sections = {
        "python": {path: None if path in HANDLES else surface.parameters(path) for path in paths},
        "commands": surface.commands(),
        "variables": surface.variables(settings),
        "metrics": surface.metrics(telemetry),
        "format_fingerprints": surface.format_fingerprints(),
        "record_fields": dict(sorted(surface.record_fields().items())),
    }
    write_json("surface.json", sections)
