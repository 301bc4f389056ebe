"""Write docs/asyncapi.json, docs/schemas/ and docs/fields.md from schemas/. Run it after a change there."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from headrace.schemas import aliases, request
from headrace.schemas.base import FORMAT_VERSION
from headrace.schemas.errors import Failure
from headrace.schemas.events import EVENT_TYPES
from headrace.schemas.fields import CHAT, MESSAGES, RESPONSES, Rule, Table
from headrace.schemas.replay import ReplayQuestion
from headrace.schemas.results import Result
from headrace.schemas.status import CheckAnswer, Status
from headrace.schemas.subjects import NAME_RULE, Subjects
from headrace.schemas.tokens import ReasoningEnded

DOCS = Path(__file__).resolve().parent.parent / "docs"
Json = dict[str, Any]

_FIELDS_INTRODUCTION = """\
These are the top-level fields that the `openai` and `anthropic` packages, vLLM and llama.cpp know. Nothing that would
change the answer is ignored: a hint changes nothing, and any other value of a field marked "Only" is refused by name.
Null means absent. A field that is not listed is an error that names the nearest one. Unknown keys in a message, a
content part, a call, a tool or `stream_options` are ignored.

`scripts/generate_spec.py` writes this page from `schemas/fields.py`, which the parsers use.\
"""
_TEXT = {"type": "string", "minLength": 1}
_FLAG = {"type": "boolean"}
_BUDGET = {"type": "integer", "minimum": -1}
_CONSTRAINTS = {
    "json": {"type": ["object", "boolean", "string"], "description": "A JSON schema, or one written as a string."},
    "regex": _TEXT,
    "choice": {"type": "array", "items": {"type": "string"}, "minItems": 1},
    "grammar": _TEXT,
    "structural_tag": {"type": ["object", "string"]},
}


class _Read(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _Written(_Read):
    """For messages that Headrace writes, in which every field is present unless it is None."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return field["schema"].get("default", ...) is not None


def _written(model: type[BaseModel]) -> Json:
    return model.model_json_schema(schema_generator=_Written)


def _closed(properties: Json) -> Json:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _request() -> Json:
    """`Request` describes a body after its aliases are resolved, so the aliases and ignored fields are added here."""
    schema = request.Request.model_json_schema(schema_generator=_Read)
    fields = schema["properties"]
    switches = dict.fromkeys(("json_object", "disable_any_whitespace"), _FLAG)
    fields["structured_outputs"] = _closed(
        _CONSTRAINTS | switches | {"disable_additional_properties": {"const": False}}
    )
    labels = {"name": {}, "description": {}, "strict": {}, "schema": _CONSTRAINTS["json"]}
    fields["response_format"] = {
        "type": "object",
        "properties": {
            "type": {"enum": ["text", "json_object", "json_schema", "structural_tag"]},
            "json_schema": _closed(labels) | {"required": ["schema"]},
        },
        "required": ["type"],
    }
    fields["stop"] = {"anyOf": [fields["stop"]["items"], fields["stop"]]}
    for name, kind in aliases._TOP_LEVEL.items():
        fields[name] = _CONSTRAINTS[kind] | {"description": f"The same as `structured_outputs.{kind}`."}
    fields |= dict.fromkeys(aliases._BUDGETS, _BUDGET | {"description": "The thinking budget, or -1 for none."})
    fields |= {outer: _closed({inner: _BUDGET}) for outer, inner in aliases._NESTED_BUDGETS.items()}
    fields["add_generation_prompt"] = _FLAG | {"description": "Only as the opposite of `continue_final_message`."}
    fields |= {alias: {"description": f"The same as `{name}`."} for alias, name in aliases._RENAMED.items()}
    also = {"top_p": {"const": 0}, "logit_bias": {"type": "array"}, "stop": {"const": ""}}
    also |= {name: {"const": -1} for name in ("max_tokens", "max_completion_tokens")}
    fields |= {name: {"anyOf": [fields[name], other], "description": CHAT[name].note} for name, other in also.items()}
    for name, rule in CHAT.items():
        if rule.treatment == "hint":
            fields[name] = {"description": "Accepted, and changes nothing."}
        elif rule.neutral:
            fields[name] = {"enum": list(rule.neutral), "description": rule.note}
    schema["oneOf"] = [
        {"required": [name], "properties": {name: {"not": {"type": "null"}}}} for name in ("messages", "prompt")
    ]
    for holder in (schema, *schema["$defs"].values()):
        _let_null_mean_absent(holder)
    return schema


