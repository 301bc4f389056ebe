"""From a checkpoint and options to a model that has been checked against plain transformers."""

import logging
import re
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ....schemas.errors import SetupError
from ...checkpoint import Checkpoint
from ..batch import Model
from ..device.memory import memory_errors
from ..device.placement import CPU_MEMORY_SHARE
from .architecture import read_config, refusal, windows_agree
from .attention import IMPLEMENTATION, survey
from .backend import Backend
from .block_modules import read_into_torch
from .cpu.backend import create_cpu_backend
from .cpu.host import usable_cores
from .cpu.recipes import QUANTIZATIONS
from .cuda.backend import CudaBackend, create_cuda_backend, has_usable_gpu, require_gpus
from .cuda.reference import float32_logits
from .experts import GroupedExperts, active_weights
from .formats import FLOAT_FORMATS
from .loading.build import empty_model
from .loading.gguf import commonest_type, read_gguf
from .loading.quantized.methods import quantization_method
from .loading.safetensors import read_safetensors, stored_dtype
from .loading.stored import ReorderedInputs
from .options import ModelOptions
from .packing import PAGE_SIZE, TableTracker
from .paged_model import PagedModel
from .parallel.group import Group
from .parallel.leader import Followers, SharedStep
from .parallel.sharding import check_plan, shard
from .probe import agree, paged_logits, plain_logits, probe_tokens
from .recurrent.mixers import has_recurrent_layers, replace_mixers, unserved_mixer
from .sizing import size_caches

log = logging.getLogger(__name__)

