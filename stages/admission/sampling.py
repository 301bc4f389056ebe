"""A request's sampling parameters, with the model's defaults filled in."""

import logging
from typing import Any

from pydantic import ValidationError

from ...schemas.errors import invalid_request
from ...schemas.job import Sampling
from ...schemas.request import Request

log = logging.getLogger(__name__)

_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


def sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(_NEUTRAL)
    for name in _NEUTRAL:
        if (value := generation_config.get(name)) is None:
            continue
        try:
            Request.model_validate({"prompt": [0], name: value})
        except ValidationError:
            log.warning(
                "%s in the model's generation config has the wrong type or is out of range, so it is ignored", name
            )
        else:
            defaults[name] = value
    return defaults


def resolve_sampling(
    request: Request, defaults: dict[str, Any], vocabulary_size: int, *, max_tokens: int, seed: int
) -> Sampling:
    logit_bias = {int(token): bias for token, bias in request.logit_bias.items()}
    check_token_ids(list(logit_bias), vocabulary_size, "logit_bias")
    check_token_ids(request.stop_token_ids, vocabulary_size, "stop_token_ids")
    chosen = defaults | {name: value for name in defaults if (value := getattr(request, name)) is not None}
    chosen["top_k"] = chosen["top_k"] if 0 < chosen["top_k"] < vocabulary_size else 0
    return Sampling(
        **chosen,
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        seed=(seed if request.seed is None else request.seed) % 2**64,
        presence_penalty=request.presence_penalty or 0.0,
        frequency_penalty=request.frequency_penalty or 0.0,
        logit_bias=logit_bias,
        stop=tuple(request.stop),
        stop_token_ids=tuple(request.stop_token_ids),
        ignore_eos=request.ignore_eos,
        top_logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        include_stop_str_in_output=request.include_stop_str_in_output,
        skip_special_tokens=request.skip_special_tokens,
        include_reasoning=request.include_reasoning,
        close_on_length=request.on_length == "close" and request.constraint is not None,
        repetition=request.repetition,
        field_confidence=request.field_confidence,
    )


def check_token_ids(tokens: list[int], vocabulary_size: int, param: str) -> None:
    if tokens and max(tokens) >= vocabulary_size:
        message = f"`{param}` holds the token id {max(tokens)}, but the model's ids end at {vocabulary_size - 1}."
        raise invalid_request(message, param)
