"""Transformers' own forward pass in float32, for a model whose weights fit on the device only in 16 bits.

Its eager attention rounds scores to 16 bits. Where keys are large, as in Qwen2, that is less exact than our kernels,
and would have a sound model refused.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..block_modules import BlockEmbedding
from ..probe import plain_logits


def float32_logits(model: Any, tokens: list[int], device: torch.device) -> Tensor:
    """One layer at a time is widened. The embedding and the output layer, which are the largest, stay as they are."""
    head = model.get_output_embeddings()
    stored: dict[nn.Parameter, Tensor] = {}

    def widen(part: nn.Module, *_: Any) -> None:
        for weight in part.parameters():
            if weight.is_floating_point():
                stored[weight], weight.data = weight.data, weight.data.float()

    def restore(*_: Any) -> None:
        while stored:
            weight, values = stored.popitem()
            weight.data = values  # The very tensor, since it may be a view of a joined matrix.

    with ExitStack() as hooks:
        hooks.callback(restore)
        for part in _parts(model):
            if part is head:
                hooks.enter_context(head.register_forward_pre_hook(lambda _, given: given[0].to(head.weight.dtype)))
            elif isinstance(part, nn.Embedding | BlockEmbedding):
                hooks.enter_context(part.register_forward_hook(lambda _, given, rows: rows.float()))
            else:
                hooks.enter_context(part.register_forward_pre_hook(widen))
                hooks.enter_context(part.register_forward_hook(restore))
        return plain_logits(model, tokens, device)


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """The modules to widen: each layer whole, as some read their children's weights, and the leaves outside them."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from child
        elif any(True for _ in child.children()):
            yield from _parts(child)
        else:
            yield child
