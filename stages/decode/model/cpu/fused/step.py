"""Builds the program of a decoder that is recognised by its modules, and runs it for each batch."""

from ctypes import addressof
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....progress import LAYERS_RUN
from ...packing import PackedBatch
from .. import bindings
from ..bindings import Kernels, ProgramStep, Rotary, address
from ..cache import KernelCache
from ..states import KernelStates
from .layers import Decoder, add_layer
from .program import Columns, Program, children_of, require, rms_norm

_FINAL_NORMS = {"norm", "norm_f", "embedding_norm"}
_LAYER_INPUTS = {"embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm"}
_PARTS = {"embed_tokens", "embeddings", "layers", "rotary_emb", *_FINAL_NORMS, *_LAYER_INPUTS}


class FusedStep:
    def __init__(self, kernels: Kernels, module: Any, cache: KernelCache, states: KernelStates | None) -> None:
        """Raises `UnfusableError`. The caller must still compare the results, as modules do not show all they do."""
        parts = children_of(module)
        is_known = "layers" in parts and parts.keys() <= _PARTS and len(_FINAL_NORMS & parts.keys()) == 1
        require(is_known, f"the decoder {type(module).__name__}")
        self._kernels, self._cache, self._states = kernels, cache, states
        self._module, self._program = module, Program()  # They own the memory that the operations point to.
        program = self._program
        self._hidden = hidden = program.new(module.config.hidden_size)
        self._embeddings = [(module.get_input_embeddings(), hidden)]
        program.scale(hidden, getattr(module, "embedding_multiplier", 1.0))
        layer_inputs = self._add_layer_inputs() if parts.keys() >= _LAYER_INPUTS else None
        rotations = _add_rotations(program, module) if "rotary_emb" in parts else None
        program.keep_results()

        decoder = Decoder(
            kernels, module.config, program, hidden, iter(cache.attentions), states.recurrences if states else []
        )
        for index, layer in enumerate(module.layers):
            decoder.rotations = rotations[index] if rotations else None
            decoder.layer_input = layer_inputs[index] if layer_inputs else None
            add_layer(decoder, layer)
        (final_norm,) = _FINAL_NORMS & parts.keys()
        program.normalize(hidden, decoder.norm(parts[final_norm]), in_place=True)
        self._operations = program.finish()
        needs = [(each.kind == bindings.RECUR, kernels.library.scratch_bytes(each)) for each in self._operations]
        self._scratch_bytes = max(size for _, size in needs)
        self._bytes_if_replayed = max(size * is_recurrent for is_recurrent, size in needs)
        self._room, self._scratch = torch.empty(0), torch.empty(0, dtype=torch.uint8)

    def __call__(self, batch: PackedBatch) -> Tensor:
        count, outputs = len(batch.tokens), np.array(batch.outputs, np.int64)
        in_full, in_window = self._cache.locate(batch)
        rows = self._states.locate(batch) if self._states else None
        # The room is kept between steps, because fresh memory of this size is faulted in page by page.
        if len(self._room) < (floats := count * self._program.floats_per_token):
            self._room = torch.empty(floats)
        if len(self._scratch) < (
            size := max(count * self._scratch_bytes, rows.work * self._bytes_if_replayed if rows else 0)
        ):
            self._scratch = torch.empty(size, dtype=torch.uint8)
        tokens = torch.from_numpy(np.array(batch.tokens, np.int64))
        for embedding, columns in self._embeddings:
            self._buffer(columns, count).copy_(embedding(tokens))
        tables = in_full.address, in_window and in_window.address, outputs.ctypes.data, rows and rows.address
        memory = address(self._room), address(self._scratch), addressof(LAYERS_RUN)
        step = ProgramStep(count, len(outputs), len(batch.rows), self._kernels.fast, *tables, *memory)
        self._kernels.library.run_program(self._operations, len(self._operations), step)
        return self._buffer(self._hidden, count)[: len(outputs)].clone()

    def _buffer(self, columns: Columns, count: int) -> Tensor:
        return self._room.as_strided((count, columns.width), (columns.stride, 1), columns.start * count)

    def _add_layer_inputs(self) -> list[Columns]:
        """Gemma 4 gives each layer a part of a second embedding, mixed with a projection of the first."""
        module, program, size = self._module, self._program, self._module.hidden_size_per_layer_input
        embedded = program.new(size * len(module.layers))
        self._embeddings.append((module.embed_tokens_per_layer, embedded))
        projected = program.product(self._hidden, module.per_layer_model_projection)
        program.scale(projected, module.per_layer_model_projection_scale)
        program.normalize(projected, rms_norm(module.per_layer_projection_norm, size), in_place=True)
        program.scale(program.accumulate(embedded, projected), module.per_layer_input_scale)
        return embedded.split(*[size] * len(module.layers))


def _add_rotations(program: Program, module: Any) -> list[Columns]:
    """Returns each layer's. Gemma has separate frequencies for each kind of layer."""
    rotary, kinds = module.rotary_emb, getattr(module.config, "layer_types", None)
    prefixes = (
        [f"{kind}_" for kind in kinds] if kinds and not hasattr(rotary, "inv_freq") else [""] * len(module.layers)
    )
    found = {}
    for prefix in sorted(set(prefixes)):
        require(hasattr(rotary, f"{prefix}inv_freq"), f"the rotary embedding {type(rotary).__name__}")
        frequencies = getattr(rotary, f"{prefix}inv_freq")
        described = Rotary(program.own(frequencies), getattr(rotary, f"{prefix}attention_scaling", 1.0))
        found[prefix] = program.add(bindings.FIND_ROTATIONS, program.new(2 * len(frequencies)), operand=described)
    return [found[prefix] for prefix in prefixes]
