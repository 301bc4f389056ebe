"""Divides the memory for caches among the full layers' pages, the sliding layers' pages and the recurrent states."""

import logging
from collections.abc import Sequence

from ....schemas.errors import SetupError
from ..batch import HybridCaches
from ..scheduling.windows import window_span
from .attention import AttentionLayer, values_per_token, widest_window
from .backend import Backend
from .options import ModelOptions
from .packing import PAGE_SIZE, pages_for
from .probe import PROBE_PAGES, PROBE_SLOTS
from .recurrent.layer import RecurrentLayer

log = logging.getLogger(__name__)

_MAX_DEFAULT_SEQUENCES = 256  # A default pool holds no more full-length sequences than this.
_MAX_MEMORY_SHARE = 0.9
_MIB = 2**20
# These apply to the memory that is left once one sequence of the greatest length fits.
_STATE_SHARE, _SLOTS_PER_SEQUENCE = 1 / 2, 4
_WINDOW_SHARE, _WINDOWS_PER_SEQUENCE = 2 / 3, 2
# One sequence of a long context can take all of the default share, so these many more get further free memory.
_LEAST_SEQUENCES = 16


def size_caches(
    backend: Backend,
    layers: Sequence[AttentionLayer],
    recurrent: Sequence[RecurrentLayer],
    options: ModelOptions,
    step_tokens: int,
) -> tuple[int, HybridCaches]:
    """Returns the number of pages in the main pool, and the sizes of the others."""
    pages, window = max(pages_for(options.max_model_len), PROBE_PAGES), widest_window(layers)
    window_pages = window_span(window, PAGE_SIZE) + pages_for(step_tokens)
    if not (window and backend.has_hybrid_cache and window_pages < pages):
        window = window_pages = 0
    value_bytes = backend.cache_dtype(layers).itemsize * PAGE_SIZE
    window_bytes = values_per_token([layer for layer in layers if window and layer.window]) * value_bytes
    page_bytes = values_per_token(layers) * value_bytes - window_bytes
    slot_bytes, slots = sum(4 * layer.slot_size for layer in recurrent), PROBE_SLOTS if recurrent else 0

    fixed = window_pages * window_bytes + slots * slot_bytes
    needed = pages * page_bytes + fixed
    granted, headroom = _grant(backend, options, needed)
    if (spare := granted - needed) < 0:
        length = page_bytes and (needed + spare - fixed) // page_bytes * PAGE_SIZE
        raise SetupError(
            f"one sequence of {options.max_model_len} tokens needs {needed / _MIB:.1f} MiB of KV cache, but the pool "
            f"has {(needed + spare) / _MIB:.1f} MiB; enlarge it"
            + f", or lower --max-model-len to {length}"
            * (length > 0)
        )
    least = min(_LEAST_SEQUENCES, options.max_num_seqs)
    if slots:
        more = min(int(spare * _STATE_SHARE) // slot_bytes, _SLOTS_PER_SEQUENCE * options.max_num_seqs)
        slots, spare = slots + more, spare - more * slot_bytes
        more = min(max(0, 2 * least + PROBE_SLOTS - slots), headroom // slot_bytes)
        slots, headroom = slots + more, headroom - more * slot_bytes
        _warn_if_few(slots, least, "recurrent layers")
    if window:
        share = min(_WINDOW_SHARE, window_bytes / (window_bytes + page_bytes)) if page_bytes else 1
        span = window_span(window, PAGE_SIZE)
        more = min(int(spare * share) // window_bytes, _WINDOWS_PER_SEQUENCE * options.max_num_seqs * span)
        window_pages, spare = window_pages + more, spare - more * window_bytes
        window_pages += min(max(0, least * span - more), headroom // window_bytes)
        _warn_if_few((window_pages - pages_for(step_tokens)) // span, least, "sliding layers")
    # Where all layers slide, the main pool's pages take no memory and only name prefixes.
    pages += spare // page_bytes if page_bytes else pages * options.max_num_seqs
    return pages, HybridCaches(window, window_pages, slots)


def _warn_if_few(sequences: int, least: int, kind: str) -> None:
    if 2 * sequences <= least:
        log.warning(
            "the %s have room for only %d requests at once, and little for a prefix cache; "
            "lower --max-model-len, or raise --kv-cache-size",
            *(kind, sequences),
        )


def _grant(backend: Backend, options: ModelOptions, needed: int) -> tuple[int, int]:
    """The bytes for the caches, and how many more could be had."""
    if options.kv_cache_bytes is not None:
        return options.kv_cache_bytes, 0
    free = backend.free_bytes()
    share = min(int(free * backend.cache_share), needed * _MAX_DEFAULT_SEQUENCES)
    most = int(free * _MAX_MEMORY_SHARE)
    granted = max(share, min(needed, most))
    return granted, max(0, most - granted)
