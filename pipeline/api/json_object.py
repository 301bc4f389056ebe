"""Reads the nested objects of a body that is being translated. Each error names the place in the caller's own body."""

from collections.abc import Collection, Sequence
from typing import Any, Self, TypeVar

from ...schemas.errors import RequestError, invalid_request
from ...schemas.fields import unknown_field

T = TypeVar("T")

_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}


class JsonObject:
    """Null means absent. Its methods raise `RequestError`."""

    def __init__(self, value: Any, place: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid_request(f"`{place}` must be an object.", place)
        self.fields: dict[str, Any] = {name: each for name, each in value.items() if each is not None}
        self._place = place

    def place_of(self, name: str) -> str:
        return f"{self._place}.{name}" if self._place else name

    def wrong(self, name: str, complaint: str) -> RequestError:
        return invalid_request(f"`{self.place_of(name)}` {complaint}", self.place_of(name))

    def get(self, name: str, kind: type[T]) -> T | None:
        return self.need(name, kind) if name in self.fields else None

    def need(self, name: str, kind: type[T]) -> T:
        if name not in self.fields:
            raise self.wrong(name, "is required.")
        if type(value := self.fields[name]) is not kind:
            raise self.wrong(name, f"must be {_NAMES[kind]}.")
        return value

    def one_of(self, name: str, options: Sequence[str], default: str | None = None) -> str:
        value = self.fields.get(name, default)
        if value not in options:
            raise self.wrong(name, f"must be one of {', '.join(options)}.")
        return str(value)

    def child(self, name: str, known: Collection[str] | None = None) -> "JsonObject":
        """Empty if it is absent. With `known`, any other key is an error."""
        child = JsonObject(self.fields.get(name, {}), self.place_of(name))
        return child.only(known) if known else child

    def only(self, known: Collection[str]) -> Self:
        for key in self.fields:
            if key not in known:
                raise unknown_field(self.place_of(key), known)
        return self

    def children(self, name: str) -> list["JsonObject"]:
        return [JsonObject(each, f"{self.place_of(name)}[{at}]") for at, each in enumerate(self.get(name, list) or ())]

    def text(self, name: str) -> str:
        """A string, or a list of text parts joined by newlines."""
        if isinstance(value := self.fields.get(name, ""), str):
            return value
        if not isinstance(value, list):
            raise self.wrong(name, "must be a string or a list.")
        return "\n".join(part.as_text() for part in self.children(name))

    def as_text(self) -> str:
        if (kind := self.need("type", str)) not in _TEXT_KEYS:
            raise self.wrong("type", f"is `{kind[:64]}`, and only text is served.")
        return self.need(_TEXT_KEYS[kind], str)

    def labels(self, name: str) -> dict[str, str]:
        """An object of strings, such as `metadata`."""
        labels = self.child(name)
        return {key: labels.need(key, str) for key in labels.fields}
