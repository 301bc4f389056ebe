"""Which tensors a model must have, under which names and in which shapes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .architectures import Architecture
from .config import EMBEDDING, HEAD, LONGROPE_TABLES, ROPE_FACTORS
from .faults import damaged, quoted, unsupported
from .header import TensorEntry


@dataclass(frozen=True, slots=True)
class Placement:
    """The place of one of the file's tensors in transformers' model."""

    parameter: str | None
    """None for a table of rotary factors, which is no parameter."""
    shape: tuple[int, ...]
    paired_heads: int = 0
    """The tensor's number of heads if its rows are stored in rotary pairs, and otherwise 0."""
    shift: float = 0.0


def place_tensors(
    architecture: Architecture, config: dict[str, Any], entries: Mapping[str, TensorEntry]
) -> dict[str, Placement]:
    """Map each tensor's name in the file to its place. Refuse a tensor that is missing, misshapen or left over."""
    placements = {}
    for name, placement in _expected(architecture, config, has_factors=ROPE_FACTORS in entries):
        if name not in entries:
            raise damaged(f"it lacks the tensor {name}")
        if (shape := entries[name].shape) != placement.shape:
            raise damaged(
                f"the tensor {name} has the shape {list(shape)}, but its keys call for {list(placement.shape)}"
            )
        placements[name] = placement
    if unknown := [name for name in entries if name not in placements]:
        raise unsupported(f"its tensor {quoted(unknown[0])} has no place in {architecture.class_name}")
    return placements


def _expected(
    architecture: Architecture, config: dict[str, Any], *, has_factors: bool
) -> Iterator[tuple[str, Placement]]:
    width, head, inner = config["hidden_size"], config["head_dim"], config["intermediate_size"]
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    queries, keys = heads["attn_q"] * head, heads["attn_k"] * head
    sizes = {"hidden": width, "head": head, "queries": queries, "keys": keys, "inner": inner}
    sizes |= {"qkv": queries + 2 * keys, "gate_up": 2 * inner}
    biased = set(architecture.biased).union(*(on for name, on in architecture.bias_switches.items() if config[name]))

    yield EMBEDDING, Placement("model.embed_tokens.weight", (config["vocab_size"], width))
    for layer in range(config["num_hidden_layers"]):
        for stored, (module, dimensions) in architecture.modules.items():
            name, parameter = f"blk.{layer}.{stored}", f"model.layers.{layer}.{module}"
            shape = tuple(sizes[each] for each in dimensions)
            paired = heads.get(stored, 0) if architecture.paired_rotary else 0
            shift = architecture.norm_shift if len(shape) == 1 else 0.0
            yield f"{name}.weight", Placement(f"{parameter}.weight", shape, paired, shift)
            if stored in biased:
                yield f"{name}.bias", Placement(f"{parameter}.bias", shape[:1], paired)
    yield "output_norm.weight", Placement("model.norm.weight", (width,), shift=architecture.norm_shift)
    if not config["tie_word_embeddings"]:
        yield HEAD, Placement("lm_head.weight", (config["vocab_size"], width))

    rope = config["rope_parameters"]
    table = Placement(None, (round(head * rope.get("partial_rotary_factor", 1)) // 2,))
    if rope.get("rope_type") == "longrope":
        yield from ((name, table) for name in LONGROPE_TABLES.values())
    elif has_factors and "rope_type" in rope:
        yield ROPE_FACTORS, table
