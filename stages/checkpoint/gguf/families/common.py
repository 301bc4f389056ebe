"""What a family supplies, and the keys that several of them read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..faults import damaged
from ..header import TensorEntry
from ..metadata import Metadata
from ..placement import Layer, Placement

Config = dict[str, Any]
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Family:
    configure: Callable[[Metadata, list[Layer], Config], Config]
    """Given the architecture's keys and the fields that all share, returns the fields to add or replace."""
    layer: Callable[[Layer, Config], Iterator[Placement]]
    outside: Callable[[Mapping[str, TensorEntry], Config], Mapping[str, str | None]] = lambda entries, config: {}
    """The parameters of tensors outside the layers, where they are other than Llama's."""


def expert_sizes(keys: Metadata, count: str = "num_experts") -> Config:
    experts = keys.integer("expert_count", most=MAX_EXPERTS)
    return {count: experts, "num_experts_per_tok": keys.integer("expert_used_count", most=experts)}


def state_heads(keys: Metadata) -> tuple[int, int, int, int]:
    """A recurrent layer's heads, the heads of its keys, its key size and its value size."""
    heads, groups, width = (keys.integer(f"ssm.{key}") for key in ("time_step_rank", "group_count", "inner_size"))
    if heads % groups or width % heads:
        raise damaged(f"it claims {heads} recurrent heads in {groups} groups, {width} wide in all")
    return heads, groups, keys.integer("ssm.state_size"), width // heads
