"""Tiny hybrids, mixtures of experts and quantized checkpoints on the CUDA backend, against transformers on the CPU."""

import random
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from headrace.stages.decode.model import ModelOptions
from headrace.stages.decode.model.dequantize import dequantize
from headrace.stages.decode.model.formats import Format
from headrace.stages.decode.model.load import load_share
from support.architectures import ARCHITECTURES, build_architecture
from support.gpu import UncapturedBackend, cuda_backend
from support.logits import random_tokens, reference, run_in_chunks
from support.quantized import quantize, quantize_mxfp4

from .rig import Finding

# In 16 bits a router may choose another expert for some tokens, so that case is judged by its median position.
_ALLOWED = {torch.float32: (1.0, 5e-3), torch.bfloat16: (0.5, 0.15)}


def against_transformers(rig, shape):
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        built = {name: build_architecture(folder / name, name) for name in ARCHITECTURES}
        for name, checkpoint in built.items():
            yield _compare(rig, name, checkpoint, checkpoint)
        yield _compare(rig, "gpt-oss in MXFP4", *quantize_mxfp4(built["gpt-oss"], folder / "mxfp4"))
        in_fp8 = quantize(built["qwen3.5-moe"], folder / "fp8", _fp8, {"quant_method": "fp8"})
        yield _compare(rig, "qwen3.5-moe in FP8", *in_fp8)
    wrong = [each.name for each in Format if not each.dtype and not _expands_as_on_the_cpu(each, rig.device)]
    yield Finding("formats that expand otherwise than on the CPU", ", ".join(wrong) or "none", "none", not wrong)


def _compare(rig, name, checkpoint, expanded):
    """The figure is the worst of both types, with the Triton kernels and without, as a share of what is allowed."""
    sequences = [random_tokens(random.Random(count), count) for count in rig.size((1, 17, 130), (3, 18))]
    expected, worst = torch.cat(list(map(reference(expanded), sequences))), 0.0
    cases = [(dtype, kernels) for dtype in _ALLOWED for kernels in (False, True)]
    # The interpreter is slow, and has no bfloat16.
    for dtype, kernels in rig.size(cases, cases[:3] if name == "lfm2" else cases[:3:2]):
        options = ModelOptions(max_model_len=1024, kv_cache_bytes=2**23, kernels=kernels)
        model = load_share(checkpoint, rig.size(cuda_backend, UncapturedBackend)(dtype, options), options, None)
        errors = (torch.cat(run_in_chunks(model, sequences, random.Random(0))).cpu() - expected).norm(dim=1)
        quantile, allowed = _ALLOWED[dtype]
        worst = max(
            worst, float(errors.nan_to_num(torch.inf).quantile(quantile) / expected.norm(dim=1).mean()) / allowed
        )
    return Finding(f"{name}: logits", f"{worst:.2g} of the allowed error", "at most 1", worst <= 1)


def _fp8(weight):
    scales = weight.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    stored = (weight / scales).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": scales}, stored.float() * scales


def _expands_as_on_the_cpu(format, device):
    # Without the top bit of its exponent, any field that is read as a scale is a finite number.
    fields = torch.randint(-(2**15), 2**15, (8, format.row_bytes(512) // 2))
    blocks = (fields & ~0x4040).short().view(torch.uint8)
    return torch.allclose(dequantize(blocks.to(device), format).cpu(), dequantize(blocks, format), atol=1e-5)
