"""The JSON schema of a Pydantic class, narrowed so that whatever fits it also parses."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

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
        limits: dict[str, Any] = {} if places is None else {"multipleOf": 10.0**-places}
        if digits is not None:
            beyond = 10 ** (digits - (places or 0))
            limits |= {"exclusiveMinimum": -beyond, "exclusiveMaximum": beyond}
        return number | {"allOf": [limits]} if limits else number


def _decimal_pattern(digits: int | None, places: int | None) -> str:
    def form(whole: int, fraction: int) -> str:
        return (f"[0-9]{{1,{whole}}}" if whole > 0 else "0") + (rf"(\.[0-9]{{1,{fraction}}})?" if fraction else "")

    if digits is None:
        return form(40, 40 if places is None else places)
    if places is not None:
        return form(digits - places, places)
    return "|".join(form(whole, digits - whole) for whole in range(1, digits + 1))
