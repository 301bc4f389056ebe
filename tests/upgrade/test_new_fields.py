"""Holds the rule in docs/upgrading.md: an older worker never serves a request without a field that changes its answer.

If a test here fails because you changed a record, read that page, and enter the change in one of the lists below.
"""

import importlib
import json
import pkgutil
from pathlib import Path
from typing import get_args

from pydantic import create_model

import headrace.schemas
from headrace.schemas.base import FORMAT_VERSION
from headrace.schemas.job import Job, Sampling
from headrace.schemas.tokens import LogRecord
from support.cluster import Cluster
from support.wire import eventually, wire_to
from upgrade import surface

# Fields and kinds of record that an older worker may ignore, each with the reason.
SAFE_TO_IGNORE = {
    **dict.fromkeys(
        ("Status.healthy", "Status.alarms", "Status.workers.alarms", "WorkerStatus.alarms"),
        "It reports health, which a reader can also tell from the workers alone.",
    ),
    "Deployment.weights": "It describes the workers, and no request. The upgrade's steps keep unlike weights apart.",
    "DeploymentRecord": "It is a `Deployment` with `max_model_len`, which the gateway only reports.",
    "Claim.weights": "It describes the worker that made the claim, and no request.",
    **dict.fromkeys(("Tokens.start", "End.tokens"), "It only lets a reader notice that the broker lost a record."),
    "WorkItem.job_memory": "It only limits how many large jobs a worker loads at once.",
    "Status.storage.fills_in_s": "It is only shown to an operator.",
    "Presence": "It is an answer to a client, on a subject that release 1 does not serve.",
    **dict.fromkeys(("Claim.at", "Tokens.at"), "It is only for the timings."),
    **dict.fromkeys(
        ("Result.timings", "Done.timings", "Result.stop_reason", "Done.stop_reason"), "It only describes the ending."
    ),
    **dict.fromkeys(("Status.workers.dropped", "WorkerStatus.dropped"), "It is only shown to an operator."),
    **dict.fromkeys(("StoredResponse", "StoredFile", "StoredBatch"), "It is in a stream that release 1 does not read."),
    "BatchItem": "It is in the gateway's part of the work stream, from which release 1 takes nothing.",
    "Answer": "It is in the state file of `headrace extract`, which release 1 lacks.",
    "TokenQuestion": "It is a question from the gateway, on a subject that release 1 does not serve.",
    "WorkItem.preferred_worker": "Any worker gives the same answer.",
    "Result.takeovers": "It only describes the request's way.",
    "CachedPrefixes": "It is on a subject that release 1 does not listen to.",
    **dict.fromkeys(("Status.workers.load.room", "WorkerStatus.load.room"), "It only guides the routing."),
    **dict.fromkeys(
        ("Status.workers.version", "WorkerStatus.version"), "It tells release 1's workers from later ones."
    ),
    **dict.fromkeys(
        (
            *("Status.workers.handled", "Status.workers.load.first_token_ms"),
            *("WorkerStatus.handled", "WorkerStatus.load.first_token_ms"),
        ),
        "It is only shown to an operator.",
    ),
    "Status.weights": "It is only shown to an operator.",
    "Status.workers.template": "The same.",
    "WorkerStatus.template": "The same.",
}
_CLOSING, _RATING = {"json_schema": {}, "on_length": "close"}, {"json_schema": {}, "field_confidence": True}
# Fields that change an answer, each with the fields of a request body that set it.
IN_THE_FINGERPRINT = {
    **dict.fromkeys(
        (
            *("Job.sampling.close_on_length", "Job.constraint.closable", "Job.turn.answer.closable", "Tokens.closings"),
            *("Job.grammar.outline", "Job.grammar.shortest_tokens", "Grammar.outline", "Grammar.shortest_tokens"),
            *("Result.shortened", "Done.shortened"),
        ),
        _CLOSING,
    ),
    **dict.fromkeys(
        ("Job.sampling.field_confidence", "Tokens.chances", "Result.confidence", "Done.confidence"),
        _RATING,
    ),
    "Job.sampling.repetition": {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}},
    "Job.sampling.include_reasoning": {"include_reasoning": False},
    "Job.sampling.include_stop_str_in_output": {"include_stop_str_in_output": True},
    "Job.sampling.skip_special_tokens": {"skip_special_tokens": False},
}
# Any other change, with the format from which it is written.
IN_A_NEW_FORMAT = {}