_DTYPES = {"auto": None, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_COMPUTE_DTYPES = ("auto", "float32")
_FLOAT_TYPES = {format.name: dtype for dtype, format in FLOAT_FORMATS.items()}


def load_model(checkpoint: Checkpoint, options: ModelOptions) -> Model:
    """Load and check a model. Call this on the thread that will step it."""
    if options.tensor_parallel_size > 1:
        return _lead(checkpoint, options)
    return load_share(checkpoint, choose_backend(checkpoint, options), options, None)


def load_share(checkpoint: Checkpoint, backend: Backend, options: ModelOptions, group: Group | None) -> PagedModel:
    """The whole model, or one rank's share while the rest of the group loads theirs."""
    config = read_config(checkpoint, options.max_model_len)
    try:
        with memory_errors():
            source = _read_source(checkpoint, config, backend, options)
            if group:
                _require_shardable(checkpoint, source)
                shard(source.get_decoder(), group)
            model = assemble(checkpoint, source, backend, options, group)
    except SetupError:
        raise
    except MemoryError as error:
        raise SetupError(
            f"the model {checkpoint.name} and its KV cache do not fit in the memory of {backend.device}"
        ) from error
    except Exception as error:
        log.debug("the self-check failed", exc_info=True)
        raise refusal(checkpoint, f"a self-check with paged attention failed ({type(error).__name__})") from error
    log.info(
        "loaded %s on %s, with a KV cache of %d tokens", checkpoint.name, backend.device, model.page_count * PAGE_SIZE
    )
    if model.hybrid.window_pages:
        log.info("the sliding layers have a cache of their own, of %d tokens", model.hybrid.window_pages * PAGE_SIZE)
    if model.hybrid.state_slots:
        log.info("the recurrent layers have %d slots, for running requests and snapshots", model.hybrid.state_slots)
    return model


def _read_source(checkpoint: Checkpoint, config: Any, backend: Backend, options: ModelOptions) -> Any:
    is_whole = options.tensor_parallel_size == 1  # Shares are cut from floats, and from stacked experts.
    if checkpoint.gguf:
        source = read_gguf(checkpoint.name, checkpoint.gguf, config, backend.weight_dtype, backend.dtype)
    else:
        exact, groups = options.dtype == "auto" and backend.device.type == "cpu", backend.groups_experts and is_whole
        source = read_safetensors(checkpoint, config, backend.weight_dtype, groups_experts=groups, exact=exact)
    if not is_whole or not (backend.quantizes or options.dtype == "auto"):
        read_into_torch(source, backend.device if is_whole else torch.device("cpu"), packed=False)
    return source


def _require_shardable(checkpoint: Checkpoint, source: Any) -> None:
    kinds = {
        GroupedExperts: "quantized experts, and those of a GGUF file,",
        ReorderedInputs: "weights in activation order",
    }
    if kind := next((kinds[type(each)] for each in source.modules() if type(each) in kinds), None):
        raise refusal(checkpoint, f"{kind} are not sharded; set --tensor-parallel-size 1")


def choose_backend(checkpoint: Checkpoint, options: ModelOptions) -> Backend:
    if options.dtype not in _DTYPES:
        raise SetupError(f"--dtype must be one of {', '.join(_DTYPES)}, not {options.dtype!r}")
    if options.compute_dtype not in _COMPUTE_DTYPES:
        raise SetupError(f"--compute-dtype must be one of {', '.join(_COMPUTE_DTYPES)}, not {options.compute_dtype!r}")
    if options.quantization not in (None, *QUANTIZATIONS):
        raise SetupError(f"--quantization must be one of {', '.join(QUANTIZATIONS)}, not {options.quantization!r}")
    dtype, gguf_type = _DTYPES[options.dtype], checkpoint.gguf and commonest_type(checkpoint.gguf)
    if options.quantization and (stored := gguf_type or quantization_method(checkpoint)) and stored not in _FLOAT_TYPES:
        raise SetupError(f"the model {checkpoint.name} is quantized already, as {stored}; leave out --quantization")
    if (gpu := _first_gpu(options.device)) is not None:
        if options.quantization:
            raise SetupError(f"--quantization does not work on a GPU (cuda:{gpu}); leave it out, or set --device cpu")
        if options.compute_dtype == "float32":  # A GPU computes in the type of its weights.
            if dtype not in (None, torch.float32):
                raise SetupError(f"on a GPU, --compute-dtype float32 needs --dtype float32, not {options.dtype}")
            dtype = torch.float32
        backend = create_cuda_backend(gpu, dtype, options)
    else:
        dtype = dtype or (_FLOAT_TYPES.get(gguf_type, torch.float16) if gguf_type else stored_dtype(checkpoint))
        backend = create_cpu_backend(checkpoint, dtype, options)
        backend.cache_share = (options.memory_share or CPU_MEMORY_SHARE) / options.tensor_parallel_size
    if options.quantization and not backend.quantizes:
        raise SetupError("--quantization needs the CPU kernels: --device cpu, a C compiler, and no --no-kernels")
    return backend


def _first_gpu(device: str) -> int | None:
    if device == "cpu" or (device == "auto" and not has_usable_gpu()):
        return None
    if gpu := re.fullmatch(r"auto|cuda(?::([0-9]+))?", device):
        return int(gpu[1] or 0)
    raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {device!r}")


def _lead(checkpoint: Checkpoint, options: ModelOptions) -> PagedModel:
    size = options.tensor_parallel_size
    config = read_config(checkpoint, options.max_model_len)
    check_plan(config.get_text_config(), size)
    if has_recurrent_layers(empty_model(config)):
        raise refusal(checkpoint, "its recurrent layers are not sharded; set --tensor-parallel-size 1")
    if (first := _first_gpu(options.device)) is None:
        ranks = [replace(options, device="cpu", threads=max(1, (options.threads or usable_cores()) // size))] * size
    else:
        require_gpus(first, size)
        ranks = [replace(options, device=f"cuda:{first + rank}") for rank in range(size)]
    backend = choose_backend(checkpoint, ranks[0])
    group = Group(0, size, backend.device)
    with TemporaryDirectory(prefix="headrace-ranks-") as folder:  # Only this user can enter it.
        followers = Followers(checkpoint, ranks, group, f"{folder}/meeting")
        try:
            group.join(f"{folder}/meeting")
            model = load_share(checkpoint, backend, ranks[0], group)
        except BaseException:
            followers.close()
            raise
    model.step = SharedStep(model.step, followers)
    return model


def assemble(
    checkpoint: Checkpoint, source: Any, backend: Backend, options: ModelOptions, group: Group | None = None
) -> PagedModel:
    """`source` is transformers' model, which this takes over."""
    config, decoder = source.config.get_text_config(), source.get_decoder()
    if mixer := unserved_mixer(decoder):
        raise refusal(checkpoint, f"it has recurrent layers of the kind {mixer}")
    weight_count = active_weights(decoder)
    backend.group = group
    backend.prepare(source)
    tokens = probe_tokens(config.vocab_size)
    reference = float32_logits if isinstance(backend, CudaBackend) else plain_logits
    expected = reference(source, tokens, backend.device)
    if not expected.isfinite().all():
        raise SetupError(
            f"the model {checkpoint.name} gives logits that are not numbers: its weights are damaged, so download them "
            "again, or they overflow --dtype"
        )
    if (width := expected.shape[1]) < (checkpoint.config.get("vocab_size") or len(checkpoint.vocabulary)):
        raise refusal(checkpoint, f"it has fewer logits than tokens; set vocab_size to {width} in its config.json")

    source.set_attn_implementation(IMPLEMENTATION)
    recurrent = replace_mixers(decoder)
    layers = survey(decoder, backend.device, recurrent)
    if not layers:
        raise refusal(checkpoint, "its attention cannot be replaced")
    if not windows_agree(config, layers, options.max_model_len):
        reason = f"its mask and its attention differ on the sliding window; set --max-model-len {config.sliding_window}"
        raise refusal(checkpoint, reason)
    if group:
        backend.has_hybrid_cache = False  # The other ranks are sent one page table for each row.
    if not backend.has_hybrid_cache:
        layers = [replace(layer, shares=None) for layer in layers]
    step_tokens = backend.step_tokens(weight_count)
    page_count, hybrid = size_caches(backend, layers, recurrent, options, step_tokens)
    if group:
        page_count = group.least(page_count)
    layers = [replace(layer, window_pages=hybrid.window_pages) if layer.window else layer for layer in layers]
    cache = backend.create_cache(layers, page_count)
    backend.states = backend.create_states(recurrent, hybrid.state_slots) if recurrent else None
    model = PagedModel(
        backend=backend,
        step=backend.create_step(decoder, layers, cache, options.max_model_len),
        head=source.get_output_embeddings(),
        logit_scale=(getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        logit_cap=getattr(config, "final_logit_softcapping", None),
        page_count=page_count,
        step_tokens=step_tokens,
        checked_tables=TableTracker(options.max_num_seqs),
        hybrid=hybrid,
    )
    if not agree(paged_logits(model, tokens), expected, backend.dtype):
        raise refusal(checkpoint, "with paged attention its logits differ from transformers' own")
    if backend.finish_checks(cache) and not agree(paged_logits(model, tokens), expected, torch.float16):
        log.warning("the fast arithmetic moves this model's logits by over a tenth; --compute-dtype float32 is exact")
    return model
