"""Builds transformers' definition of a model around tensors that were read and matrices that were not."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.logging import disable_progress_bar

from .....schemas.errors import SetupError
from ..experts import GroupedExperts, stacked_experts
from .stored import StoredMatrix, placeholder, refer

ExpertMatrices = dict[str, list[StoredMatrix]]
"""Each expert's matrix under `up`, `down` and, if it has one, `gate`."""


@dataclass
class Weights:
    """Names are as in a checkpoint of the text model, from which transformers may still rename them."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    matrices: dict[str, StoredMatrix] = field(default_factory=dict)
    experts: dict[str, ExpertMatrices] = field(default_factory=dict)
    """By the name of the module that holds them."""


def build_model(name: str, config: Any, weights: Weights, dtype: torch.dtype, *, groups_experts: bool) -> Any:
    """Experts that are among the tensors stay stacked, as transformers holds them, unless `groups_experts`."""
    marks = {key: placeholder(stored.shape, dtype) for key, stored in weights.matrices.items()}
    is_transposed = weights.experts and any(each.is_transposed for _, each in stacked_experts(empty_model(config)))
    for key, matrices in weights.experts.items():
        for stack, (count, *shape) in _stack_shapes(name, key, matrices).items():
            marks[f"{key}.{stack}"] = placeholder((count, *(shape[::-1] if is_transposed else shape)), dtype)
    disable_progress_bar()
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=weights.tensors | marks,
        dtype=dtype,
        attn_implementation="eager",
        output_loading_info=True,
    )
    # transformers would go on with random numbers in their place.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"the model {name} lacks {len(missing)} of its weights, among them {missing[0]}")
    model.requires_grad_(False)

    # A placeholder is known by its memory, whatever transformers has renamed it to.
    keys = {mark.data_ptr(): key for key, mark in marks.items()}
    unplaced = set(marks)

    def key_of(weight: Tensor) -> str:
        unplaced.discard(key := keys.get(weight.data_ptr(), ""))
        return key

    _place_matrices(model, weights.matrices, key_of)
    for path, module in list(stacked_experts(model)):
        stacks = [key_of(each) for each in module.parameters()]
        if stored := weights.experts.get(max(stacks).rpartition(".")[0]):
            model.set_submodule(path, _grouped(module, stored))
        elif groups_experts:
            model.set_submodule(path, _grouped(module, None))
    if changed := sorted(unplaced - _unused(model, report, unplaced)):
        raise SetupError(f"the model {name} cannot be served: transformers rearranges {changed[0]}, which is packed")
    return model.eval()


def empty_model(config: Any) -> Any:
    """The definition on the meta device, where its sizes allocate nothing."""
    with torch.device("meta"):
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](config)


def _stack_shapes(name: str, key: str, matrices: ExpertMatrices) -> dict[str, tuple[int, ...]]:
    shapes = {role: {(len(each), *stored.shape) for stored in each} for role, each in matrices.items()}
    up, down = shapes.get("up", set()), shapes.get("down", set())
    if len(up) != 1 or len(down) != 1 or shapes.get("gate", up) != up:
        raise SetupError(f"the model {name} is damaged: the experts of {key} lack a matrix, or differ in shape")
    ((count, outputs, inputs),) = up
    first = (
        {"gate_up_proj": (count, 2 * outputs, inputs)} if "gate" in shapes else {"up_proj": (count, outputs, inputs)}
    )
    return first | {"down_proj": down.pop()}


def _unused(model: Any, report: Mapping[str, Any], keys: set[str]) -> set[str]:
    """The keys that the model has no place for, such as those of a head for multi-token prediction."""
    unexpected = {each.partition("layers.")[2] or each for each in report["unexpected_keys"]}
    # The report leaves out those that the definition expects to find and to pass over.
    ignored = [each for part in (model, model.base_model) for each in part._keys_to_ignore_on_load_unexpected or ()]
    return {
        key
        for key in keys
        if (key.partition("layers.")[2] or key) in unexpected or any(re.search(each, key) for each in ignored)
    }


def _place_matrices(model: nn.Module, matrices: Mapping[str, StoredMatrix], key_of: Callable[[Tensor], str]) -> None:
    for path, module in list(model.named_modules()):
        for attribute, weight in module.named_parameters(recurse=False):
            if not (stored := matrices.get(key_of(weight) if weight.ndim == 2 else "")):
                continue
            if attribute == "weight" and (type(module) is nn.Linear or isinstance(module, nn.Embedding)):
                model.set_submodule(path, refer(module, stored))
            else:  # A router reads its weight itself.
                values = stored.values().float()
                weight.data = values if stored.input_order is None else values[:, stored.input_order.argsort()]


def _grouped(module: Any, stored: ExpertMatrices | None) -> GroupedExperts:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    stacks = dict(module.named_parameters())
    for key in stacks:
        delattr(module, key)
    weights = _by_role(
        module, *(stacks[key].mT if module.is_transposed else stacks[key] for key in (first, "down_proj"))
    )
    biases = _by_role(module, stacks[f"{first}_bias"], stacks["down_proj_bias"]) if module.has_bias else {}

    def linears(role: str) -> list[nn.Module]:
        found = [_linear(each, biases[role][at] if biases else None) for at, each in enumerate(weights.get(role, ()))]
        return list(map(refer, found, stored[role])) if stored and found else found

    return GroupedExperts(module, linears("gate"), linears("up"), linears("down"))


def _by_role(module: Any, first: Tensor, down: Tensor) -> dict[str, Tensor]:
    """The tensors are `[experts, outputs, ...]`."""
    if not module.has_gate:
        return {"up": first, "down": down}
    is_concatenated = getattr(module, "is_concatenated", not module.is_transposed)
    gate, up = first.chunk(2, 1) if is_concatenated else (first[:, ::2], first[:, 1::2])
    return {"gate": gate, "up": up, "down": down}


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    """This skips the constructor's random numbers, which would take seconds for a model's thousands of experts."""
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = weight.shape
    linear.weight = nn.Parameter(weight, requires_grad=False)
    linear.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))
    return linear
