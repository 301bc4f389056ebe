"""Throw-away nkeys, JWTs and certificates, and the broker settings that ask for them."""

import base64
import json
import os
import secrets
import subprocess
import time
from dataclasses import dataclass, field
from functools import partial

import nkeys

UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


@dataclass
class Lock:
    """A broker's `config`, and the settings that open it. `login` goes before the address."""

    config: dict | str
    settings: dict = field(default_factory=dict)
    login: str = ""
    secret: str = ""

    def url(self, broker):
        return broker.url.replace("//", f"//{self.login}")


def logging_to(file):
    """A stage's `prepare`, which sends all that it and its children write on standard error to a file."""
    return partial(_redirect, file)


def _redirect(file):
    from headrace.stages.isolation.pool import Pool

    async def start_with_the_first_grammar(_):
        """The compile stage's children never meet the broker, and take seconds to import torch."""

    os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    Pool.start = start_with_the_first_grammar


def new_key(kind=nkeys.PREFIX_BYTE_USER):
    return nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), kind))


def _jwt(issuer, subject, claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    names = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "name": "test"}
    body = names | {"jti": secrets.token_hex(8), "iat": int(time.time()), "nats": claims | {"version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def password(_folder):
    secret = f"p{secrets.token_hex(8)}"
    users = [{"user": "someone", "password": f"{secret}/@,%"}]
    return Lock({"authorization": {"users": users}}, login=f"someone:{secret}/%40,%25@", secret=secret)


def token(_folder):
    secret = f"t{secrets.token_hex(8)}"
    return Lock({"authorization": {"token": secret}}, login=f"{secret}@", secret=secret)


def nkey(folder):
    key, file = new_key(), folder / "user.nk"
    file.write_bytes(key.seed + b"\n")
    users = [{"nkey": key.public_key.decode()}]
    return Lock({"authorization": {"users": users}}, {"nats_nkey": file}, secret=key.seed.decode())


def creds(folder):
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key()
    system, account = new_key(nkeys.PREFIX_BYTE_ACCOUNT), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    limits = UNLIMITED | {"conn": -1}
    storage = dict.fromkeys(("mem_storage", "disk_storage", "streams", "consumer"), -1)
    accounts = {
        key.public_key.decode(): _jwt(operator, key, {"type": "account", "limits": allowed})
        for key, allowed in ((system, limits), (account, limits | storage))
    }
    (folder / "operator.jwt").write_text(_jwt(operator, operator, {"type": "operator"}))
    blocks = {"NATS USER JWT": _jwt(account, user, {"type": "user"} | UNLIMITED), "USER NKEY SEED": user.seed.decode()}
    file = folder / "user.creds"
    file.write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items())
    )
    config = {
        "operator": str(folder / "operator.jwt"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": accounts,
    }
    return Lock(config, {"nats_creds": file}, secret=user.seed.decode())


def tls(folder):
    """Both sides show a certificate of one private authority."""

    def issue(name, *options):
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", f"{name}.key"]
        command = ["openssl", "req", "-x509", *key, "-subj", f"/CN={name}", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    issue("ca", "-addext", "keyUsage=keyCertSign")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    issue("client", *signed)
    files = {"cert_file": "server.pem", "key_file": "server.key", "ca_file": "ca.pem"}
    ours = {"nats_tls_ca": "ca.pem", "nats_tls_cert": "client.pem", "nats_tls_key": "client.key"}
    return Lock(
        {"tls": {name: str(folder / file) for name, file in files.items()} | {"verify": True}},
        {name: folder / file for name, file in ours.items()},
        secret=(folder / "client.key").read_text().splitlines()[1],
    )
