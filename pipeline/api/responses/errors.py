"""Failures in the Responses API's names."""

from typing import Any

from ..openai.errors import HttpError
from ..translation import renamed

_NAMES = {
    r"messages.*": "input",
    r"max_tokens": "max_output_tokens",
    r"response_format\.json_schema": "text.format",
    r"response_format": "text.format",
    r"(tools\[\d+\])\.function": r"\1",
    r"reasoning_effort": "reasoning.effort",
}


def reword(error: HttpError) -> HttpError:
    message, param = renamed(error, _NAMES)
    code = "context_length_exceeded" if error.code == "context_length" else error.code
    return HttpError(error.status, code, message, param, stage=error.stage, retryable=error.retryable)


def response_error(error: HttpError) -> dict[str, Any]:
    """The `error` of a failed response. Clients accept only a few codes there, so ours is in `type`."""
    code = "rate_limit_exceeded" if error.status == 429 else "server_error" if error.status >= 500 else "invalid_prompt"
    return {"code": code, "message": str(error), "param": error.param, "type": error.code}
