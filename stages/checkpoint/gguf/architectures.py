"""The architectures that are served, as data. To add one, add a row, perhaps a family, and a case to the tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from .families import gemma4, gpt_oss, lfm2, mamba2, qwen
from .families.common import Family
from .faults import quoted, unsupported
from .metadata import Metadata

Size = Literal["hidden", "head", "queries", "keys", "qkv", "inner", "gate_up"]
Module = tuple[str, tuple[Size, ...]]
"""A module's name within a layer of transformers' model, and the shape of its weight."""

_COMMON: dict[str, Module] = {
    "attn_norm": ("input_layernorm", ("hidden",)),
    "attn_output": ("self_attn.o_proj", ("hidden", "queries")),
    "ffn_norm": ("post_attention_layernorm", ("hidden",)),
    "ffn_down": ("mlp.down_proj", ("hidden", "inner")),
}
_SEPARATE: dict[str, Module] = _COMMON | {
    "attn_q": ("self_attn.q_proj", ("queries", "hidden")),
    "attn_k": ("self_attn.k_proj", ("keys", "hidden")),
    "attn_v": ("self_attn.v_proj", ("keys", "hidden")),
    "ffn_gate": ("mlp.gate_proj", ("inner", "hidden")),
    "ffn_up": ("mlp.up_proj", ("inner", "hidden")),
}
_FUSED: dict[str, Module] = _COMMON | {
    "attn_qkv": ("self_attn.qkv_proj", ("qkv", "hidden")),
    "ffn_up": ("mlp.gate_up_proj", ("gate_up", "hidden")),
}
_HEAD_NORMS: dict[str, Module] = {
    "attn_q_norm": ("self_attn.q_norm", ("head",)),
    "attn_k_norm": ("self_attn.k_norm", ("head",)),
}
_FOUR_NORMS: dict[str, Module] = {
    "post_attention_norm": ("post_attention_layernorm", ("hidden",)),
    "ffn_norm": ("pre_feedforward_layernorm", ("hidden",)),
    "post_ffw_norm": ("post_feedforward_layernorm", ("hidden",)),
}

_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION_BIAS = {"attention_bias": (*_QKV, "attn_output")}
_BOTH_BIASES = _ATTENTION_BIAS | {"mlp_bias": ("ffn_gate", "ffn_up", "ffn_down")}
_GEMMA_GELU = "gelu_pytorch_tanh"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    model_type: str
    class_name: str
    family: Family | None = None
    """It reads the layers, in place of `modules`, `biased` and `paired_rotary`."""
    modules: Mapping[str, Module] = field(default_factory=lambda: _SEPARATE)
    """A layer's modules, by their names under `blk.N.` in the file."""
    biased: tuple[str, ...] = ()
    """The modules that always have a bias."""
    bias_switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Fields of the config, each with the modules to which it gives a bias."""
    constants: Mapping[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    scalars: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    """Fields of the config, each with its key in the file and its value where that is absent."""
    paired_rotary: bool = False
    """The converter moved each head's rows of Q and K into rotary pairs."""
    partial_rotary: bool = False
    norm_shift: float = 0.0
    """What the converter added to the weights of the norms."""
    rope_theta: float = 10_000.0
    local_rope_theta: float | None = None
    """The rotary base of the sliding-window layers, if they have their own."""
    no_rope_period: int | None = None
    """One layer in so many has no rotary embedding."""
    sliding_period: int | None = None
    """One layer in so many sees the whole context, and the others a window. 0: all see a window."""
    default_window: int = 0
    scaled_by_width_at: int | None = None
    """The layer count of Gemma's 27B model, whose attention scale is width / heads. No key in the file says so."""
    end_of_text: str | None = None
    """A token that the family's generation config lists as an end, and the converter drops."""
    turn_ends: tuple[str, ...] = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>")
    """A file keeps one end token where a generation config lists several. These count if the template writes them."""


_llama_like = partial(Architecture, bias_switches=_BOTH_BIASES, paired_rotary=True)
_gemma_like = partial(Architecture, constants={"hidden_activation": _GEMMA_GELU}, norm_shift=1.0, end_of_text="<eos>")
_qwen_like = partial(Architecture, end_of_text="<|endoftext|>")
_qwen3_5_like = partial(_qwen_like, norm_shift=1.0, partial_rotary=True)
_nemotron_like = partial(Architecture, model_type="nemotron_h", class_name="NemotronHForCausalLM", partial_rotary=True)
_QWEN3 = _qwen_like(
    model_type="qwen3", class_name="Qwen3ForCausalLM", modules=_SEPARATE | _HEAD_NORMS, bias_switches=_ATTENTION_BIAS
)
_QWEN3_MOE = _qwen_like(
    model_type="qwen3_moe", class_name="Qwen3MoeForCausalLM", family=qwen.QWEN3_MOE, bias_switches=_ATTENTION_BIAS
)
_GRANITE_SCALARS = {
    "attention_multiplier": ("attention.scale", 1.0),
    "embedding_multiplier": ("embedding_scale", 1.0),
    "residual_multiplier": ("residual_scale", 1.0),
    "logits_scaling": ("logit_scale", 1.0),
}

