"""Why a request failed, in words that are safe to send to its author."""

from collections.abc import Iterator
from typing import Literal

from .base import Value

Stage = Literal["admission", "compile", "decode", "detokenize"]
ErrorCode = Literal[
    "invalid_request",
    "too_large",
    "context_length",
    "overloaded",
    "grammar_invalid",
    "grammar_too_complex",
    "schema_violation",
    "timeout",
    "internal",
]

# After these errors the same body may succeed if it is sent again under a new id.
_RETRYABLE = frozenset({"overloaded", "timeout", "internal"})
_MAX_MESSAGE_CHARS = 1000
_MAX_PARAM_CHARS = 300
LOST_MESSAGE = "The broker has lost part of the request's state. Send it again."
POISON_MESSAGE = "Workers died repeatedly while running this request alone, so it was ended."


class Failure(Value):
    # Plain strings, because a reader must accept codes and stages that it does not know.
    code: str
    stage: str
    message: str
    retryable: bool
    param: str | None = None


def failure(code: ErrorCode, stage: Stage, message: str, param: str | None = None) -> Failure:
    """Build a failure. The message is our own sentence: a library's text or a path belongs in the log."""
    return Failure(
        code=code,
        stage=stage,
        message=_sendable(message, _MAX_MESSAGE_CHARS),
        retryable=code in _RETRYABLE,
        param=None if param is None else _sendable(param, _MAX_PARAM_CHARS),
    )


def timed_out(stage: Stage) -> Failure:
    return failure("timeout", stage, "The request did not finish within its `timeout_s`.", "timeout_s")


def internal_error(stage: Stage) -> Failure:
    return failure("internal", stage, "The server failed on this request. The operator's log has the cause.")


def _sendable(text: str, limit: int) -> str:
    # Messages quote users' names, which can be huge or hold a lone surrogate.
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return text.encode(errors="backslashreplace").decode()


class RequestError(Exception):
    """Ends one request, and nothing else."""

    def __init__(self, code: ErrorCode, stage: Stage, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.failure = failure(code, stage, message, param)

    def take_failure(self) -> Failure:
        """Also drop the traceback. Its frames hold the request's text, in a cycle that is seldom collected."""
        self.__traceback__ = self.__context__ = None
        return self.failure


def invalid_request(message: str, param: str | None = None) -> RequestError:
    return RequestError("invalid_request", "admission", message, param)


def over_context(max_model_len: int, detail: str, param: str) -> RequestError:
    # LiteLLM and LangChain look for this opening before they trim a prompt or fall back to another model.
    message = f"This model's maximum context length is {max_model_len} tokens, the answer's included. {detail}"
    return RequestError("context_length", "admission", message, param)


class SetupError(Exception):
    """Stops start-up. The message is one line that tells the operator what to change."""


def leaves_of(error: BaseException) -> Iterator[BaseException]:
    """The exceptions inside the nested groups that task groups raise."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves_of(inner)
    else:
        yield error
