"""Which tensors a model must have, under which names and in which shapes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .architectures import Architecture
from .config import EMBEDDING, HEAD, LONGROPE_TABLES, ROPE_FACTORS
from .faults import damaged, quoted, unsupported
from .header import TensorEntry
from .placement import Layer, Placement, paired_rows

_LAYER_NUMBER = re.compile(r"blk\.(\d{1,9})\.")


def place_tensors(
    architecture: Architecture, config: dict[str, Any], entries: Mapping[str, TensorEntry], block_count: int
) -> list[Placement]:
    """Refuse a tensor that is missing, misshapen or left over."""
    placements = []
    for placement in _expected(architecture, config, entries):
        if (name := placement.name) not in entries:
            raise damaged(f"it lacks the tensor {name}")
        if placement.shape and (shape := entries[name].shape) != placement.shape:
            raise damaged(
                f"the tensor {name} has the shape {list(shape)}, but its keys call for {list(placement.shape)}"
            )
        placements.append(placement)
    placed = {each.name for each in placements}
    for name in entries:
        # The blocks after the model's own layers predict further tokens, and are not run.
        is_extra = (found := _LAYER_NUMBER.match(name)) and config["num_hidden_layers"] <= int(found[1]) < block_count
        if name not in placed and not is_extra:
            raise unsupported(f"its tensor {quoted(name)} has no place in {architecture.class_name}")
    return placements


def _expected(
    architecture: Architecture, config: dict[str, Any], entries: Mapping[str, TensorEntry]
) -> Iterator[Placement]:
    family, table = architecture.family, (config["vocab_size"], config["hidden_size"])
    outside: dict[str, str | None] = {EMBEDDING: "model.embed_tokens.weight", "output_norm.weight": "model.norm.weight"}
    outside |= family.outside(entries, config) if family else {}
    yield Placement(EMBEDDING, outside.pop(EMBEDDING), table)
    for number in range(config["num_hidden_layers"]):
        layer = Layer(number, entries)
        yield from family.layer(layer, config) if family else _dense_layer(architecture, layer, config)
    if final_norm := outside.pop("output_norm.weight"):
        yield Placement("output_norm.weight", final_norm, table[1:], shift=architecture.norm_shift)
    yield from (Placement(name, parameter) for name, parameter in outside.items())
    if not config["tie_word_embeddings"]:
        yield Placement(HEAD, "lm_head.weight", table)

    rope = config["rope_parameters"]
    shape = (round(config.get("global_head_dim", config["head_dim"]) * rope.get("partial_rotary_factor", 1)) // 2,)
    if rope.get("rope_type") == "longrope":
        yield from (Placement(name, None, shape) for name in LONGROPE_TABLES.values())
    elif ROPE_FACTORS in entries and ("rope_type" in rope or "global_head_dim" in config):
        yield Placement(ROPE_FACTORS, None, shape)


def _dense_layer(architecture: Architecture, layer: Layer, config: dict[str, Any]) -> Iterator[Placement]:
    width, head, inner = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    queries, keys = heads["attn_q"] * head, heads["attn_k"] * head
    sizes = {"hidden": width, "head": head, "queries": queries, "keys": keys, "inner": inner}
    sizes |= {"qkv": queries + 2 * keys, "gate_up": 2 * inner}
    biased = set(architecture.biased).union(*(on for name, on in architecture.bias_switches.items() if config[name]))
    for name, (module, dimensions) in architecture.modules.items():
        shape = tuple(sizes[each] for each in dimensions)
        rows = paired_rows(heads[name], head) if architecture.paired_rotary and name in heads else None
        shift = architecture.norm_shift if len(shape) == 1 else 0.0
        yield layer.tensor(f"{name}.weight", f"{module}.weight", shape=shape, rows=rows, shift=shift)
        if name in biased:
            yield layer.tensor(f"{name}.bias", f"{module}.bias", shape=shape[:1], rows=rows)
