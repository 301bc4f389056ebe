"""Keeps other sites' pages away from a gateway that has no keys.

A browser names a page's origin on every call but a GET to the page's own host. A site can point its host name at this
gateway, and then its calls look like the console's. So a name counts as ours only if no site can own it, or the
operator has listed it.
"""

import enum
import ipaddress
import re
from collections.abc import Iterable, Mapping

from ...schemas.errors import SetupError
from ..api.openai.errors import HttpError

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")
_NAME = re.compile(r"[a-z0-9_.-]+")
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]*)?")


class Hosts(enum.Enum):
    """Under which host names a route answers a call that has no `Origin`."""

    ANY = enum.auto()
    ANY_FOR_PROGRAMS = enum.auto()
    """For the routes that give out stored text to OpenAI's clients."""
    OURS = enum.auto()


class BrowserGuard:
    def __init__(self, origins: Iterable[str], hosts: Iterable[str] = ()) -> None:
        self.origins = [_checked_origin(origin) for origin in origins]
        self._hosts = {"localhost", *map(_checked_host, hosts)}

    def check(self, headers: Mapping[str, str], hosts: Hosts) -> None:
        """Raises `HttpError` if the call may come from another site's page. Header names are in lower case."""
        origin, host = headers.get("origin"), headers.get("host", "").lower()
        if origin is not None and (origin in self.origins or "*" in self.origins):
            return
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            raise _other_origin()
        if self._is_ours(host):
            return
        if hosts is Hosts.OURS or (hosts is Hosts.ANY_FOR_PROGRAMS and _is_from_a_browser(headers)):
            message = "The gateway does not know this host name. Its operator can set --allowed-host or --api-key."
            raise HttpError(403, "host_not_allowed", message)
        if origin is not None:
            raise _other_origin()

    def _is_ours(self, host: str) -> bool:
        if (found := _HOST.fullmatch(host)) is None:
            return False
        try:
            ipaddress.ip_address(name := found[1] or found[2])
        except ValueError:
            return name in self._hosts
        return True


def _is_from_a_browser(headers: Mapping[str, str]) -> bool:
    """A page can change its `Accept-Language`, but not remove it. Node.js sends one too, with `Sec-Fetch-Mode`."""
    return "sec-fetch-site" in headers or ("accept-language" in headers and "sec-fetch-mode" not in headers)


def _other_origin() -> HttpError:
    message = "Pages of this origin may not call the gateway. Its operator can allow one with --cors-origin."
    return HttpError(403, "origin_not_allowed", message)


def _checked_origin(text: str) -> str:
    """The origin as a browser would send it: lower case, and without a default port."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise SetupError(f"--cors-origin is * or an origin such as https://app.example.com, not {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _checked_host(text: str) -> str:
    if not _NAME.fullmatch(text.lower()):
        raise SetupError(f"--allowed-host is a name such as llm.example.com, with no scheme or port, not {text!r}")
    return text.lower()
