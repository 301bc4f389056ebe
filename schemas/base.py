"""The base of everything that is stored or sent."""

from typing import Final

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

FORMAT_VERSION: Final = 1


class Value(BaseModel):
    """An immutable wire value. Unknown fields are ignored, so that a newer writer can add some."""

    model_config = ConfigDict(frozen=True)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)


class ValueWithNulls(Value):
    """A value that is written with every key, because its readers index them without checking."""

    @model_serializer(mode="wrap")
    def _keep_every_key(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        # No return annotation: it would replace the JSON schema.
        return dict.fromkeys(type(self).model_fields) | serialize(self)


class Record(Value):
    """A value that is stored as a message of its own, and so carries the format's version."""

    v: int = FORMAT_VERSION
