"""Who may call, and as which tenant."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping

from ...schemas.errors import SetupError
from ...schemas.subjects import NAME_RULE, is_name
from ..api.openai.errors import HttpError
from .browsers import BrowserGuard, Hosts

_DEFAULT_TENANT = "default"
_KEY = re.compile(r"[!-~]+")


class Authenticator:
    def __init__(self, api_keys: Iterable[str], origins: Iterable[str], hosts: Iterable[str] = ()) -> None:
        self._guard = BrowserGuard(origins, hosts)
        self.origins = self._guard.origins
        self._tenants: dict[bytes, str] = {}
        for tenant, key in map(_split_key, api_keys):
            if self._tenants.setdefault(_digest(key), tenant) != tenant:
                raise SetupError("--api-key gives one key to two tenants")

    @property
    def has_keys(self) -> bool:
        return bool(self._tenants)

    def tenant_of(self, headers: Mapping[str, str], hosts: Hosts = Hosts.ANY) -> str:
        """Raises `HttpError` if the caller is not allowed. Header names are in lower case."""
        if self.has_keys:
            return self._owner_of(headers)
        self._guard.check(headers, hosts)
        return _DEFAULT_TENANT

    def _owner_of(self, headers: Mapping[str, str]) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            offered = _digest(key.strip())
            if owners := [tenant for known, tenant in self._tenants.items() if hmac.compare_digest(known, offered)]:
                return owners[0]
        message = "Send a valid key in the header `Authorization: Bearer KEY`, or in `x-api-key`."
        raise HttpError(401, "invalid_api_key", message)


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that the time taken does not reveal a key's length."""
    return hashlib.sha256(key.encode()).digest()


def _split_key(text: str) -> tuple[str, str]:
    # No message quotes the text: any part of it may be the secret.
    tenant, key = text.split(":", 1) if ":" in text else (_DEFAULT_TENANT, text)
    if not is_name(tenant):
        raise SetupError(f"--api-key is KEY or TENANT:KEY, and a tenant is {NAME_RULE}")
    if not _KEY.fullmatch(key):
        raise SetupError("--api-key needs a key of one or more ASCII characters, with no spaces")
    return tenant, key
