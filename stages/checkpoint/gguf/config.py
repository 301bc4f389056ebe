"""Builds the equivalent of the model's config.json from a GGUF header."""

from collections.abc import Mapping
from typing import Any

from .architectures import Architecture
from .faults import damaged, quoted, unsupported
from .header import TensorEntry
from .metadata import Metadata
from .placement import Layer

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_FACTORS = "rope_freqs.weight"
LONGROPE_TABLES = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}

_MAX_LAYERS = 1024
_MAX_VOCABULARY = 2**21
_YARN_OPTIONS = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def build_config(architecture: Architecture, keys: Metadata, entries: Mapping[str, TensorEntry]) -> dict[str, Any]:
    """`keys` are those under the architecture's name. The tensors' shapes are checked against the result later."""
    config: dict[str, Any] = {"model_type": architecture.model_type, "architectures": [architecture.class_name]}
    config |= _sizes(keys, entries)
    config |= architecture.constants
    epsilon = "attention.layer_norm_rms_epsilon"
    if epsilon not in keys and architecture.model_type == "nemotron_h":  # Its files with experts name it otherwise.
        epsilon = "attention.layer_norm_epsilon"
    config["rms_norm_eps"] = keys.positive(epsilon)
    config["tie_word_embeddings"] = HEAD not in entries
    for name, modules in architecture.bias_switches.items():
        config[name] = any(f"blk.0.{module}.bias" in entries for module in modules)
    for name, (key, default) in architecture.scalars.items():
        config[name] = keys.real(key, default or 0.0) or default
    depth = config["num_hidden_layers"]
    if architecture.scaled_by_width_at:
        by_width = depth == architecture.scaled_by_width_at
        width_share = config["hidden_size"] // config["num_attention_heads"]
        config["query_pre_attn_scalar"] = width_share if by_width else config["head_dim"]
    config |= _windows(architecture, keys, depth)
    config |= _rotary_layers(architecture, keys, depth)
    config |= _rope(architecture, keys, entries, config["head_dim"])
    if architecture.family:
        config |= architecture.family.configure(keys, [Layer(number, entries) for number in range(depth)], config)
    if "attention.temperature_scale" in keys and config["rope_parameters"].get("rope_type") == "yarn":
        config |= _ministral3(keys, config["rope_parameters"])
    return config


def block_count(keys: Metadata) -> int:
    return keys.integer("block_count", most=_MAX_LAYERS)