def _let_null_mean_absent(holder: Json) -> None:
    null = {"type": "null"}
    holder["properties"] = fields = dict(holder["properties"])
    for name, field in fields.items():
        if "properties" in field:
            _let_null_mean_absent(field)
        takes_anything = field.keys() <= {"description", "default"}
        if name not in holder.get("required", ()) and not takes_anything and null not in field.get("anyOf", ()):
            fields[name] = {"anyOf": [field, null]}


def _event() -> Json:
    known = {model.__name__: _written(model) for model in EVENT_TYPES.values()}
    shared = {name: each for schema in known.values() for name, each in schema.pop("$defs", {}).items()}
    return {
        "title": "Event",
        "description": "Ignore an event whose `type` is not here, and fields that are not: later versions add some.",
        "oneOf": [{"$ref": f"#/$defs/{name}"} for name in known],
        "$defs": known | shared,
    }


def _reasoning_end_record() -> Json:
    public = ("type", "reasoning_tokens", "cause")
    fields = _written(ReasoningEnded)["properties"]
    return {"type": "object", "properties": {name: fields[name] for name in public}, "required": list(public)}


def schemas() -> dict[str, Json]:
    failure = _written(Failure)
    return {
        "request": _request(),
        "event": _event(),
        "result": _written(Result),
        "reasoning-end-record": _reasoning_end_record(),
        "status": _written(Status),
        "check-answer": _written(CheckAnswer),
        "replay-question": ReplayQuestion.model_json_schema(schema_generator=_Read),
        "replay-answer": {"description": "A page of stored messages, or what the broker has: see protocol.md."},
        "world-size-question": _closed({"include_dp": {"type": ["boolean", "null"], "default": True}}),
        "world-size-answer": {
            "type": "object",
            "properties": {"world_size": {"type": "integer", "minimum": 1}, "error": {"$ref": "#/$defs/Failure"}},
            "oneOf": [{"required": ["world_size"]}, {"required": ["error"]}],
            "$defs": {"Failure": failure},
        },
        "receipt": {
            "description": "JetStream's answer to a publish. Only one with no `error` proves that it was stored.",
            "type": "object",
            "properties": {"stream": {"type": "string"}, "seq": {"type": "integer"}, "error": {"type": "object"}},
        },
    }


def _channels() -> list[tuple[str, str, str, str, str | None, str]]:
    """For each channel: its name, its subject, a service's action, the message, the reply and a description."""
    subjects, address = Subjects("llm"), ("{tenant}", "{id}")
    live, stored, control = subjects.live, subjects.stored, subjects.control
    out, results = subjects.stream("out"), subjects.stream("results")
    return [
        ("submit", stored("requests", *address), "send", "request", "receipt", "An id that is sent again runs once."),
        ("cancel", stored("cancels", *address), "send", "empty", "receipt", "Works at any point, also beforehand."),
        ("liveEvents", live("out", *address), "receive", "event", None, "Can miss messages: watch `seq`."),
        ("storedEvents", stored("out", *address), "receive", "event", None, f"Read it through a consumer of {out}."),
        ("liveResults", live("results", *address), "receive", "result", None, "One a request. Can miss messages."),
        ("storedResults", stored("results", *address), "receive", "result", None, f"Through a consumer of {results}."),
        ("tokens", live("tokens", *address), "receive", "reasoning-end-record", None, "Other records are opaque."),
        ("status", control("status"), "send", "empty", "status", "The model, topology, workers and queues."),
        ("worldSize", control("world_size"), "send", "world-size-question", "world-size-answer", "May be empty."),
        ("replay", control("replay", address[0]), "send", "replay-question", "replay-answer", "Needs no consumer."),
        ("check", control("check", address[0]), "send", "request", "check-answer", "Generates nothing."),
    ]


