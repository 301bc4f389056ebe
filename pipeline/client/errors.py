"""What the client raises."""

from ...schemas.errors import ErrorCode, Failure, failure
from ...schemas.results import Result

_REFUSALS = frozenset({"invalid_request", "too_large", "context_length", "grammar_invalid", "grammar_too_complex"})


class HeadraceError(Exception):
    """The base of the client's errors."""


class NoCluster(HeadraceError):
    """No broker answers, it holds no deployment under the prefix, or no stage is running to answer."""


class NotPermitted(HeadraceError):
    """The broker's permissions do not let this user do that."""


class IdReused(HeadraceError):
    """The id belongs to a request with another body, so this one did not run."""


class EventsExpired(HeadraceError):
    """Some of the request's events or its result were removed to make room, purged, expired, or lost."""

    def __init__(self, message: str = "", result: Result | None = None) -> None:
        super().__init__(message, result)
        self.result = result
        """The request's result, if that is still stored."""

    def __str__(self) -> str:
        return str(self.args[0])


class UnknownRequest(EventsExpired):
    """The broker has nothing under the id: it was never sent, or all of it has gone."""


class RequestFailed(HeadraceError):
    """The request ended with an error, or could not be stored. If `retryable`, send it again under a new id."""

    def __init__(self, failure: Failure, result: Result | None = None) -> None:
        super().__init__(failure, result)
        self.failure, self.result = failure, result
        self.code, self.param, self.retryable = failure.code, failure.param, failure.retryable

    def __str__(self) -> str:
        return f"{self.code}: {self.failure.message}"


class InvalidRequest(RequestFailed):
    """The request, its constraint, its id or its tenant has to change before it can run."""


class NotParsed(HeadraceError):
    """The request ended without an error, but its content is no instance of the model."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


def error_for(why: Failure, result: Result | None = None) -> RequestFailed:
    return (InvalidRequest if why.code in _REFUSALS else RequestFailed)(why, result)


def not_sent(code: ErrorCode, message: str, param: str | None = None) -> RequestFailed:
    return error_for(failure(code, "admission", message, param))
