"""Reads a model's configuration, and refuses architectures that a paged KV cache would compute wrongly."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from ....schemas.errors import SetupError
from ...checkpoint import Checkpoint
from .attention import AttentionLayer
from .loading.build import empty_model
from .loading.quantized.methods import quantization_method
from .loading.wrappers import WRAPPERS, text_config
from .recurrent.mixers import unserved_mixer

log = logging.getLogger(__name__)

_SLIDING = "sliding_attention"
_ATTENTION = {"full_attention", _SLIDING}
# Each of the recurrent kinds names several layers. Which of those are served is decided once the model is built.
_SERVED_LAYERS = _ATTENTION | {"linear_attention", "conv", "mamba", "attention", "mlp", "moe"}


def refusal(checkpoint: Checkpoint, reason: str) -> SetupError:
    named = checkpoint.config.get("architectures") or [checkpoint.config.get("model_type") or "without a name"]
    return SetupError(f"the architecture {named[0]} of the model {checkpoint.name} cannot be served: {reason}")


def read_config(checkpoint: Checkpoint, max_model_len: int) -> Any:
    """The text model's configuration, if the checkpoint is a multimodal one."""
    quantization_method(checkpoint)
    if checkpoint.config.get("model_type") not in CONFIG_MAPPING:
        raise refusal(checkpoint, "transformers does not define it, and a checkpoint's own code is never run")
    # A copy, because transformers writes its defaults into the rope parameters.
    described = deepcopy(checkpoint.gguf.config_with_tables()) if checkpoint.gguf else None
    try:
        if described:
            config = AutoConfig.for_model(**described)
        else:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if config.model_type in WRAPPERS:
            config = text_config(config)
        # The weights reach transformers in a form that needs none of its quantizers.
        vars(config).pop("quantization_config", None)
    except Exception as error:
        log.debug("the configuration failed to load", exc_info=True)
        raise refusal(checkpoint, f"transformers rejects its {'sizes' if described else 'config.json'}") from error
    if reason := _reason_to_refuse(config, max_model_len):
        raise refusal(checkpoint, reason)
    return config


def windows_agree(config: Any, layers: Sequence[AttentionLayer], max_model_len: int) -> bool:
    """Whether mask and attention have the same sliding window. Ours ignores the mask, so they have to agree."""
    window = getattr(config, "sliding_window", None)
    if not window or window >= max_model_len:
        return True
    if not hasattr(type(config), "sliding_window") and any(layer.window for layer in layers):
        return False  # The config class has no such field, so transformers builds no mask from it.
    kinds = getattr(config, "layer_types", None) or [_SLIDING] * len(layers)
    return [kind == _SLIDING for kind in kinds if kind in _ATTENTION] == [bool(layer.window) for layer in layers]


def _reason_to_refuse(config: Any, max_model_len: int) -> str | None:
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return "it is not a decoder-only language model"
    definition = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    text = config.get_text_config()
    if others := set(getattr(text, "layer_types", None) or ()) - _SERVED_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    is_hybrid = set(getattr(text, "layer_types", None) or ()) - _ATTENTION
    if is_hybrid and (mixer := unserved_mixer(empty_model(config))):
        return f"it has recurrent layers of the kind {mixer}"
    if not is_hybrid and not definition.is_backend_compatible():  # Hybrids disclaim it for their recurrent layers.
        return "its attention cannot be replaced"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is not causal"
    if getattr(text, "index_topk", max_model_len) < max_model_len:
        return "its attention is sparse"
    if getattr(text, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the batch"
    if (limit := _fixed_rotary_limit(text)) and max_model_len > limit:
        return f"its rotary frequencies change beyond {limit} tokens; set --max-model-len {limit} or less"
    return None


def _fixed_rotary_limit(text: Any) -> int | None:
    """The length past which rotary frequencies follow the batch's longest sequence, which makes cached keys wrong."""
    parameters = getattr(text, "rope_parameters", None) or {}
    for rope in (parameters, *(each for each in parameters.values() if isinstance(each, dict))):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            return int(text.max_position_embeddings)
    return None
