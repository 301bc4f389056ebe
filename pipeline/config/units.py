"""Durations and sizes as operators write them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*")
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}


def _amount(value: Any, units: dict[str, Any], example: str) -> Any:
    if not isinstance(value, str):
        return value
    found = _AMOUNT.fullmatch(value.lower())
    if not found or found[2] not in units:
        raise ValueError(f"write it like {example}")
    return float(found[1]) * units[found[2]]


def _seconds(value: Any) -> Any:
    return _amount(value, _SECONDS, "90s, 30m, 24h or 3d")


def _bytes(value: Any) -> Any:
    amount = _amount(value, _BYTES, "512MiB or 8GiB")
    return int(amount) if isinstance(amount, float) else amount


Seconds = Annotated[float, Field(gt=0, le=10 * 365 * 86400), BeforeValidator(_seconds)]
Bytes = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(_bytes)]
