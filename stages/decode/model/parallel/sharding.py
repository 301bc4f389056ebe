"""Cuts a model down to one rank's share, by the plan in transformers' configuration of it.

Shares are plain tensors and not DTensors, so each backend packs and fuses them as it would a whole model's.
"""

import re
from typing import Any

from torch import Tensor, nn

from .....schemas.errors import SetupError
from .group import Group

_BY_OUTPUTS = {"colwise", "colwise_gather_output"}
_BY_INPUTS = {"rowwise", "rowwise_split_input"}
_OF_EXPERTS = {"packed_colwise", "moe_tp_experts"}
_KEPT_WHOLE = {"replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise"}


def check_plan(text_config: Any, size: int) -> None:
    """Refuse a model that cannot be sharded, from its configuration alone and before any process starts."""
    styles = set(_plan(text_config).values())
    if not styles & _BY_INPUTS or styles - _BY_OUTPUTS - _BY_INPUTS - _OF_EXPERTS - _KEPT_WHOLE:
        raise SetupError(
            f"transformers has no usable plan for sharding {text_config.model_type}; set --tensor-parallel-size 1"
        )
    heads = text_config.num_attention_heads
    kv_heads = getattr(text_config, "num_key_value_heads", None) or heads
    if heads % size or kv_heads % size:
        sizes = ", ".join(str(each) for each in range(1, kv_heads + 1) if not heads % each and not kv_heads % each)
        raise SetupError(
            f"--tensor-parallel-size {size} does not divide the model's {heads} heads and {kv_heads} KV heads; "
            f"these do: {sizes}"
        )


def shard(decoder: Any, group: Group) -> None:
    plan = _plan(decoder.config)
    for name in [name for name, _ in decoder.named_modules()]:
        module, style = decoder.get_submodule(name), plan.get(re.sub(r"\.\d+\.", ".*.", name))
        if style in _BY_OUTPUTS:
            _cut(module, "weight", 0, group)
            _cut(module, "bias", 0, group)
            if style == "colwise_gather_output":
                decoder.set_submodule(name, _Gathered(module, group))
        elif style in _BY_INPUTS:
            _cut(module, "weight", 1, group)
            if group.rank:
                module.bias = None  # It must enter the sum once.
            decoder.set_submodule(name, _Summed(module, group, cuts_input=style == "rowwise_split_input"))
        elif _has_plain_experts(module):
            # In every release: some plans name these cuts, and others leave experts to expert parallelism.
            _cut(module, "gate_up_proj", 1, group, halves=2)
            _cut(module, "down_proj", 2, group)
            decoder.set_submodule(name, _Summed(module, group, cuts_input=False))


class _Gathered(nn.Module):
    def __init__(self, share: nn.Module, group: Group) -> None:
        super().__init__()
        self.share, self._group = share, group

    def forward(self, inputs: Tensor) -> Tensor:
        return self._group.gather(self.share(inputs))


class _Summed(nn.Module):
    def __init__(self, share: nn.Module, group: Group, *, cuts_input: bool) -> None:
        super().__init__()
        self.share, self._group, self._cuts_input = share, group, cuts_input

    def forward(self, inputs: Tensor, *others: Any, **named: Any) -> Tensor:
        if self._cuts_input:
            inputs = inputs.chunk(self._group.size, -1)[self._group.rank]
        return self._group.sum(self.share(inputs, *others, **named))


def _plan(text_config: Any) -> dict[str, str]:
    return getattr(text_config, "base_model_tp_plan", None) or {}


def _has_plain_experts(module: nn.Module) -> bool:
    """`[experts, outputs, inputs]`, with each expert's gate above its up projection, and no bias."""
    flags = [getattr(module, name, None) for name in ("has_gate", "is_concatenated", "has_bias", "is_transposed")]
    return flags == [True, True, False, False]


def _cut(module: nn.Module, name: str, dimension: int, group: Group, halves: int = 1) -> None:
    if (whole := getattr(module, name)) is None:
        return
    width = whole.shape[dimension] // halves
    if width % group.size:
        raise SetupError(f"--tensor-parallel-size {group.size} does not divide a layer of the model, {width} wide")
    share = whole.unflatten(dimension, (halves, group.size, -1)).select(dimension + 1, group.rank)
    # A copy, so that the whole can be freed.
    setattr(module, name, nn.Parameter(share.flatten(dimension, dimension + 1).clone(), requires_grad=False))