RELEASE_1 = Path(__file__).with_name("release_1")
OLD_FIELDS = json.loads((RELEASE_1 / "surface.json").read_text())["record_fields"]
# A class's name is not stored, so it may change. Today's name, and release 1's.
RENAMED = {"QueuePosition": "Place", "QuarantineMarker": "Trial"}


def todays_fields():
    importlib.import_module("headrace.pipeline.config.deployment")
    for module in pkgutil.iter_modules(headrace.schemas.__path__):
        importlib.import_module(f"headrace.schemas.{module.name}")
    parts = ((path.partition("."), type) for path, type in surface.record_fields().items())
    return {RENAMED.get(kind, kind) + dot + rest: type for (kind, dot, rest), type in parts}


def breaches(fields, log_records):
    """The changes since release 1 that the lists do not account for, and what each needs."""
    found = {}
    for path in sorted(fields.keys() | OLD_FIELDS.keys()):
        old, new, parent = OLD_FIELDS.get(path), fields.get(path), path.rpartition(".")[0]
        is_in_a_new_object = parent and parent not in OLD_FIELDS
        if old == new or is_in_a_new_object or 1 < IN_A_NEW_FORMAT.get(path, 0) <= FORMAT_VERSION:
            continue
        if old or path in log_records:
            found[path] = "a new format"
        elif parent and not new.endswith(", optional"):
            found[path] = "a default"
        elif path not in SAFE_TO_IGNORE | IN_THE_FINGERPRINT:
            found[path] = "an entry in SAFE_TO_IGNORE or IN_THE_FINGERPRINT"
    return found


def test_every_change_to_a_record_follows_the_rule():
    fields = todays_fields()
    assert breaches(fields, {RENAMED.get(kind.__name__, kind.__name__) for kind in get_args(LogRecord)}) == {}
    assert (SAFE_TO_IGNORE | IN_THE_FINGERPRINT).keys() <= fields.keys() - OLD_FIELDS.keys()


def test_a_change_that_breaks_the_rule_is_found():
    sampling = create_model("Sampling", __base__=Sampling, typical_p=(float, 1.0), seed=(str, ""), beams=(int, ...))
    changed = surface.fields_of(create_model("Job", __base__=Job, sampling=(sampling, ...)))
    assert breaches(OLD_FIELDS | changed | {"Pause": "object"}, {"Pause"}) == {
        "Job.sampling.typical_p": "an entry in SAFE_TO_IGNORE or IN_THE_FINGERPRINT",
        "Job.sampling.beams": "a default",
        "Job.sampling.seed": "a new format",
        "Pause": "a new format",
    }


async def test_a_work_item_has_release_1s_fingerprint_unless_its_job_uses_a_newer_field(broker_url):
    saved = json.loads((RELEASE_1 / "broker.json").read_text())["messages"]
    (old,) = {json.loads(each["data"])["fingerprint"] for each in saved if each["stream"] == "LLM_WORK"}

    async def fingerprint_of(fields, tenant):
        async def queued():
            state = (await jetstream.stream_info(stream, subjects_filter=f"{cluster.prefix}.work.*.*.*.{tenant}")).state
            return state.subjects

        await wire.submit({"messages": [{"role": "user", "content": "Hi"}]} | fields, tenant=tenant)
        (subject,) = await eventually(queued, f"a work item for {fields}")
        return json.loads((await jetstream.get_last_msg(stream, subject)).data)["fingerprint"]

    with Cluster(broker_url, RELEASE_1 / "model", served_model_name="tiny") as cluster:
        cluster.start("admission")
        async with wire_to(cluster) as wire:
            jetstream, stream = wire.client.jetstream(timeout=30), f"{cluster.prefix.upper()}_WORK"
            assert await fingerprint_of({}, "plain") == old
            for number, (path, fields) in enumerate(IN_THE_FINGERPRINT.items()):
                assert await fingerprint_of(fields, f"newer{number}") != old, f"release 1 would ignore {path}"
