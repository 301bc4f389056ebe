"""Judges what subscribers saw against the protocol's promises. It imports nothing of Headrace."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

import jsonschema

ENDINGS = ("done", "error")


def _by_id():
    return defaultdict(list)


@dataclass
class Evidence:
    """What was sent and what was seen, by request id. Messages are listed in the order in which they came."""

    bodies: dict = field(default_factory=dict)
    """The bytes of every request for which the broker gave a receipt."""
    cancelled: set = field(default_factory=set)
    replayed: dict = field(default_factory=_by_id)
    """The events in the stream at the end."""
    stored_results: dict = field(default_factory=_by_id)
    heard: dict = field(default_factory=_by_id)
    """The events that a live subscription got."""
    consumed_results: dict = field(default_factory=_by_id)
    """The results that a durable consumer got."""
    unbroken_text: dict = field(default_factory=dict)
    """What a run without faults gave, where that is known."""


def violations(evidence):
    """Yields (kind, id)."""
    for id in evidence.bodies:
        yield from ((kind, id) for kind in _judge(id, evidence))
    for id in (evidence.replayed.keys() | evidence.stored_results.keys()) - evidence.bodies.keys():
        yield "never asked for", id


def _judge(id, evidence):
    events, results = evidence.replayed[id], evidence.stored_results[id]
    endings = [event for event in events if event["type"] in ENDINGS]
    if not endings or not results or not evidence.consumed_results[id]:
        yield "lost"
        return
    if len(endings) > 1 or len(results) > 1:
        yield "ended twice"
    if events[-1]["type"] not in ENDINGS:
        yield "text after the ending"
    if [event["seq"] for event in events] != list(range(len(events))):
        yield "gap or repeat in seq"
    if any(event not in events for event in evidence.heard[id]):
        yield "heard but not stored"
    if any(result not in results for result in evidence.consumed_results[id]):
        yield "consumed but not stored"

    body, result, reason = evidence.bodies[id], results[0], endings[0]["finish_reason"]
    text = "".join(event["text"] for event in events if event["type"] == "content")
    if {events[0].get("request_sha256"), result["request_sha256"]} != {hashlib.sha256(body).hexdigest()}:
        yield "another request's answer"
    if (result["finish_reason"], result["message"]["content"] or "") != (reason, text):
        yield "result differs from events"
    if reason == "stop" and not _satisfies(text, json.loads(body).get("structured_outputs", {})):
        yield "invalid"
    if reason == "cancelled" and id not in evidence.cancelled:
        yield "cancelled unasked"
    if endings[0].get("code") == "internal":
        yield "ended by a fault"
    if id in evidence.unbroken_text:
        whole = evidence.unbroken_text[id]
        if not (text == whole if reason in ("stop", "length") else whole.startswith(text)):
            yield "text repeated or missing"


def _satisfies(text, constraint):
    if "json" in constraint:
        try:
            jsonschema.validate(json.loads(text), constraint["json"])
        except (ValueError, jsonschema.ValidationError):
            return False
    return "regex" not in constraint or re.fullmatch(constraint["regex"], text) is not None
