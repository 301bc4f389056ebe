"""The operations of an MLP, and of a mixture of experts with its router."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...experts import GroupedExperts
from ...formats import Format
from .. import bindings
from ..bindings import Activation, Experts, Kernels, Router
from ..linear import PackedLinear
from ..matrix import PackedMatrix
from .program import Columns, Program, RmsNorm, activation_of, children_of, matrices_of, require

# Each kind of MLP's first projections and its last one. Where there is one first and no gate, it may hold both.
_MLPS = [
    (("gate_proj", "up_proj"), "down_proj"),
    (("w1", "w3"), "w2"),
    (("up_proj",), "down_proj"),
    (("gate_up_proj",), "down_proj"),
    (("input_linear",), "output_linear"),
]
_ACTIVATION_NAMES = {"act_fn", "activation", "activation_fn"}
_OF_A_MIXTURE = {"experts", "gate", "router", "shared_expert", "shared_experts", "shared_expert_gate"}
# A self-check cannot tell a router from one that differs for rare tokens, so these go by the model's name.
_SOFTMAX_ROUTERS = {"qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "mixtral", "olmoe", "gpt_oss"}
_SOFTMAX_ROUTERS |= {"granitemoe", "granitemoeshared", "granitemoehybrid"}
_SIGMOID_EPSILONS = {"nemotron_h": 1e-20, "lfm2_moe": 1e-6}


def mlp(program: Program, module: Any, hidden: Columns, norm: RmsNorm | None) -> tuple[Columns, Any]:
    """Returns what the last projection takes, and that projection."""
    parts = children_of(module)
    kinds = [(firsts, last) for firsts, last in _MLPS if {*firsts, last} == parts.keys() - _ACTIVATION_NAMES]
    require(kinds, f"the MLP {type(module).__name__}")
    firsts, last = [parts[name] for name in kinds[0][0]], parts[kinds[0][1]]
    activation = activation_of(next((parts[name] for name in _ACTIVATION_NAMES & parts.keys()), functional.silu))
    if kinds[0][0][0] in ("gate_up_proj", "input_linear"):
        both = program.product(hidden, *firsts, norm=norm)
        gates, values = both.split(both.width // 2, both.width // 2)
        return program.gate(gates, values, activation), last
    return program.product(hidden, *firsts, norm=norm, activation=activation), last


def mixture(program: Program, kernels: Kernels, model_type: str, module: Any, normalized: Columns) -> Columns:
    """The result of a block with a router, experts, and perhaps an expert that every token shares."""
    parts = children_of(module)
    router = parts.get("gate") or parts.get("router")
    is_known = model_type in _SOFTMAX_ROUTERS or (
        model_type in _SIGMOID_EPSILONS and getattr(router, "num_group", 1) == 1
    )
    require(is_known and router and parts.keys() <= _OF_A_MIXTURE, f"the mixture {type(module).__name__}")
    assert router is not None
    logits = program.product(normalized, _packed(kernels, router.weight, getattr(router, "bias", None)))
    bias = getattr(router, "e_score_correction_bias", getattr(module, "expert_bias", None))
    described = Router(
        bias=program.own(bias),
        scales=program.own(torch.full((logits.width,), float(getattr(router, "routed_scaling_factor", 1)))),
        by_sigmoid=model_type in _SIGMOID_EPSILONS,
        normalizes=getattr(router, "norm_topk_prob", True),
        epsilon=_SIGMOID_EPSILONS.get(model_type, 0),
    )
    result = routed_experts(program, parts["experts"], normalized, logits, described, router.top_k)
    if shared := parts.get("shared_expert") or parts.get("shared_experts"):
        extra = program.product(*mlp(program, shared, normalized, None))
        if gate := parts.get("shared_expert_gate"):
            program.gate(program.product(normalized, gate), extra, Activation(bindings.SIGMOID))
        program.accumulate(result, extra)
    return result


def routed_experts(
    program: Program, experts: Any, inputs: Columns, logits: Columns, router: Router, chosen: int
) -> Columns:
    require(isinstance(experts, GroupedExperts), f"the experts {type(experts).__name__}")
    count, has_gate = len(experts.ups), bool(experts.gates)
    require(chosen <= count == logits.width <= bindings.MAX_EXPERTS, f"{count} experts")
    firsts = [matrices_of(each, inputs.width) for each in (experts.gates, experts.ups) if each]
    downs = matrices_of(experts.downs, firsts[0][0].outputs)
    in_turn = [matrix for own in zip(*firsts, downs, strict=True) for matrix in own]
    described = Experts((bindings.Matrix * len(in_turn))(*in_turn), count, has_gate)
    if all(experts.constants):
        activation = Activation(bindings.CLAMPED_SILU, *experts.constants)
    else:
        activation = activation_of(lambda gates: experts.activate(gates, torch.ones_like(gates) if has_gate else None))
    choices = program.add(bindings.ROUTE, program.new(2 * chosen), logits, operand=router)
    return program.add(
        bindings.MIX_EXPERTS, program.new(downs[0].outputs), inputs, choices, described, activation=activation
    )


def _packed(kernels: Kernels, weight: Tensor, bias: Tensor | None) -> PackedLinear:
    matrix = PackedMatrix(kernels, Format.F32, *weight.shape)
    matrix.panels = torch.empty(matrix.size, dtype=torch.uint8)
    matrix.fill(weight)
    return PackedLinear(matrix, bias)
