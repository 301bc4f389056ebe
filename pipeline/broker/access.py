"""Where the broker is, and how to prove who we are."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...schemas.errors import SetupError

DEFAULT_URL = "nats://127.0.0.1:4222"


@dataclass(frozen=True)
class Access:
    url: str = field(default=DEFAULT_URL, repr=False)
    """One or more, joined by commas. Each may hold `user:password@` or `token@`."""
    credentials: Path | None = None
    nkey: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    inbox_prefix: str = "_INBOX"

    @property
    def servers(self) -> list[str]:
        # A comma inside a password is not a separator.
        separator = r",\s*(?=\w+://)" if "@" in self.url else r",\s*"
        return re.split(separator, self.url.strip())

    @property
    def public_url(self) -> str:
        """The address without its secrets, for logs and messages."""
        return ",".join(re.sub(r"^(\w+://)?.*@", r"\1", server, flags=re.DOTALL) for server in self.servers)

    def connect_options(self) -> dict[str, Any]:
        for file in (self.credentials, self.nkey, self.tls_ca, self.tls_cert, self.tls_key):
            if file is not None and not file.is_file():
                raise SetupError(f"there is no file {file}")
        options: dict[str, Any] = {"servers": self.servers, "inbox_prefix": self.inbox_prefix}
        if self.credentials:
            options["user_credentials"] = str(self.credentials)
        if self.nkey:
            options["nkeys_seed_str"] = self.nkey.read_text().strip()
        if self.tls_ca or self.tls_cert:
            options["tls"] = self._tls_context()
        return options

    def _tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except ssl.SSLError:
            raise SetupError("the TLS files for NATS are not PEM certificates with a matching key") from None
        return context
