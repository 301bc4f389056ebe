"""From a checkpoint and options to a model that has been checked against plain transformers."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import torch

from ....schemas.errors import SetupError
from ...checkpoint import Checkpoint
from ..batch import Model
from .architecture import read_config, refusal, windows_agree
from .attention import IMPLEMENTATION, AttentionLayer, survey, values_per_token
from .backend import Backend
from .cpu.backend import create_cpu_backend
from .cuda import CudaBackend
from .options import ModelOptions
from .packing import PAGE_SIZE, pages_for
from .paged_model import PagedModel, memory_errors
from .probe import PROBE_PAGES, agree, paged_logits, plain_logits, probe_tokens
from .weights import read_weights, stored_dtype

log = logging.getLogger(__name__)

_DTYPES = {"auto": None, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_MAX_DEFAULT_SEQUENCES = 256  # A default pool holds no more full-length sequences than this.
_MAX_MEMORY_SHARE = 0.9
_MIB = 2**20


def load_model(checkpoint: Checkpoint, options: ModelOptions) -> Model:
    config = read_config(checkpoint, options.max_model_len)
    backend = _choose_backend(checkpoint, options)
    source = read_weights(checkpoint, config, backend.weight_dtype)
    try:
        with memory_errors():
            model = _assemble(checkpoint, source, backend, options)
    except SetupError:
        raise
    except MemoryError as error:
        raise SetupError(
            f"the model {checkpoint.name} and its KV cache do not fit in the memory of {backend.device}"
        ) from error
    except Exception as error:
        log.debug("the trial run failed", exc_info=True)
        raise refusal(checkpoint, f"a trial run with paged attention failed ({type(error).__name__})") from error
    log.info(
        "loaded %s on %s, with a KV cache of %d tokens", checkpoint.name, backend.device, model.page_count * PAGE_SIZE
    )
    return model


def _choose_backend(checkpoint: Checkpoint, options: ModelOptions) -> Backend:
    if options.dtype not in _DTYPES:
        raise SetupError(f"--dtype must be one of {', '.join(_DTYPES)}, not {options.dtype!r}")
    dtype, device = _DTYPES[options.dtype], options.device
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        return create_cpu_backend(dtype or stored_dtype(checkpoint), options.threads, kernels=options.kernels)
    if gpu := re.fullmatch(r"cuda(?::([0-9]+))?", device):
        return CudaBackend(int(gpu[1] or 0), dtype)
    raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")


def _assemble(checkpoint: Checkpoint, source: Any, backend: Backend, options: ModelOptions) -> PagedModel:
    config, decoder = source.config.get_text_config(), source.get_decoder()
    weight_count = decoder.num_parameters(exclude_embeddings=True)
    backend.prepare(source)
    tokens = probe_tokens(config.vocab_size)
    expected = plain_logits(source, tokens, backend.device)

    source.set_attn_implementation(IMPLEMENTATION)
    layers = survey(decoder, backend.device)
    if not layers:
        raise refusal(checkpoint, "its attention cannot be replaced")
    if not windows_agree(config, layers, options.max_model_len):
        raise refusal(checkpoint, f"its sliding window is not passed on; set --max-model-len {config.sliding_window}")
    page_count = _size_pool(backend, layers, options)
    cache = backend.create_cache(layers, page_count)
    model = PagedModel(
        backend=backend,
        step=backend.create_step(decoder, layers, cache, options.max_model_len),
        head=source.get_output_embeddings(),
        logit_scale=(getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        logit_cap=getattr(config, "final_logit_softcapping", None),
        page_count=page_count,
        step_tokens=backend.step_tokens(weight_count),
    )
    if not agree(paged_logits(model, tokens), expected, backend.dtype):
        raise refusal(checkpoint, "with paged attention its logits differ from transformers' own")
    return model


def _size_pool(backend: Backend, layers: Sequence[AttentionLayer], options: ModelOptions) -> int:
    """In pages."""
    page_bytes = values_per_token(layers) * backend.dtype.itemsize * PAGE_SIZE
    needed = max(pages_for(options.max_model_len), PROBE_PAGES) * page_bytes
    granted = options.kv_cache_bytes
    if granted is None:
        free = backend.free_bytes()
        share = min(int(free * backend.cache_share), needed * _MAX_DEFAULT_SEQUENCES)
        granted = min(max(share, needed), int(free * _MAX_MEMORY_SHARE))
    if granted < needed:
        raise SetupError(
            f"one sequence of {options.max_model_len} tokens needs {needed / _MIB:.1f} MiB of KV cache, but the pool "
            f"has {granted / _MIB:.1f} MiB; enlarge it, or lower --max-model-len to {granted // page_bytes * PAGE_SIZE}"
        )
    return granted // page_bytes
