"""Takes the text model out of a multimodal checkpoint. The other weights are never read."""

import re
from typing import Any

from torch import Tensor
from transformers import AutoConfig

WRAPPERS = {
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "lfm2_vl",
    "mistral3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_vl",
    "qwen3_vl_moe",
}
"""Those that pass text through their text model unchanged."""

# Without images, Qwen3-VL's three rotary positions are equal, and its text model is Qwen3's.
_WITHOUT_IMAGES = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}
_TEXT_MODEL = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(?!lm_head\.)(.+)")
_HEAD = re.compile(r"(?:(?:model\.)?language_model\.)?(lm_head\..+)")


def text_config(whole: Any) -> Any:
    text = whole.get_text_config()
    if plain := _WITHOUT_IMAGES.get(text.model_type):
        fields = {key: value for key, value in text.to_dict().items() if key != "model_type"}
        fields["rope_parameters"] = {key: value for key, value in text.rope_parameters.items() if "mrope" not in key}
        text = AutoConfig.for_model(plain, **{"norm_topk_prob": True} | fields)
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (whole, text))
    return text


def text_name(name: str) -> str | None:
    """A tensor's name in a checkpoint of the text model alone, or None if it is not of that model."""
    if found := _TEXT_MODEL.fullmatch(name):
        return f"model.{found[1]}"
    return found[1] if (found := _HEAD.fullmatch(name)) else None


def upright_experts(tensors: dict[str, Tensor], width: int) -> dict[str, Tensor]:
    """Qwen3-VL stores stacked experts as `[experts, inputs, outputs]`, unlike the definition that runs them."""
    stacks = [name for name in tensors if name.endswith((".experts.gate_up_proj", ".experts.down_proj"))]
    is_upright = all(tensors[name].shape[1 if "down" in name else 2] == width for name in stacks)
    with_scales = [each for name in stacks for each in (name, f"{name}_scale_inv") if each in tensors]
    return tensors if is_upright else tensors | {name: tensors[name].mT for name in with_scales}
