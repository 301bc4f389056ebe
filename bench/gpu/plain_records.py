"""Takes pydantic's place where it is not installed. The checks build records and read them, and never parse one."""

from types import SimpleNamespace
from unittest.mock import MagicMock

ConfigDict = dict
Field = TypeAdapter = MagicMock()


class BaseModel:
    def __init_subclass__(cls):
        cls.model_fields = {name: SimpleNamespace(default=default) for name, default in vars(cls).items()}

    def __init__(self, **fields):
        vars(self).update(fields)

    def __repr__(self):
        return f"{type(self).__name__}({vars(self)})"
