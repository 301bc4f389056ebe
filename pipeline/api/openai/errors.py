"""Failures in OpenAI's shape, each with the status that picks the right exception in a client."""

from collections.abc import Iterable
from typing import Any, Self

from ....schemas.errors import Failure

CLIENT_CLOSED = 499
"""The status logged for a caller who disconnected before the response ended. nginx uses it too."""

_STATUS_OF = {
    "invalid_request": 400,
    "context_length": 400,
    "grammar_invalid": 400,
    "grammar_too_complex": 400,
    "too_large": 413,
    "schema_violation": 422,
    "overloaded": 429,
    "internal": 500,
    "timeout": 504,
}
_TYPE_OF = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        *,
        stage: str = "gateway",
        retryable: bool = False,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.stage, self.retryable = status, code, param, stage, retryable

    @classmethod
    def of(cls, failure: Failure) -> Self:
        status = _STATUS_OF.get(failure.code, 500 if failure.retryable else 400)
        return cls(
            status, failure.code, failure.message, failure.param, stage=failure.stage, retryable=failure.retryable
        )

    def as_failure(self) -> Failure:
        return Failure(code=self.code, stage=self.stage, message=str(self), retryable=self.retryable, param=self.param)

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPE_OF.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields | {"stage": self.stage, "retryable": self.retryable}}

    @property
    def headers(self) -> dict[str, str]:
        # OpenAI's own clients obey this header before they look at the status.
        headers = {"x-should-retry": "true" if self.retryable else "false"}
        if self.status == 401:
            headers["www-authenticate"] = "Bearer"
        if self.retryable and self.status in (429, 503, 529):
            headers["retry-after"] = "1"
        return headers


def bad_request(message: str, param: str | None = None) -> HttpError:
    return HttpError(400, "invalid_request", message, param)


def unknown_model(served: Iterable[str]) -> HttpError:
    names = ", ".join(f"`{name}`" for name in served) or "no model yet"
    return HttpError(404, "model_not_found", f"This deployment serves {names} and no other model.", "model")


def not_found(what: str, param: str | None = None, code: str = "not_found") -> HttpError:
    """Another tenant's id gets the same answer as one that never was."""
    return HttpError(404, code, f"No {what} has this id. It may have expired, or been deleted.", param)


def unavailable(message: str) -> HttpError:
    return HttpError(503, "unavailable", message, retryable=True)


def hung_up() -> HttpError:
    return HttpError(CLIENT_CLOSED, "hung_up", "The caller left.")


def internal() -> HttpError:
    message = "The gateway failed on this call. The operator's log has the cause."
    return HttpError(500, "internal", message, retryable=True)