def asyncapi() -> Json:
    channels: Json = {}
    operations: Json = {}
    for name, subject, action, message, reply, description in _channels():
        address = "{prefix}" + subject.removeprefix("llm")
        named = [each for each in ("prefix", "tenant", "id") if f"{{{each}}}" in address]
        channels[name] = {
            "address": address,
            "description": description,
            "parameters": {each: {"$ref": f"#/components/parameters/{each}"} for each in named},
            "messages": {message: {"$ref": f"#/components/messages/{message}"}},
        }
        operations[name] = {"action": action, "channel": {"$ref": f"#/channels/{name}"}}
        if reply:
            inbox = {"address": None, "description": "The reply subject that the sender chose."}
            channels[f"{name}Reply"] = inbox | {"messages": {reply: {"$ref": f"#/components/messages/{reply}"}}}
            operations[name]["reply"] = {"channel": {"$ref": f"#/channels/{name}Reply"}}

    payloads = schemas()
    traced = {"type": "object", "properties": {"traceparent": {"type": "string", "description": "W3C trace context."}}}
    messages: Json = {name: {"payload": {"$ref": f"#/components/schemas/{name}"}} for name in payloads}
    for name in ("request", "event", "result"):
        messages[name]["headers"] = traced
    shared = {name: each for schema in payloads.values() for name, each in schema.pop("$defs", {}).items()}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "Headrace",
            "version": str(FORMAT_VERSION),
            "description": "LLM inference over NATS, as seen by a service that uses it.",
            "license": {"name": "Apache-2.0"},
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": "127.0.0.1:4222", "protocol": "nats"}},
        "channels": channels,
        "operations": operations,
        "components": {
            "parameters": {
                "prefix": {"description": "The deployment. Stream names hold it in capitals.", "default": "llm"},
                "tenant": {"description": f"{NAME_RULE}.", "default": "default"},
                "id": {"description": f"The publisher's name for the request: {NAME_RULE}."},
            },
            "messages": messages | {"empty": {"description": "No payload."}},
            "schemas": json.loads(json.dumps(payloads | shared).replace('"#/$defs/', '"#/components/schemas/')),
        },
    }


def documents() -> dict[Path, Json]:
    dialect = {"$schema": GenerateJsonSchema.schema_dialect}
    files = {DOCS / "schemas" / f"{name}.json": dialect | schema for name, schema in schemas().items()}
    return files | {DOCS / "asyncapi.json": asyncapi()}


def _rows(table: Table) -> list[str]:
    names: dict[tuple[str, str], list[str]] = {}
    for name, rule in table.items():
        names.setdefault((_treatment(rule), rule.note), []).append(f"`{name}`")
    ordered = sorted(names.items(), key=lambda row: ("Honoured", "Hint", "Only", "Refused").index(row[0][0].split()[0]))
    return [f"| {', '.join(fields)} | {treatment} | {note} |" for (treatment, note), fields in ordered]


def _treatment(rule: Rule) -> str:
    if rule.neutral:
        return "Only " + " or ".join(f"`{json.dumps(value)}`" for value in rule.neutral)
    return rule.treatment.capitalize()


def fields_page() -> str:
    lines = ["# Request fields", "", _FIELDS_INTRODUCTION]
    for title, table in {"Chat, completions and NATS": CHAT, "Responses": RESPONSES, "Messages": MESSAGES}.items():
        lines += ["", f"## {title}", "", "| Field | Treatment | Note |", "|---|---|---|", *_rows(table)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (DOCS / "fields.md").write_text(fields_page())
    for path, document in documents().items():
        path.write_text(json.dumps(document, indent=2) + "\n")
