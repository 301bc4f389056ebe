"""The base of everything that is stored or sent."""

from typing import Final

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION: Final = 1


class Value(BaseModel):
    """An immutable wire value. Unknown fields are ignored, so that a newer writer can add some."""

    model_config = ConfigDict(frozen=True)

    def encode(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self, exclude_none=True)


class Record(Value):
    """A value that is stored as a message of its own, and so carries the format's version."""

    v: int = FORMAT_VERSION
