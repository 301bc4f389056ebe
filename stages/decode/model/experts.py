"""A layer's experts as plain linear layers, so that each backend packs them as it packs any other."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class GroupedExperts(nn.Module):
    """Stands in for transformers' module of experts. Each expert runs once, on all the tokens that chose it."""

    def __init__(
        self, original: Any, gates: Sequence[nn.Module], ups: Sequence[nn.Module], downs: Sequence[nn.Module]
    ) -> None:
        """`original` must have lost its weights. Without `gates`, its activation applies to the results of `ups`."""
        super().__init__()
        self.gates, self.ups, self.downs = nn.ModuleList(gates), nn.ModuleList(ups), nn.ModuleList(downs)
        self.activate: Callable[[Tensor, Tensor | None], Tensor] = lambda first, up: _activate(original, first, up)
        self.constants: tuple[float, float] = getattr(original, "alpha", 0.0), getattr(original, "limit", 0.0)
        """The steepness and the limit of GPT-OSS's activation."""

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`chosen` and `weights` are `[tokens, experts for each]`."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self.ups)).tolist()
        groups = hidden[order // chosen.shape[1]].split(counts)
        results = torch.cat([self._run(expert, group) for expert, group in enumerate(groups) if len(group)])
        by_token = results[order.argsort()].view(*chosen.shape, -1)
        return (by_token * weights[..., None]).sum(1).to(hidden.dtype)

    def _run(self, expert: int, hidden: Tensor) -> Tensor:
        up = self.ups[expert](hidden)
        activated = self.activate(self.gates[expert](hidden), up) if self.gates else self.activate(up, None)
        result: Tensor = self.downs[expert](activated)
        return result


def stacked_experts(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """The modules in which transformers holds a layer's experts, if each expert is an MLP and no more."""
    for name, module in model.named_modules():
        if hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", False):
            stacks = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
            if {key.removesuffix("_bias") for key, _ in module.named_parameters()} == stacks:
                yield name, module


def stacked_weights(model: nn.Module) -> int:
    """How many weights are in stacks of matrices, which torch multiplies itself."""
    others = (module for module in model.modules() if not isinstance(module, nn.Conv1d))
    return sum(each.numel() for module in others for each in module.parameters(recurse=False) if each.ndim > 2)


def active_weights(decoder: Any) -> int:
    """How many weights a token meets, its embeddings aside."""
    config, count = decoder.config, decoder.num_parameters(exclude_embeddings=True)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    for module in decoder.modules():
        if chosen and isinstance(module, GroupedExperts):
            count -= sum(each.numel() for each in module.parameters()) * (len(module.ups) - chosen) // len(module.ups)
    return int(count)


def _activate(original: Any, first: Tensor, up: Tensor | None) -> Tensor:
    if up is None:
        activated: Tensor = original.act_fn(first)
    elif getattr(original, "is_concatenated", not original.is_transposed):
        activated = original._apply_gate(torch.cat([first, up], -1))
    else:
        activated = original._apply_gate(torch.stack([first, up], -1).flatten(-2))
    return activated
