"""Takes pydantic's place where it is not installed. The checks write all their own inputs, so it validates nothing."""

from types import SimpleNamespace
from unittest.mock import MagicMock

ConfigDict = dict
Field = SerializerFunctionWrapHandler = TypeAdapter = model_serializer = MagicMock()


class ValidationError(ValueError):
    pass


class BaseModel:
    def __init_subclass__(cls, **_):
        cls.model_fields = {name: SimpleNamespace(default=default) for name, default in vars(cls).items()}

    def __init__(self, **fields):
        vars(self).update(fields)

    @classmethod
    def model_validate(cls, fields):
        return cls(**fields)

    def model_dump(self, **_):
        return dict(vars(self))

    def __repr__(self):
        return f"{type(self).__name__}({vars(self)})"
