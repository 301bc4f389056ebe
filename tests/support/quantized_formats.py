"""A writer for each quantized format. It gives a layer's tensors, and the weights that another reader makes of them."""

from functools import partial

import torch
from compressed_tensors.compressors.naive_quantized import NaiveQuantizationCompressor
from compressed_tensors.compressors.pack_quantized import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

GROUP = 32


def _scheme(**arguments):
    return QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**arguments))


def _integers(weight, bits, size=GROUP):
    """Random integers and zeros, and scales that make them about as large as `weight`."""
    shape = len(weight), weight.shape[1] // size
    scales = (torch.rand(shape) + 0.5) * weight.std() / 2 ** (bits - 1.5)
    return torch.randint(2**bits, weight.shape), torch.randint(2**bits, shape), scales.half()


def _words(integers, bits, dim=1):
    return pack_to_int32((integers - 2 ** (bits - 1)).to(torch.int8), bits, packed_dim=dim).contiguous()


def _awq(weight):
    integers, zeros, scales = _integers(weight, 4)
    order = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    parts = {"qweight": _words(integers[order].T, 4), "qzeros": _words(zeros[order].T, 4), "scales": scales.T}
    converted = AutoAWQConverter(group_size=GROUP).process({f"layer.{name}": each for name, each in parts.items()})
    state = {name.removeprefix("layer."): each for name, each in converted.items()}
    scheme = _scheme(num_bits=4, symmetric=False, strategy="group", group_size=GROUP)
    return parts, PackedQuantizationCompressor.decompress(state | {"weight_scale": scales.float()}, scheme)["weight"]


def _gptq(weight, bits=4, symmetric=True, shuffled=False, stored_less=1):
    """No reader of GPTQ installs on a CPU, so the expected weights are by the format's formula."""
    integers, zeros, scales = _integers(weight, bits)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    groups = (torch.randperm if shuffled else torch.arange)(weight.shape[1]) // GROUP
    parts = {"qweight": _words(integers.T, bits, 0), "qzeros": _words((zeros.T - stored_less) % 2**bits, bits)}
    return parts | {"scales": scales.T, "g_idx": groups.int()}, (integers - zeros[:, groups]) * scales[
        :, groups
    ].float()


def _compressed(weight, compressor, **arguments):
    scheme = _scheme(**arguments)
    rows, columns = {
        "group": (1, arguments.get("group_size")),
        "channel": (1, weight.shape[1]),
        "tensor": weight.shape,
        "block": arguments.get("block_structure"),
    }[arguments["strategy"]]
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights)
    state = {"weight": weight, "weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
    parts = compressor.compress(state, scheme)
    return parts | {"weight_scale": scales.bfloat16()}, compressor.decompress(parts, scheme)["weight"]


def _block_fp8(weight):
    parts, expected = _naive(weight, num_bits=8, type="float", strategy="block", block_structure=[16, GROUP])
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"].float()}, expected


_packed = partial(_compressed, compressor=PackedQuantizationCompressor)
_naive = partial(_compressed, compressor=NaiveQuantizationCompressor)
_COMPRESSED, _GPTQ = {"quant_method": "compressed-tensors"}, {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
METHODS = {
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    "gptq": (_gptq, _GPTQ | {"sym": True}),
    "gptq-8-bits": (partial(_gptq, bits=8), _GPTQ | {"sym": True, "bits": 8}),
    "gptq-activation-order": (partial(_gptq, symmetric=False, shuffled=True), _GPTQ | {"sym": False}),
    "gptq-v2": (partial(_gptq, symmetric=False, stored_less=0), _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}),
    "w4a16": (partial(_packed, num_bits=4, strategy="group", group_size=GROUP), _COMPRESSED),
    "w4a16-asymmetric": (
        partial(_packed, num_bits=4, strategy="group", group_size=GROUP, symmetric=False),
        _COMPRESSED,
    ),
    "w8a16": (partial(_packed, num_bits=8, strategy="channel"), _COMPRESSED),
    "w8a8": (partial(_naive, num_bits=8, strategy="channel"), _COMPRESSED),
    "fp8-by-row": (partial(_naive, num_bits=8, type="float", strategy="channel"), _COMPRESSED),
    "fp8-by-tensor": (partial(_naive, num_bits=8, type="float", strategy="tensor"), _COMPRESSED),
    "block-fp8": (_block_fp8, {"quant_method": "fp8", "weight_block_size": [16, GROUP]}),
}
