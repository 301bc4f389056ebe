"""The place of a file's tensor in transformers' model."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Order = Callable[[], NDArray[np.intp]]
"""It is called only once the tensor's shape has confirmed the sizes that it is made from."""


@dataclass(frozen=True, slots=True)
class Placement:
    name: str
    """In the file. Several placements may take rows of one tensor."""
    parameter: str | None
    """None for a tensor that is no parameter. `:gate` or `:up` follows the name of one that has those two halves."""
    shape: tuple[int, ...] | None = None
    """As stored. If it is None, decode checks it against the model."""
    rows: Order | None = None
    """The stored rows that make the parameter's, if they are not all of them in order."""
    input_order: Order | None = None
    """For each stored column, the input that it meets."""
    shift: float = 0.0
    """What the converter added to the values."""
    is_negated_exp: bool = False
    """The converter stored `-exp(value)`."""


def paired_rows(heads: int, size: int) -> Order:
    """Undoes the converter's moving of each head's rows of Q and K into rotary pairs."""
    return lambda: np.arange(heads * size).reshape(heads, size // 2, 2).swapaxes(1, 2).flatten()


@dataclass(frozen=True)
class Layer:
    """Names the tensors of one layer."""

    number: int
    entries: Mapping[str, Any]

    def has(self, name: str) -> bool:
        return f"blk.{self.number}.{name}" in self.entries

    def tensor(self, name: str, parameter: str | None, **more: Any) -> Placement:
        return Placement(f"blk.{self.number}.{name}", parameter and f"model.layers.{self.number}.{parameter}", **more)

    def modules(self, names: Mapping[str, str], within: str = "", **more: Any) -> Iterator[Placement]:
        """The weight of each module, and its bias if the file has one."""
        for name, module in names.items():
            yield (weight := self.tensor(f"{name}.weight", f"{within}{module}.weight", **more))
            if self.has(f"{name}.bias"):
                bias = self.tensor(f"{name}.bias", f"{within}{module}.bias", **more)
                yield replace(bias, shape=weight.shape and weight.shape[:1])

    def attention(self, within: str = "self_attn.", output: str = "o_proj") -> Iterator[Placement]:
        return self.modules({"attn_q": "q_proj", "attn_k": "k_proj", "attn_v": "v_proj", "attn_output": output}, within)

    def mlp(self, within: str, suffix: str = "") -> Iterator[Placement]:
        return self.modules({f"ffn_{role}{suffix}": f"{role}_proj" for role in ("gate", "up", "down")}, within)

    def experts(self, module: str) -> Iterator[Placement]:
        if self.has("ffn_gate_up_exps.weight"):
            stacks = {"ffn_gate_up_exps": "gate_up_proj{}"}
        elif self.has("ffn_gate_exps.weight"):
            stacks = {"ffn_gate_exps": "gate_up_proj{}:gate", "ffn_up_exps": "gate_up_proj{}:up"}
        else:
            stacks = {"ffn_up_exps": "up_proj{}"}
        for name, parameter in (stacks | {"ffn_down_exps": "down_proj{}"}).items():
            yield self.tensor(f"{name}.weight", f"{module}.{parameter.format('')}")
            if self.has(f"{name}.bias"):
                yield self.tensor(f"{name}.bias", f"{module}.{parameter.format('_bias')}")
