"""Replaces a model's linear layers and embedding with packed ones, one tensor at a time."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .....schemas.errors import SetupError
from ....checkpoint import Checkpoint
from ..experts import stacked_weights
from ..formats import FLOAT_FORMATS, Format
from ..loading.stored import StoredMatrix, stored_of
from .bindings import Kernels
from .build import cache_folder
from .host import Arena
from .linear import PackedEmbedding, PackedLinear
from .matrix import PackedMatrix
from .modules import WideningEmbedding
from .recipes import format_for
from .weight_cache import cache_path, load_or_make

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Weight:
    """One matrix: where it comes from, what it becomes, and the names of the modules that use it."""

    packed: PackedMatrix
    stored: StoredMatrix | None
    users: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Packer:
    kernels: Kernels
    checkpoint: Checkpoint
    quantization: str | None
    fast: bool
    """Whether products may be in integers, for which FP8 has to become Q8_0."""

    def pack(self, model: Any, rank: tuple[int, int]) -> list[PackedMatrix]:
        """`rank` is this process's tensor rank and their number, since each holds other weights."""
        weights = self._plan(model)
        self._log_costs(model, weights)
        cached = any(each.packed.format.dtype is None for each in weights) and self._map(model, weights, rank)
        arena = Arena()
        for weight in weights:
            if not cached:
                weight.packed.panels = arena.take(weight.packed.size)
                self._fill(model, weight)
            # Each original is freed as soon as it is replaced.
            for name in weight.users:
                model.set_submodule(name, _packed_module(model.get_submodule(name), weight.packed))
        return [each.packed for each in weights]

    def _plan(self, model: Any) -> list[_Weight]:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
        weights: dict[int, _Weight] = {}
        for name, module in model.named_modules():
            is_table = module is embedding or (isinstance(module, nn.Embedding) and "embed_tokens" in name)
            if type(module) is not nn.Linear and not (is_table and WideningEmbedding.can_replace(module)):
                continue
            if id(module.weight) not in weights:
                outputs, inputs = module.weight.shape
                stored = stored_of(module.weight)
                chosen = self._kept_format(stored) if stored else FLOAT_FORMATS[module.weight.dtype]
                if self.quantization and chosen.dtype:
                    is_head = module.weight is getattr(head, "weight", None)
                    chosen = (
                        format_for(self.quantization, name, inputs, layer_count=layer_count, is_head=is_head) or chosen
                    )
                weights[id(module.weight)] = _Weight(PackedMatrix(self.kernels, chosen, outputs, inputs), stored)
            weights[id(module.weight)].users.append(name)
        return list(weights.values())

    def _kept_format(self, stored: StoredMatrix) -> Format:
        """A type without a kernel goes to Q8_0, whose rounding is small beside that of any other quantized type."""
        if stored.format and not (stored.format is Format.FP8 and self.fast):
            return stored.format
        return Format.F32 if stored.shape[1] % Format.Q8_0.block_weights else Format.Q8_0

    def _fill(self, model: Any, weight: _Weight) -> None:
        if stored := weight.stored:
            rows = stored.read() if stored.format is weight.packed.format else stored.values()
        else:
            rows = model.get_submodule(weight.users[0]).weight
        is_quantized_here = rows.is_floating_point() and weight.packed.format.dtype is None
        if is_quantized_here and not all(bound.isfinite() for bound in rows.aminmax()):
            raise SetupError(f"the weights {weight.users[0]} of the model {self.checkpoint.name} are not all numbers")
        weight.packed.fill(rows)

    def _map(self, model: Any, weights: Sequence[_Weight], rank: tuple[int, int]) -> bool:
        def make() -> Iterator[Tensor]:
            log.info("packing the weights into %s; later starts will reuse them", path)
            started = time.monotonic()
            for weight in weights:
                weight.packed.panels = torch.empty(weight.packed.size, dtype=torch.uint8)
                self._fill(model, weight)
                yield weight.packed.panels
                weight.packed.panels = torch.empty(0, dtype=torch.uint8)
            log.info("packed the weights in %.0f s", time.monotonic() - started)

        files = [file.resolve() for file in self.checkpoint.weight_files]
        stamps = [(stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in (file.stat() for file in files)]
        plan = [(each.users, each.packed.format, each.packed.size) for each in weights]
        has_fp8 = any(each.packed.format is Format.FP8 for each in weights)
        slot = (files, self.quantization, has_fp8, model.dtype, self.kernels.panel_width, rank)
        try:
            path = cache_path(cache_folder() / "weights", slot, (stamps, plan))
            mapped = load_or_make(path, files[0], [each.packed.size for each in weights], make)
        except (OSError, RuntimeError) as error:
            log.warning("the packed weights stay in memory alone, and every start packs them again: %s", error)
            return False
        for weight, panels in zip(weights, mapped, strict=True):
            weight.packed.panels = panels
        return True

    def _log_costs(self, model: Any, weights: Sequence[_Weight]) -> None:
        widened: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        for each in weights:
            if each.stored and not each.stored.format:
                widened[each.stored.type_name].append((each.stored.nbytes, each.packed.size))
        for kind, sizes in widened.items():
            in_file, in_memory = (sum(column) / 1e6 for column in zip(*sizes, strict=True))
            log.warning(
                "%s has no kernel, so its %d tensors are held as Q8_0: %.0f MB in place of %.0f, read for each token",
                *(kind, len(sizes), in_memory, in_file),
            )
        if experts := stacked_weights(model):
            log.warning("these experts cannot be packed, and take %.0f MB in float32", experts * 4 / 1e6)
        totals: Counter[str] = Counter()
        for weight in weights:
            totals[weight.packed.format.name] += weight.packed.size
        log.info("weights: %s", ", ".join(f"{size / 1e6:.0f} MB of {name}" for name, size in totals.most_common()))


def _packed_module(original: nn.Module, packed: PackedMatrix) -> nn.Module:
    if isinstance(original, nn.Linear):
        return PackedLinear(packed, original.bias)
    return PackedEmbedding(packed, getattr(original, "scalar_embed_scale", 1.0))
