"""`REPO:TAG`, against a stand-in for the hub on loopback."""

import hashlib
import json
import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from headrace.schemas.errors import SetupError
from headrace.stages.checkpoint import Checkpoint
from headrace.stages.checkpoint.gguf.names import choose
from headrace.stages.checkpoint.revision import identify_weights
from support.gguf_files import build_gguf, write_gguf

REPO, COMMIT = "maker/Tiny-GGUF", "c0ffee" * 6 + "abcd"
NAMES = [
    "README.md",
    "imatrix_unsloth.gguf",
    "mmproj-F16.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M.i1-IQ4_XS.gguf",
    "M-BF16.gguf",
    "m-q4_0.gguf",
    "m-q4_0-00001-of-00001.gguf",
    "Q8_0/M-00002-of-00002.gguf",
    "Q8_0/M-00001-of-00002.gguf",
    "M-Q5_0-00001-of-00002.gguf",
    "A-Q6_K.gguf",
    "B-Q6_K.gguf",
]


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("IQ4_XS", ["M.i1-IQ4_XS.gguf"]),
        ("Q4_0", ["m-q4_0.gguf"]),
        ("Q8_0", ["Q8_0/M-00001-of-00002.gguf", "Q8_0/M-00002-of-00002.gguf"]),
        ("B-Q6_K.gguf", ["B-Q6_K.gguf"]),
    ],
)
def test_a_tag_names_one_model(wanted, files):
    assert choose(REPO, NAMES, wanted) == files


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ("Q4_K", "no Q4_K file; it has BF16, IQ4_XS, Q4_0, Q4_K_M, Q5_0, Q6_K, Q8_0, UD-Q4_K_XL$"),
        ("Q4_K_XL", "no Q4_K_XL file"),
        ("F16", "no F16 file"),
        ("Q6_K", "several files for Q6_K: A-Q6_K.gguf, B-Q6_K.gguf"),
        ("Q5_0", "lacks the part 'M-Q5_0-00002-of-00002.gguf'"),
    ],
)
def test_a_tag_that_names_no_one_model(wanted, said):
    with pytest.raises(SetupError, match=said):
        choose(REPO, NAMES, wanted)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        folder = self.server.folder
        if self.path.startswith(f"/api/models/{REPO}"):  # Like a mirror's, this index names a commit that it lacks.
            files = [(str(file.relative_to(folder)), file.stat().st_size) for file in folder.rglob("*.gguf")]
            listed = [{"rfilename": name, "size": size} for name, size in files]
            body = json.dumps({"id": REPO, "sha": COMMIT[::-1], "siblings": listed}).encode()
        elif self.path.startswith((f"/{REPO}/resolve/main/", f"/{REPO}/resolve/{COMMIT}/")):
            body = (folder / self.path.split("/", 5)[5]).read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")
        return None

    do_HEAD = do_GET

    def log_message(self, *_):
        self.server.requests += 1


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.cache, server.requests = tmp_path / "hub", tmp_path / "cache", 0
        (server.folder / "F16").mkdir(parents=True)
        write_gguf(original, server.folder / "F16" / "Tiny-F16.gguf", "F16", parts=2)
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"HF_HUB_CACHE": str(server.cache), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (settings | {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.shutdown()


def test_only_decode_downloads_the_weights_and_nobody_asks_twice(hub, original, tmp_path):
    light = Checkpoint.open(f"{REPO}:f16")
    assert (light.weight_files, identify_weights(light)) == ([], None)
    assert light.vocabulary.fingerprint == original.vocabulary.fingerprint
    assert sum(file.stat().st_size for file in hub.cache.rglob("*") if file.is_file()) < 10_000
    asked = hub.requests
    assert (Checkpoint.open(f"{REPO}:F16").config, hub.requests) == (light.config, asked)

    whole = Checkpoint.open(f"{REPO}:F16", weights=True)
    assert [file.name for file in whole.weight_files] == [f"Tiny-F16-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert identify_weights(whole) == identify_weights(build_gguf(original, tmp_path / "local.gguf", "F16"))

    shutil.rmtree(next(hub.cache.rglob("headrace-headers")))  # As if `hf download` had filled the cache.
    asked = hub.requests
    for weights in (False, True):
        assert Checkpoint.open(f"{REPO}:F16", weights=weights).weight_files == whole.weight_files
    assert hub.requests == asked


def test_what_the_hub_cannot_give_is_refused_before_any_download(hub, original):
    write_gguf(original, hub.folder / "Tiny-F32.gguf", keys={"general.architecture": "mamba"})
    (hub.folder / "Tiny-Q8_0.gguf").write_text("<html>")
    for model, said in [
        (f"{REPO}:Q4_K_M", "no Q4_K_M file; it has F16, F32, Q8_0"),
        (f"{REPO}:Q8_0", f"Tiny-Q8_0.gguf of {REPO} is a web page"),
        (f"{REPO}:F32", "architecture 'mamba'"),
        ("maker/absent:F16", "maker/absent:F16 is not a folder, and could not be fetched"),
    ]:
        with pytest.raises(SetupError, match=said):
            Checkpoint.open(model, weights=True)
    assert list(hub.cache.rglob("blobs")) == []
