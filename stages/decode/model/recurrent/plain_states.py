"""Recurrent layers in plain torch operators, token by token: they run on any device, and are the kernels' reference."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ...progress import LAYERS_RUN
from ..packing import PackedBatch
from .layer import Recur, RecurrentLayer, Rule, StateRow, state_row


class PlainStates:
    def __init__(self, layers: Sequence[RecurrentLayer], slot_count: int, device: torch.device) -> None:
        self._layers, self._slot_count = layers, slot_count
        self._slots = [torch.empty(slot_count, layer.slot_size, device=device) for layer in layers]

    def begin(self, batch: PackedBatch) -> Recur:
        rows = [state_row(row, self._slot_count) for row in batch.rows]
        lengths = [len(row.tokens) for row in batch.rows]

        def recur(index: int, inputs: Tensor) -> Tensor:
            LAYERS_RUN.value += 1
            layer, slots = self._layers[index], self._slots[index]
            parts = zip(rows, inputs.float().split(lengths), strict=True)
            return torch.cat([_advance(layer, slots, row, own) for row, own in parts]).to(inputs.dtype)

        return recur


def _advance(layer: RecurrentLayer, slots: Tensor, row: StateRow, new: Tensor) -> Tensor:
    seen, size = len(layer.taps) - 1, layer.state_size
    source = slots.new_zeros(layer.slot_size) if row.source is None else slots[row.source].clone()
    history = source[size : size + (seen + row.replayed) * layer.channels].view(-1, layer.channels)
    inputs = torch.cat([history, new])
    for save in row.saves:
        kept = inputs[save.position : None if save is row.saves[-1] else save.position + seen].flatten()
        slots[save.slot, size : size + len(kept)] = kept

    convolved = (inputs[:, : layer.convolved].unfold(0, seen + 1, 1) * layer.taps.T).sum(-1)
    convolved = convolved if layer.bias is None else convolved + layer.bias
    convolved = functional.silu(convolved) if layer.activates else convolved
    if layer.rule is Rule.CONVOLUTION:
        return convolved[row.replayed :]

    state, outputs = source[:size].view(layer.heads, layer.key_size, layer.value_size), []
    queries, keys, values, decays, gains = _updates(layer, convolved, inputs[seen:, layer.convolved :])
    for token in range(len(convolved) + 1):
        for save in row.saves:
            if save.position == token:
                slots[save.slot, :size] = state.flatten()
        if token < len(convolved):
            state *= decays[token]
            change = values[token] - keys[token] @ state if layer.rule is Rule.GATED_DELTA else values[token]
            state.baddbmm_(keys[token].mT, change * gains[token])
            outputs.append(queries[token] @ state)
    mixed = torch.stack(outputs) if layer.skips is None else torch.stack(outputs) + values * layer.skips[:, None, None]
    return mixed[row.replayed :].flatten(1)


def _updates(layer: RecurrentLayer, convolved: Tensor, gates: Tensor) -> list[Tensor]:
    """The queries, keys, values, decays and gains, each as `[tokens, heads, 1, size]`."""
    assert layer.rates is not None
    assert layer.step_biases is not None
    key_width, is_delta = layer.key_heads * layer.key_size, layer.rule is Rule.GATED_DELTA
    if is_delta:
        queries, keys, values = convolved.split([key_width, key_width, layer.output_width], 1)
    else:
        values, keys, queries = convolved.split([layer.output_width, key_width, key_width], 1)
    queries, keys = (each.unflatten(1, (layer.key_heads, -1)) for each in (queries, keys))
    if is_delta:
        queries, keys = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (queries, keys))
        queries = queries * layer.key_size**-0.5
    queries, keys = (each.repeat_interleave(layer.heads // layer.key_heads, 1) for each in (queries, keys))
    steps = functional.softplus(gates[:, : layer.heads] + layer.step_biases).clamp(*layer.step_limits)
    gains = gates[:, layer.heads :].sigmoid() if is_delta else steps
    parts = queries, keys, values, (steps * layer.rates).exp(), gains
    return [each.reshape(len(convolved), layer.heads, 1, -1) for each in parts]
