"""Describes, as JSON values, what programs and operators rely on. The same code runs on release 1 and today."""

import importlib
import inspect

import click
from prometheus_client.metrics import MetricWrapperBase
from pydantic import BaseModel

from headrace.parsers.dialect import resolve_dialect
from headrace.parsers.formats import REASONING_FORMATS
from headrace.parsers.tool_formats import TOOL_FORMATS
from headrace.parsers.vocabulary import Vocabulary
from headrace.pipeline.cli import headrace as root_command
from headrace.schemas.base import Record


def load(path):
    """`path` is `module:name`, or `module:class.member`."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters(path):
    """Each as `name`, `name=` with a default, `*name` or `**name`; `*` precedes those that need their keyword."""
    found = load(path)
    if isinstance(found, type) and issubclass(found, BaseModel):
        return ["*", *(name + "=" * (not field.is_required()) for name, field in found.model_fields.items())]
    if not callable(found) or (isinstance(found, type) and not inspect.isfunction(found.__init__)):
        return []
    listed = []
    for each in inspect.signature(found).parameters.values():
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        if each.kind is each.KEYWORD_ONLY and not any(name.startswith("*") for name in listed):
            listed.append("*")
        listed.append(stars + each.name + "=" * (each.default is not each.empty))
    return listed


def members(path):
    """The paths of a class's public methods and properties."""
    found = load(path)
    ours = [each for each in getattr(found, "__mro__", ()) if each.__module__.startswith("headrace")]
    return sorted(
        {
            f"{path}.{name}"
            for each in ours
            for name, value in vars(each).items()
            if not name.startswith(("_", "model_")) and (inspect.isfunction(value) or isinstance(value, property))
        }
    )


def commands(command=root_command, name="headrace"):
    """For each command: its flags, its arguments, the values that they offer, and the variables that click reads."""
    words = []
    for each in command.params:
        words += [*each.opts, *each.secondary_opts] if isinstance(each, click.Option) else [each.human_readable_name]
        words += [f"{each.opts[-1]}={choice}" for choice in getattr(each.type, "choices", ())]
        words += [f"${each.envvar}"] if each.envvar else []
    found = {name: words}
    for word, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, f"{name} {word}")
    return found


def variables(settings_module):
    """Each setting's variable, and its default."""
    fields = settings_module.Settings.model_fields
    return {settings_module.variable(name): repr(field.default) for name, field in fields.items()}


def metrics(metrics_module):
    """Each metric's type and labels."""
    found = [each for each in vars(metrics_module).values() if isinstance(each, MetricWrapperBase)]
    return {each._name: [each._type, *each._labelnames] for each in found}


def format_fingerprints():
    """Of each reasoning format alone, and of each tool format with the reasoning format that it needs."""
    pieces = (*(bytes([byte]) for byte in range(256)), b"<|end|>")
    end = frozenset({256})
    vocabulary = Vocabulary(
        pieces=pieces, added={"<|end|>": 256}, control=end, end_tokens=end, encode=lambda text: list(text.encode())
    )

    def fingerprint(reasoning, tools):
        return resolve_dialect(vocabulary, None, reasoning_parser=reasoning, tool_call_parser=tools).fingerprint

    pairs = [(name, "none") for name in ("none", *REASONING_FORMATS)]
    pairs += [(format.reasoning or "none", name) for name, format in TOOL_FORMATS.items()]
    return {f"{reasoning} {tools}": fingerprint(reasoning, tools) for reasoning, tools in pairs}


def record_fields():
    """`Record.field.inner` and its type, for every field of every kind of record that has been imported."""
    found, kinds = {}, Record.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.__module__.startswith("headrace."):
            found |= fields_of(kind)
    return found


def fields_of(kind):
    found, schema = {}, kind.model_json_schema()
    _describe(kind.__name__, schema, schema.get("$defs", {}), found)
    return found


def _describe(path, schema, definitions, found, *, required=True):
    found[path] = _type_of(path, schema, definitions, found) + ("" if required else ", optional")


def _type_of(path, schema, definitions, found):
    """Leaves out class names and descriptions, which are not stored."""

    def inner(part):
        return _type_of(path, part, definitions, found)

    if "$ref" in schema:
        return inner(definitions[schema["$ref"].rpartition("/")[2]])
    for name, field in schema.get("properties", {}).items():
        _describe(f"{path}.{name}", field, definitions, found, required=name in schema.get("required", ()))
    if values := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " | ".join(map(repr, values))
    if "anyOf" in schema:
        return " | ".join(map(inner, schema["anyOf"]))
    if items := schema.get("prefixItems") or ("items" in schema and [schema["items"]]):
        return f"[{', '.join(map(inner, items))}]"
    if isinstance(values := schema.get("additionalProperties"), dict):
        return f"{{{inner(values)}}}"
    return schema.get("type", "any")
