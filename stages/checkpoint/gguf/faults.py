"""Why a file is refused, in one line that is safe to print whatever the file holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from ....schemas.errors import SetupError

_MAX_QUOTED_CHARS = 80


class Fault(Exception):
    """A reason to refuse a file. Its message continues the words "the GGUF file NAME"."""


def damaged(reason: str) -> Fault:
    return Fault(f"is damaged: {reason}")


def unsupported(reason: str) -> Fault:
    return Fault(f"cannot be served: {reason}")


def cut_short(reason: str) -> Fault:
    return Fault(f"is cut short or damaged: {reason}; download it again")


def quoted(text: str) -> str:
    """Text from a file or from the hub, shortened and with control characters escaped, so that it is safe to print."""
    return ascii(text[:_MAX_QUOTED_CHARS]) + "..." * (len(text) > _MAX_QUOTED_CHARS)


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Turn a `Fault` or an `OSError` into a `SetupError` that names the file."""
    name = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(file))
    try:
        yield
    except Fault as fault:
        raise SetupError(f"the GGUF file {name} {fault}") from None
    except OSError as error:
        raise SetupError(f"the GGUF file {name} cannot be read: {error.strerror or type(error).__name__}") from None
