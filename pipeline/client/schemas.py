"""The JSON schema of a Pydantic class, narrowed so that whatever fits it also parses."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

# The grammar holds a `multipleOf` only up to this many places.
_MOST_PLACES = 3
_BOUNDS = ("gt", "ge", "lt", "le", "multiple_of")


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_Narrowed)


class _Narrowed(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> dict[str, Any]:
        """Pydantic's own admits any string, and says nothing of the digits."""
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        number: dict[str, Any] = super().decimal_schema(schema)["anyOf"][0]
        if not any(name in schema for name in _BOUNDS):
            text = {"type": "string", "pattern": f"^-?({_decimal_pattern(digits, places)})$"}
            return {"anyOf": [number, text]} if digits is None and places is None else text
        # Only a number can be held to bounds.
        if digits is None:
            return number if places is None else number | {"allOf": [{"multipleOf": 10.0**-places}]}
        splits = range(min(digits, _MOST_PLACES + 1)) if places is None else [places]
        return number | {"anyOf": [_digit_limits(digits - each, each) for each in splits]}


def _digit_limits(whole: int, places: int) -> dict[str, Any]:
    return {"multipleOf": 10.0**-places, "exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}


def _decimal_pattern(digits: int | None, places: int | None) -> str:
    def form(whole: int, fraction: int) -> str:
        after_point = rf"\.[0-9]{{1,{fraction}}}"
        return f"0{after_point}" if whole < 1 else f"[0-9]{{1,{whole}}}" + (f"({after_point})?" if fraction else "")

    if digits is None:
        return form(40, 40 if places is None else places)
    if places is not None:
        return form(digits - places, places)
    return "|".join(form(whole, digits - whole) for whole in range(1, digits + 1))