def _ministral3(keys: Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    """Ministral 3 is Mistral with queries that grow with their position."""
    scales = {"mscale": 1.0, "mscale_all_dim": keys.real("rope.scaling.yarn_log_multiplier", 1.0)}
    scales["llama_4_scaling_beta"] = keys.real("attention.temperature_scale")
    return {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "rope_parameters": rope | scales}


def _sizes(keys: Metadata, entries: Mapping[str, TensorEntry]) -> dict[str, int]:
    if EMBEDDING not in entries:
        raise unsupported(f"it has no {EMBEDDING}" if entries else "it holds no weights")
    if (vocabulary_size := entries[EMBEDDING].shape[0]) > _MAX_VOCABULARY:
        raise damaged(f"it claims {vocabulary_size} tokens")
    if keys.integer("vocab_size", vocabulary_size) != vocabulary_size:
        raise damaged(f"{keys.prefix}vocab_size differs from the {vocabulary_size} rows of {EMBEDDING}")
    width, heads = keys.integer("embedding_length"), keys.integer("attention.head_count")
    depth = block_count(keys) - keys.integer("nextn_predict_layers", 0, least=0, most=block_count(keys) - 1)
    key_heads = max(keys.for_each("attention.head_count_kv", depth, heads))
    head_size = keys.integer("attention.key_length", width // heads)
    if heads % key_heads or head_size % 2:
        raise damaged(f"it claims {heads} heads of {head_size} values, with {key_heads} key heads")
    if keys.integer("attention.value_length", head_size) != head_size:
        raise unsupported("its keys and values differ in size")
    return {
        "vocab_size": vocabulary_size,
        "hidden_size": width,
        "intermediate_size": max(
            keys.for_each("feed_forward_length", depth, width if "expert_count" in keys else None)
        ),
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.integer("context_length", least=2),
    }


def _all_but_each(period: int, depth: int) -> list[bool]:
    return [not period or (layer + 1) % period != 0 for layer in range(depth)]


def _windows(architecture: Architecture, keys: Metadata, depth: int) -> dict[str, Any]:
    if architecture.sliding_period is None:
        return {}
    window = keys.integer("attention.sliding_window", architecture.default_window, least=0)
    if not architecture.sliding_period:
        return {"sliding_window": window or None}
    if not window:
        # transformers builds a sliding mask even where no layer uses it, so the window stays at its default.
        return {"layer_types": ["full_attention"] * depth}
    key = "attention.sliding_window_pattern"
    if keys.is_list(key):
        sliding = list(keys.numbers(key, depth))
    else:
        sliding = _all_but_each(keys.integer(key, architecture.sliding_period, least=0), depth)
    kinds = ["sliding_attention" if slides else "full_attention" for slides in sliding]
    return {"sliding_window": window, "layer_types": kinds}


def _rotary_layers(architecture: Architecture, keys: Metadata, depth: int) -> dict[str, Any]:
    if "attention.rope_pattern" in keys:
        rotary = [bool(each) for each in keys.numbers("attention.rope_pattern", depth)]
    else:
        rotary = _all_but_each(architecture.no_rope_period or 0, depth)
    if architecture.no_rope_period:
        return {"no_rope_layers": list(map(int, rotary))}  # Despite the name, 1 means that the layer has it.
    # Granite's files mark layers without rotary embeddings by `finetuned`, which means something else elsewhere.
    if not all(rotary) or (architecture.model_type == "granite" and not keys.flag("rope.scaling.finetuned", True)):
        raise unsupported("it has layers without rotary embeddings, which its architecture does not")
    return {}


def _rope(
    architecture: Architecture, keys: Metadata, entries: Mapping[str, TensorEntry], head_size: int
) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_theta": keys.positive("rope.freq_base", architecture.rope_theta)}
    rope |= _scaling(keys, has_tables=any(name in entries for name in LONGROPE_TABLES.values()))
    if (rotated := keys.integer("rope.dimension_count", head_size, most=head_size)) != head_size:
        if not architecture.partial_rotary or rotated % 2:
            raise unsupported(f"it rotates {rotated} of each head's {head_size} values")
        rope["partial_rotary_factor"] = rotated / head_size
    if architecture.local_rope_theta:
        local_theta = keys.positive("rope.freq_base_swa", architecture.local_rope_theta)
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": local_theta}}
    config: dict[str, Any] = {"rope_parameters": rope}
    # Phi-3's configuration overrides the length in its rope parameters with this one.
    if architecture.partial_rotary and "rope.scaling.original_context_length" in keys:
        config["original_max_position_embeddings"] = keys.integer("rope.scaling.original_context_length")
    return config


def _scaling(keys: Metadata, *, has_tables: bool) -> dict[str, Any]:
    scaling = keys.under("rope.scaling")
    kind = "longrope" if has_tables else scaling.text("type", "linear")
    factor = scaling.real("factor", keys.real("rope.scale_linear", 0.0))  # The second is its name in older files.
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return {"rope_type": "default"}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn" and not has_tables:
        raise unsupported(f"it has the rope scaling {quoted(kind)}")
    original = scaling.integer("original_context_length", least=2)
    rope: dict[str, Any] = {"rope_type": kind, "original_max_position_embeddings": original}
    if has_tables:
        rope["factor"] = keys.integer("context_length") / original
        return rope | ({"attention_factor": scaling.positive("attn_factor")} if "attn_factor" in scaling else {})
    rope |= {name: scaling.positive(key) for name, key in _YARN_OPTIONS.items() if key in scaling}
    return rope | {"factor": scaling.positive("factor"), "truncate": scaling.flag("yarn_truncate", True)}
