"""Reduces other servers' spellings of a constraint, a thinking budget or a setting to one form each, in place."""

import difflib
import json
from collections.abc import Collection, Iterator
from typing import Any

from .errors import invalid_request
from .grammar import Constraint, ConstraintKind

_TOP_LEVEL: dict[str, ConstraintKind] = {
    "guided_json": "json",
    "json_schema": "json",
    "guided_regex": "regex",
    "regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "grammar": "grammar",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_STRUCTURED: tuple[ConstraintKind, ...] = ("json", "regex", "choice", "grammar", "structural_tag")
_BUDGETS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens")
_NESTED_BUDGETS = {"custom_params": "thinking_budget", "nvext": "max_thinking_tokens"}
_ANY_OBJECT = {"type": "object"}
_RENAMED = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "n_probs": "top_logprobs"}

CONSTRAINT_ALIASES = frozenset({*_TOP_LEVEL, "response_format", "structured_outputs"})
BUDGET_ALIASES = frozenset({*_BUDGETS, *_NESTED_BUDGETS})


def respell(fields: dict[str, Any]) -> None:
    """A value that is wrong in any spelling is left as it is, for validation to name."""
    if (count := fields.get("n_probs")) == 0:
        del fields["n_probs"]
    elif count is not None:
        fields.setdefault("logprobs", True)
    for alias, name in _RENAMED.items():
        if alias in fields and fields.setdefault(name, value := fields.pop(alias)) != value:
            raise invalid_request(f"`{alias}` and `{name}` differ. Give one.", alias)
    fields |= {name: None for name in ("max_tokens", "max_completion_tokens") if fields.get(name) == -1}
    if type(fields.get("top_p")) is not bool and fields.get("top_p") == 0:
        fields |= {"top_p": 1, "top_k": 1}
    match fields.get("stop"):
        case "":
            del fields["stop"]
        case list(stops):
            fields["stop"] = [each for each in stops if each != ""]
    match fields.get("logit_bias"):
        case list(pairs) if all(type(each) is list and len(each) == 2 for each in pairs):
            fields["logit_bias"] = {str(token): -100 if bias is False else bias for token, bias in pairs}
        case dict(biases):
            fields["logit_bias"] = {token: -100 if bias is False else bias for token, bias in biases.items()}


def take_constraint(fields: dict[str, Any]) -> Constraint | None:
    if "guided_whitespace_pattern" in fields:
        raise invalid_request("Choose the whitespace with `json_layout`.", "guided_whitespace_pattern")
    found = [_constraint(kind, fields.pop(name), name) for name, kind in _TOP_LEVEL.items() if name in fields]
    if "response_format" in fields:
        found += _response_format(fields.pop("response_format"))
    if "structured_outputs" in fields:
        found += _structured_outputs(fields.pop("structured_outputs"), fields, alone=not found)
    if len(found) > 1:
        first, second = found[0].param, found[1].param
        raise invalid_request(f"`{first}` and `{second}` are two constraints. Give one.", second)
    return found[0] if found else None


def take_thinking_budget(fields: dict[str, Any]) -> None:
    found = {name: fields.pop(name) for name in _BUDGETS if name in fields}
    for outer, inner in _NESTED_BUDGETS.items():
        if outer in fields:
            found |= {f"{outer}.{inner}": value for value in _object(fields.pop(outer), outer, [inner]).values()}
    for name, budget in found.items():
        if type(budget) is not int or budget < -1:
            raise invalid_request(f"`{name}` must be an integer: a count of tokens, or -1 for no limit.", name)
    if len(set(found.values())) > 1:
        raise invalid_request(f"{' and '.join(f'`{name}`' for name in found)} differ. Give one.", list(found)[-1])
    if found and (budget := found.popitem()[1]) != -1:
        fields["thinking_token_budget"] = budget


def _response_format(value: Any) -> Iterator[Constraint]:
    name = "response_format"
    kind = value.get("type") if isinstance(value, dict) else None
    if kind == "text":
        _object(value, name, ["type"])
    elif kind == "json_object":
        schema = _object(value, name, ["type", "schema"]).get("schema")
        yield (
            _constraint("json", _ANY_OBJECT, name) if schema is None else _constraint("json", schema, f"{name}.schema")
        )
    elif kind == "json_schema":
        labels = ["name", "description", "strict", "schema"]
        if value.get("json_schema") is None:
            holder = _object(value, name, ["type", "json_schema", *labels])
        else:
            nested = _object(value, name, ["type", "json_schema"])["json_schema"]
            name += ".json_schema"
            holder = _object(nested, name, labels)
        if "schema" not in holder:
            raise invalid_request(f"`{name}.schema` is required.", f"{name}.schema")
        yield _constraint("json", holder["schema"], f"{name}.schema")
    elif kind == "structural_tag":
        yield _constraint("structural_tag", value, name)
    else:
        message = (
            "`response_format` must be an object whose `type` is text, json_object, json_schema or structural_tag."
        )
        raise invalid_request(message, f"{name}.type" if isinstance(value, dict) else name)


def _structured_outputs(value: Any, fields: dict[str, Any], *, alone: bool) -> list[Constraint]:
    name = "structured_outputs"
    switches = ["json_object", "disable_any_whitespace", "disable_additional_properties"]
    options = _object(value, name, [*_STRUCTURED, *switches, "whitespace_pattern"])
    for switch in switches:
        if not isinstance(options.get(switch, False), bool):
            raise invalid_request(f"`{name}.{switch}` must be true or false.", f"{name}.{switch}")
    if "whitespace_pattern" in options:
        raise invalid_request("Choose the whitespace with `json_layout`.", f"{name}.whitespace_pattern")
    if options.get("disable_additional_properties"):
        param = f"{name}.disable_additional_properties"
        raise invalid_request("Put `additionalProperties: false` in the schema instead.", param)
    if options.get("disable_any_whitespace") and fields.get("json_layout") == "flexible":
        raise invalid_request("`json_layout: flexible` allows any whitespace.", f"{name}.disable_any_whitespace")
    found = [_constraint(kind, options[kind], f"{name}.{kind}") for kind in _STRUCTURED if kind in options]
    if options.get("json_object"):
        found.append(_constraint("json", _ANY_OBJECT, f"{name}.json_object"))
    if alone and not found:
        param = f"{name}.json_object" if "json_object" in options else name
        raise invalid_request(f"`{param}` names no constraint. Give one of {', '.join(_STRUCTURED)}.", param)
    return found


def _constraint(kind: ConstraintKind, value: Any, param: str) -> Constraint:
    if kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(each, str) for each in value)):
            raise invalid_request(f"`{param}` must be a list of one or more strings.", param)
    elif isinstance(value, str):
        if not value:
            raise invalid_request(f"`{param}` must not be empty.", param)
        return Constraint(kind=kind, source=value, param=param)
    elif kind in ("regex", "grammar"):
        raise invalid_request(f"`{param}` must be a string.", param)
    elif not isinstance(value, dict) and not (kind == "json" and isinstance(value, bool)):
        raise invalid_request(f"`{param}` must be an object, or one written as a string.", param)
    return Constraint(kind=kind, source=json.dumps(value, ensure_ascii=False), param=param)


def _object(value: Any, param: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid_request(f"`{param}` must be an object.", param)
    given = {name: each for name, each in value.items() if each is not None}
    for name in given:
        if name not in known:
            nearest = difflib.get_close_matches(name[:64], known, n=1, cutoff=0)[0]
            message = f"Unknown field `{param}.{name}`. The nearest known one is `{nearest}`."
            raise invalid_request(message, f"{param}.{name}")
    return given
