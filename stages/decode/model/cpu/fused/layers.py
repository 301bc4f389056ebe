"""The operations of a decoder's layer, for each arrangement of norms, mixer and MLP. To add one, add a function."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ...recurrent.layer import Mixer
from ..bindings import Attention, Kernels, Recurrence, Router
from . import feed_forward, mixers
from .program import Columns, Program, RmsNorm, activation_of, children_of, require, rms_norm

_MIXERS = {"self_attn", "linear_attn", "conv", "mamba"}


@dataclass
class Decoder:
    """What the layers of one decoder share, while their operations are added to its program."""

    kernels: Kernels
    config: Any
    program: Program
    hidden: Columns
    attentions: Iterator[Attention]
    recurrences: list[Recurrence]
    rotations: Columns | None = None
    layer_input: Columns | None = None
    """The current layer's part of Gemma 4's second embedding."""

    def norm(self, module: Any) -> RmsNorm:
        return rms_norm(module, self.hidden.width)

    def add_result(self, inputs: Columns, last: Any, scale: float = 1.0, norm: Any = None) -> None:
        """Add a block's last projection to the hidden state, which ends the block."""
        if norm:
            result = self.program.normalize(self.program.product(inputs, last), self.norm(norm), in_place=True)
            self.program.accumulate(self.hidden, result, scale)
        else:
            self.program.product(inputs, last, into=self.hidden, scale=scale)
        self.program.free_results()

    def add_mixer(self, module: Any, norm: Any, scale: float = 1.0, output_norm: Any = None) -> None:
        start = self.program, module, self.hidden, self.norm(norm)
        if isinstance(module, Mixer):
            mixed = mixers.recurrent(*start, self.recurrences[module.index])
        else:
            layer = next(self.attentions, None)
            require(layer, "fewer attention layers than attention modules")
            assert layer is not None
            mixed = mixers.attention(*start, layer, self.rotations)
        self.add_result(*mixed, scale, output_norm)

    def add_feed_forward(self, module: Any, norm: Any, scale: float = 1.0, shared: Any = None) -> None:
        """`shared` is an MLP whose result is added to that of the experts in `module`."""
        program = self.program
        if not hasattr(module, "experts"):
            self.add_result(*feed_forward.mlp(program, module, self.hidden, self.norm(norm)), scale)
            return
        normalized = program.normalize(self.hidden, self.norm(norm))
        result = feed_forward.mixture(program, self.kernels, self.config.model_type, module, normalized)
        if shared:
            program.product(*feed_forward.mlp(program, shared, normalized, None), into=result)
        program.accumulate(self.hidden, result, scale)
        program.free_results()


def add_layer(decoder: Decoder, layer: Any) -> None:
    parts = children_of(layer)
    names = frozenset("mixer" if name in _MIXERS else name for name in parts)
    add = _add_gemma4 if decoder.config.model_type.startswith("gemma4") else _ARRANGEMENTS.get(names)
    require(add and len(names) == len(parts), f"the layer {type(layer).__name__}")
    assert add is not None
    add(decoder, layer, next((parts[name] for name in _MIXERS & parts.keys()), None))


def _add_llama(decoder: Decoder, layer: Any, mixer: Any) -> None:
    scale, parts = getattr(layer, "residual_multiplier", 1.0), children_of(layer)
    decoder.add_mixer(mixer, layer.input_layernorm, scale)
    first, *shared = (parts[name] for name in ("mlp", "block_sparse_moe", "shared_mlp") if name in parts)
    decoder.add_feed_forward(first, layer.post_attention_layernorm, scale, *shared)


def _add_lfm2(decoder: Decoder, layer: Any, mixer: Any) -> None:
    decoder.add_mixer(mixer, layer.operator_norm)
    decoder.add_feed_forward(layer.feed_forward, layer.ffn_norm)


def _add_nemotron_h(decoder: Decoder, layer: Any, _: Any) -> None:
    mixes_tokens = isinstance(layer.mixer, Mixer) or hasattr(layer.mixer, "q_proj")
    (decoder.add_mixer if mixes_tokens else decoder.add_feed_forward)(layer.mixer, layer.norm)


def _add_gemma2(decoder: Decoder, layer: Any, mixer: Any) -> None:
    decoder.add_mixer(mixer, layer.input_layernorm, output_norm=layer.post_attention_layernorm)
    inner = feed_forward.mlp(decoder.program, layer.mlp, decoder.hidden, decoder.norm(layer.pre_feedforward_layernorm))
    decoder.add_result(*inner, norm=layer.post_feedforward_layernorm)


def _add_gemma4(decoder: Decoder, layer: Any, mixer: Any) -> None:
    program, hidden = decoder.program, decoder.hidden
    if layer.enable_moe_block:
        decoder.add_mixer(mixer, layer.input_layernorm, output_norm=layer.post_attention_layernorm)
        _add_gemma4_experts(decoder, layer)
    else:
        _add_gemma2(decoder, layer, mixer)
    if decoder.layer_input:
        gates = program.product(hidden, layer.per_layer_input_gate)
        gated = program.gate(gates, decoder.layer_input, activation_of(layer.act_fn))
        decoder.add_result(gated, layer.per_layer_projection, norm=layer.post_per_layer_input_norm)
    program.scale(hidden, float(layer.layer_scalar))


def _add_gemma4_experts(decoder: Decoder, layer: Any) -> None:
    program, hidden, router, norm = decoder.program, decoder.hidden, layer.router, decoder.norm
    dense = program.product(*feed_forward.mlp(program, layer.mlp, hidden, norm(layer.pre_feedforward_layernorm)))
    logits = program.product(hidden, router.proj, norm=RmsNorm(router.scale * router.scalar_root_size, router.eps))
    described = Router(scales=program.own(router.per_expert_scale), normalizes=True)
    inputs = program.normalize(hidden, norm(layer.pre_feedforward_layernorm_2))
    routed = feed_forward.routed_experts(
        program, layer.experts, inputs, logits, described, decoder.config.top_k_experts
    )
    program.normalize(dense, norm(layer.post_feedforward_layernorm_1), in_place=True)
    program.accumulate(dense, program.normalize(routed, norm(layer.post_feedforward_layernorm_2), in_place=True))
    program.accumulate(hidden, program.normalize(dense, norm(layer.post_feedforward_layernorm), in_place=True))
    program.free_results()


_LLAMA = frozenset({"mixer", "input_layernorm", "post_attention_layernorm"})
# By the names of a layer's modules, where `mixer` stands for attention or a recurrent layer.
_ARRANGEMENTS: dict[frozenset[str], Callable[[Decoder, Any, Any], None]] = {
    _LLAMA | {"mlp"}: _add_llama,
    _LLAMA | {"shared_mlp"}: _add_llama,
    _LLAMA | {"block_sparse_moe"}: _add_llama,
    _LLAMA | {"block_sparse_moe", "shared_mlp"}: _add_llama,
    _LLAMA | {"mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm"}: _add_gemma2,
    frozenset({"mixer", "operator_norm", "ffn_norm", "feed_forward"}): _add_lfm2,
    frozenset({"mixer", "norm"}): _add_nemotron_h,
}
