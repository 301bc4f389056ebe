"""One model in one or several GGUF files. Opening it reads and checks the headers, and no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .architectures import ARCHITECTURES, identify
from .config import LONGROPE_TABLES, ROPE_FACTORS, block_count, build_config
from .faults import blaming, damaged, quoted
from .header import TensorEntry
from .layout import place_tensors
from .parts import Part, check_split
from .placement import Placement
from .tensors import GgufTensor
from .text import GgufText

_SAMPLING = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


class GgufModel:
    def __init__(self, files: Sequence[Path], sizes: Sequence[int] = ()) -> None:
        """`files` are the parts in order. If `sizes` gives their whole sizes, the files contain only their headers."""
        parts = [Part.open(file, sizes[number] if sizes else None) for number, file in enumerate(files)]
        check_split(parts)
        self._metadata = metadata = parts[0].metadata
        with blaming(files[0]):
            self.architecture = identify(metadata)
            family, entries = ARCHITECTURES[self.architecture], _by_name(parts)
            keys = metadata.under(self.architecture)
            self.config = build_config(family, keys, entries)
            placements = place_tensors(family, self.config, entries, block_count(keys))
            self.stored = {
                entry.name: GgufTensor(part, entry, Placement(entry.name, None))
                for part in parts
                for entry in part.header.entries
            }
            """Every tensor as it is stored, by its name in the file."""
            self.tensors: Mapping[str, GgufTensor] = {
                each.parameter: replace(self.stored[each.name], placement=each) for each in placements if each.parameter
            }
            """The parameters by their names in transformers' model, in the order of the layers."""
            self.text = GgufText(files[0], metadata, family, self.config["vocab_size"])
            self.config |= self.text.token_ids
            self.generation_config = self._sampling_defaults()

    @cached_property
    def rope_factors(self) -> NDArray[np.float32] | None:
        """The divisors of the rotary frequencies, as in Llama 3.1. They are stored as a tensor, and not in `config`."""
        return self._table(ROPE_FACTORS) if ROPE_FACTORS in self.stored else None

    def config_with_tables(self) -> dict[str, Any]:
        """`config`, with the LongRoPE factors that the file keeps among the weights."""
        tables = {field: self._table(name).tolist() for field, name in LONGROPE_TABLES.items() if name in self.stored}
        return self.config | {"rope_parameters": self.config["rope_parameters"] | tables}

    def hyperparameters(self) -> str:
        """The architecture's raw keys, for the revision hash, which must not change when our reading of them does."""
        return repr(self._metadata.under(self.architecture).literal())

    def _table(self, name: str) -> NDArray[np.float32]:
        tensor = self.stored[name]
        values = tensor.values()
        with blaming(tensor.part.path):
            if not (np.isfinite(values) & (values > 0)).all():
                raise damaged(f"{name} holds a factor that is not a positive number")
        return values

    def _sampling_defaults(self) -> dict[str, Any]:
        keys = self._metadata.under("general.sampling")
        defaults: dict[str, Any] = {name: keys.real(key) for name, key in _SAMPLING.items() if key in keys}
        return defaults | ({"top_k": keys.integer("top_k", least=-1)} if "top_k" in keys else {})


def _by_name(parts: Sequence[Part]) -> dict[str, TensorEntry]:
    entries: dict[str, TensorEntry] = {}
    for part in parts:
        for entry in part.header.entries:
            if entries.setdefault(entry.name, entry) is not entry:
                raise damaged(f"it has the tensor {quoted(entry.name)} twice")
    return entries
