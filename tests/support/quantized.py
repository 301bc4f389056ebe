"""Quantized copies of a tiny checkpoint."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from headrace.stages.checkpoint import Checkpoint

_QUANTIZED = re.compile(r".*layers.*(_proj|_qkv|_z|\.w[123])\.weight")


def copy_with(checkpoint, folder, tensors, **config):
    shutil.copytree(checkpoint.folder, folder, dirs_exist_ok=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return Checkpoint.open(str(folder), weights=True)


def quantize(checkpoint, folder, write, settings):
    """Returns the quantized checkpoint, and one in float32 with the weights that it stands for."""
    stored, expanded = {}, {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, tensor in load_file(checkpoint.weight_files[0]).items():
            if _QUANTIZED.fullmatch(name):
                parts, expanded[name] = write(tensor.float())
                stored |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
            else:
                stored[name], expanded[name] = tensor, tensor.float()
    quantized = copy_with(checkpoint, folder / "quantized", stored, quantization_config=settings)
    return quantized, copy_with(checkpoint, folder / "expanded", expanded)


def quantize_mxfp4(checkpoint, folder):
    """As `quantize`, for the experts of GPT-OSS. transformers is the other reader."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator, stored = torch.Generator().manual_seed(0), load_file(checkpoint.weight_files[0])
    expanded = {name: tensor.float() for name, tensor in stored.items()}
    for name in [each for each in stored if each.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expanded[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = copy_with(checkpoint, folder / "quantized", stored, quantization_config={"quant_method": "mxfp4"})
    return quantized, copy_with(checkpoint, folder / "expanded", expanded)
