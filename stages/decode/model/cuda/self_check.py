"""Compares each fast path with a plainer one, on the device that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace

import torch

from ...batch import Row
from ..attention import AttentionLayer, PagedCache
from ..backend import Step
from ..packing import PAGE_SIZE, pack
from ..plain_cache import PlainCache
from ..probe import PROBE_PAGES, agree, probe_tokens
from .layout import LONGEST_NARROW_ROW

CHECK_PAGES = 10
CHECK_LENGTH = 8 * PAGE_SIZE
_WINDOW = 40
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def attention_agrees(
    create_cache: Callable[[Sequence[AttentionLayer]], PagedCache],
    layers: Sequence[AttentionLayer],
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """For each kind of layer: a prefill, then verification and decode across page edges, against float32."""
    kinds = {astuple(replace(layer, sinks=None)): layer for layer in layers}.values()
    layers = [replace(layer, window=layer.window and _WINDOW) for layer in kinds]
    fast, plain = create_cache(layers), PlainCache(layers, CHECK_PAGES, device, torch.float32)
    long, short, prompt = [7, 2, 9, 0, 4, 3], [5, 1], LONGEST_NARROW_ROW + 14
    steps = [
        [Row([0] * prompt, 0, long, 0), Row([0] * PAGE_SIZE, 0, short, 0)],
        [Row([0], PAGE_SIZE, short, 0), Row([0] * 5, prompt, long, 0)],
    ]
    random = torch.Generator().manual_seed(0)
    for batch in (pack(rows, CHECK_PAGES) for rows in steps):
        attend, reference = fast.begin(batch), plain.begin(batch)
        for index, layer in enumerate(layers):
            shapes = (layer.heads, layer.key_size), (layer.kv_heads, layer.key_size), (layer.kv_heads, layer.value_size)
            states = [torch.randn(len(batch.tokens), *shape, generator=random).to(device, dtype) for shape in shapes]
            expected = reference(index, *(each.float() for each in states))
            errors = (attend(index, *states).float() - expected).norm(dim=(1, 2))
            if not (errors <= _TOLERANCE[dtype] * expected.norm(dim=(1, 2))).all():
                return False
    return True


def steps_agree(fast: Step, plain: Step, vocabulary_size: int, dtype: torch.dtype) -> bool:
    tokens = probe_tokens(vocabulary_size)
    steps = [
        [Row(tokens[:3], 0, [1], 3)],
        [Row(tokens[5:], 0, [0], 1), Row(tokens[3:7], 3, [1], 4)],
        [Row(tokens[7:], 7, [1], 1)],
    ]
    # Overwrite the pages first, or a path that stores nothing would pass on the keys and values left there.
    plain(pack([Row(tokens[::-1], 0, [page], 0) for page in range(PROBE_PAGES)], PROBE_PAGES))
    found, expected = ([step(pack(rows, PROBE_PAGES)).float() for rows in steps] for step in (fast, plain))
    return all(agree(one, other, dtype) for one, other in zip(found, expected, strict=True))
