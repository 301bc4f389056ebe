"""The broker's address, and the credentials and TLS files for it. No error message from here quotes a secret."""

import base64
import importlib.util
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nkeys  # type: ignore[import-untyped]

from ...schemas.errors import SetupError

DEFAULT_URL = "nats://127.0.0.1:4222"

_SERVER = re.compile(r"(?P<scheme>\w+://)?(?:(?P<login>.*)@)?(?P<address>.*)", re.DOTALL)
_SEED = re.compile(rb"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_JWT = re.compile(rb"BEGIN NATS USER JWT-+\s+([\w.=-]+)")
_INBOX_PREFIX = re.compile(r"(?=.{1,200}$)[\w-]+(\.[\w-]+)*", re.ASCII)


@dataclass(frozen=True)
class Auth:
    url: str = field(default=DEFAULT_URL, repr=False)
    """One or more URLs, joined by commas. A `user:password@` or `token@` in any of them is used for all."""
    credentials: Path | None = None
    nkey: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    inbox_prefix: str = "_INBOX"

    @property
    def public_url(self) -> str:
        """The address without its secrets, for logs and messages."""
        return ",".join(server.expand(r"\g<scheme>\g<address>") for server in self._servers())

    def connect_options(self) -> dict[str, Any]:
        """The options for nats-py's `connect`. Raises `SetupError` for a mistake that shows without connecting."""
        self._check()
        options: dict[str, Any] = {"servers": self.public_url.split(","), "inbox_prefix": self.inbox_prefix}
        options |= self._login()
        if self.credentials:
            credentials = _Credentials(self.credentials)
            options |= {"signature_cb": credentials.sign, "user_jwt_cb": credentials.jwt}
        if self.nkey:
            options["nkeys_seed_str"] = _find(_SEED, "a user's nkey seed", _read(self.nkey), "--nats-nkey").decode()
        if self.tls_ca or self.tls_cert:
            options["tls"] = self._tls_context()
        return options

    def _servers(self) -> list[re.Match[str]]:
        # A comma inside a password is not a separator.
        separator = r",\s*(?=\w+://)" if "@" in self.url else r",\s*"
        return [server for text in re.split(separator, self.url.strip()) if (server := _SERVER.fullmatch(text))]

    def _login(self) -> dict[str, str]:
        """Parse the URL's login here: nats-py does not unescape it, and takes a secret with a slash for a host."""
        logins = {server["login"] for server in self._servers() if server["login"]}
        if len(logins) > 1:
            raise SetupError("the addresses in --nats-url have different logins; give one")
        if not logins:
            return {}
        user, colon, password = logins.pop().partition(":")
        return {"user": unquote(user), "password": unquote(password)} if colon else {"token": unquote(user)}

    def _check(self) -> None:
        if not _INBOX_PREFIX.fullmatch(self.inbox_prefix):
            raise SetupError("--nats-inbox-prefix must be up to 200 of A-Z a-z 0-9 _ -, with single dots between")
        if self.public_url.startswith(("ws://", "wss://")) and not importlib.util.find_spec("aiohttp"):
            raise SetupError("a WebSocket address in --nats-url needs the package aiohttp; install it")
        if self.credentials and self.nkey:
            raise SetupError("give --nats-creds or --nats-nkey, not both")
        if self.tls_key and not self.tls_cert:
            raise SetupError("--nats-tls-key needs --nats-tls-cert")

    def _tls_context(self) -> ssl.SSLContext:
        for file in filter(None, (self.tls_ca, self.tls_cert, self.tls_key)):
            _read(file)
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                # With no password given, OpenSSL would ask the terminal for one.
                context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except ssl.SSLError:
            raise SetupError("the TLS files for NATS are not PEM certificates with a matching, unlocked key") from None
        return context


class _Credentials:
    """A `.creds` file. nats-py's own reader loops for ever on one that has no JWT."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._jwt, self._seed = self._load()

    def sign(self, nonce: str) -> bytes:
        """Called on each connect, so the file is read again in case it was renewed. A half-written one is ignored."""
        with suppress(SetupError):
            self._jwt, self._seed = self._load()
        return base64.b64encode(nkeys.from_seed(self._seed).sign(nonce.encode()))

    def jwt(self) -> bytes:
        return self._jwt

    def _load(self) -> tuple[bytes, bytes]:
        text = _read(self._file)
        return _find(_JWT, "a user's JWT", text, "--nats-creds"), _find(_SEED, "a seed", text, "--nats-creds")


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        # The user may have given the secret itself in place of a file name, and then it must not be quoted.
        if _SEED.search(bytes(file)) or b"-----BEGIN" in bytes(file):
            raise SetupError("a NATS key or certificate was given as text; give the name of its file") from None
        raise SetupError(f"cannot read {file} ({error.strerror})") from None


def _find(pattern: re.Pattern[bytes], what: str, text: bytes, flag: str) -> bytes:
    if found := pattern.search(text):
        return found[1]
    raise SetupError(f"the file given as {flag} does not hold {what}")
