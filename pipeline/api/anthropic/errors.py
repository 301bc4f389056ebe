"""Failures in Anthropic's shape."""

from typing import Any

from ..openai.errors import HttpError
from ..translation import renamed

_OVERLOADED = 529
_TYPE_OF = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}
_NAMES = {
    r"stop(?=$|\[)": "stop_sequences",
    r"response_format\.json_schema": "output_config.format",
    r"(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
    r"(tools\[\d+\])\.function": r"\1",
    r"thinking_token_budget": "thinking.budget_tokens",
    r"reasoning_effort": "thinking",
    r"continue_final_message": "messages",
}


class AnthropicError(HttpError):
    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPE_OF.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": super().body["error"] | {"type": kind}}


def reword(error: HttpError) -> HttpError:
    if isinstance(error, AnthropicError):
        return error
    message, param = renamed(error, _NAMES)
    if error.code == "context_length":
        message = f"prompt is too long: {message}"  # Anthropic's clients look for these words.
    status = _OVERLOADED if error.status == 503 else error.status
    return AnthropicError(status, error.code, message, param, stage=error.stage, retryable=error.retryable)