ARCHITECTURES = {
    "llama": _llama_like(model_type="llama", class_name="LlamaForCausalLM", end_of_text="<|end_of_text|>"),
    "smollm3": _llama_like(model_type="smollm3", class_name="SmolLM3ForCausalLM", no_rope_period=4),
    "granite": _llama_like(model_type="granite", class_name="GraniteForCausalLM", scalars=_GRANITE_SCALARS),
    "granitehybrid": Architecture(
        model_type="granitemoehybrid",
        class_name="GraniteMoeHybridForCausalLM",
        family=mamba2.GRANITE_HYBRID,
        scalars=_GRANITE_SCALARS,
    ),
    "mistral3": _llama_like(model_type="llama", class_name="LlamaForCausalLM"),
    "qwen2": _qwen_like(model_type="qwen2", class_name="Qwen2ForCausalLM", biased=_QKV),
    "qwen3": _QWEN3,
    "qwen3vl": _QWEN3,
    "qwen3moe": _QWEN3_MOE,
    "qwen3vlmoe": _QWEN3_MOE,
    "qwen35": _qwen3_5_like(model_type="qwen3_5_text", class_name="Qwen3_5ForCausalLM", family=qwen.QWEN3_5),
    "qwen35moe": _qwen3_5_like(model_type="qwen3_5_moe_text", class_name="Qwen3_5MoeForCausalLM", family=qwen.QWEN3_5),
    # Its files part the projections as Qwen3.5 has them, and the two models differ in nothing else.
    "qwen3next": _qwen3_5_like(
        model_type="qwen3_5_moe_text", class_name="Qwen3_5MoeForCausalLM", family=qwen.QWEN3_NEXT
    ),
    "lfm2": Architecture(model_type="lfm2", class_name="Lfm2ForCausalLM", family=lfm2.LFM2),
    "lfm2moe": Architecture(model_type="lfm2_moe", class_name="Lfm2MoeForCausalLM", family=lfm2.LFM2),
    "nemotron_h": _nemotron_like(family=mamba2.NEMOTRON_H, end_of_text="</s>"),
    "nemotron_h_moe": _nemotron_like(family=mamba2.NEMOTRON_H, end_of_text="</s>"),
    "gpt-oss": Architecture(
        model_type="gpt_oss",
        class_name="GptOssForCausalLM",
        family=gpt_oss.GPT_OSS,
        sliding_period=2,
        end_of_text="<|endoftext|>",
        turn_ends=("<|return|>", "<|call|>"),  # Its `<|end|>` ends one message of a turn.
    ),
    "gemma": _gemma_like(model_type="gemma", class_name="GemmaForCausalLM", constants={"hidden_act": _GEMMA_GELU}),
    "gemma2": _gemma_like(
        model_type="gemma2",
        class_name="Gemma2ForCausalLM",
        modules=_SEPARATE | _FOUR_NORMS,
        scalars={
            "attn_logit_softcapping": ("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": ("final_logit_softcapping", 30.0),
        },
        sliding_period=2,
        default_window=4096,
        scaled_by_width_at=46,
    ),
    "gemma3": _gemma_like(
        model_type="gemma3_text",
        class_name="Gemma3ForCausalLM",
        modules=_SEPARATE | _FOUR_NORMS | _HEAD_NORMS,
        scalars={"final_logit_softcapping": ("final_logit_softcapping", None)},
        rope_theta=1_000_000.0,
        local_rope_theta=10_000.0,
        sliding_period=6,
        scaled_by_width_at=62,
    ),
    "gemma4": _gemma_like(
        model_type="gemma4_text",
        class_name="Gemma4ForCausalLM",
        family=gemma4.GEMMA4,
        scalars={"final_logit_softcapping": ("final_logit_softcapping", None)},
        norm_shift=0.0,
        rope_theta=1_000_000.0,
        local_rope_theta=10_000.0,
        sliding_period=6,
        turn_ends=("<turn|>", "<|tool_response>"),
    ),
    "phi3": Architecture(
        model_type="phi3",
        class_name="Phi3ForCausalLM",
        modules=_FUSED,
        partial_rotary=True,
        sliding_period=0,
        end_of_text="<|endoftext|>",
    ),
}

_OTHER_FILES = {
    "mmproj": "a vision or audio projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}


def identify(metadata: Metadata) -> str:
    """The name of the file's architecture, if it is one of ours."""
    kind = metadata.text("general.type", "model")
    if metadata.text("general.architecture", "") == "clip":
        kind = "mmproj"
    if kind in _OTHER_FILES:
        raise unsupported(f"it is {_OTHER_FILES[kind]}, and not a language model")
    if (name := metadata.text("general.architecture")) not in ARCHITECTURES:
        raise unsupported(f"its architecture {quoted(name)} is not one of {', '.join(ARCHITECTURES)}")
    keys = metadata.under(name)
    if keys.integer("expert_count", 0, least=0) and not ARCHITECTURES[name].family:
        raise unsupported(f"its architecture {quoted(name)} has experts, which are not read from GGUF")
    if not keys.flag("attention.causal", True) or keys.integer("pooling_type", 0, least=0):
        raise unsupported(f"it is an embedding model of the architecture {quoted(name)}, and generates no text")
    return name
