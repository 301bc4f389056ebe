"""Fetches `REPO:TAG` from the Hugging Face hub. A stage that needs no weights fetches only the headers."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ....schemas.errors import SetupError
from ..download import not_fetched
from .faults import blaming
from .header import parse_header
from .model import GgufModel
from .names import choose, matching, part_names

log = logging.getLogger(__name__)

# Headers are cached in this folder, beside the hub client's `snapshots`, so removing the repository removes them too.
# Each cached file is a header, followed by the size of the whole file.
_HEADERS = "headrace-headers"
_SIZE_BYTES = 8


def fetch(repository: str, wanted: str, *, weights: bool) -> tuple[list[Path], list[int]]:
    """Return `Checkpoint.gguf_files` and `gguf_sizes`."""
    try:
        # A copy on disk is used as it is, so start-up needs no network, and every stage gets the same revision.
        cache = Path(hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))
        if whole := _cached(cache, "snapshots", wanted):
            return whole[1], []
        commit, headers = _cached(cache, _HEADERS, wanted) or (None, [])
        if weights or not headers:
            listed = [each.rfilename for each in hub.model_info(repository, revision=commit).siblings or ()]
            names = choose(repository, list(filter(_stays_inside, listed)), wanted)
            # The files give the commit and the sizes, because a mirror's index may describe an older commit.
            files = {
                name: hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=commit)) for name in names
            }
            sizes, commit = {name: file.size or 0 for name, file in files.items()}, files[names[0]].commit_hash or ""
            if not commit.isalnum():
                raise ValueError("the hub named no commit")
            headers = [cache / _HEADERS / commit / name for name in names]
            # `hf cache` reports a repository that has no `snapshots` folder as corrupt.
            (cache / "snapshots").mkdir(parents=True, exist_ok=True)
            for name, header in zip(names, headers, strict=True):
                if not header.is_file():
                    _fetch_header(repository, name, commit, sizes[name], header)
            if weights:
                GgufModel(headers, [sizes[name] for name in names])  # Refuse a bad model before downloading it.
                return _download(repository, names, commit), []
        return headers, [_whole_size(header) for header in headers]
    except SetupError:
        raise
    except Exception as error:
        log.debug("the download failed", exc_info=True)
        raise not_fetched("model", f"{repository}:{wanted}", error) from error


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _cached(cache: Path, kind: str, wanted: str) -> tuple[str, list[Path]] | None:
    """The commit and the files of a complete copy in the cache, if there is one."""
    for folder in _commits(cache, kind):
        names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
        if len(found := matching(names, wanted)) == 1 and names.issuperset(parts := part_names(found[0])):
            return folder.name, [folder / name for name in parts]
    return None


def _commits(cache: Path, kind: str) -> Iterator[Path]:
    """The cached commits' folders: the one that `main` last pointed to, and then the others, newest first."""
    main = ""
    with suppress(OSError):
        main = (cache / "refs" / "main").read_text().strip()
    folders = [folder for folder in (cache / kind).glob("*") if folder.is_dir()]
    yield from sorted(folders, key=lambda folder: (folder.name == main, folder.stat().st_mtime), reverse=True)


def _download(repository: str, names: list[str], commit: str) -> list[Path]:
    """The hub client locks each file, so workers on one machine share a download."""
    log.info("downloading %s", repository)
    return [Path(hub.hf_hub_download(repository, name, revision=commit)) for name in names]


def _fetch_header(repository: str, name: str, commit: str, size: int, target: Path) -> None:
    """Stream the file from its start, and close the connection where the header ends."""
    url, received = hub.hf_hub_url(repository, name, revision=commit), bytearray()
    timeout_s = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with hub.get_session().stream(
        "GET", url, headers=build_hf_headers(), follow_redirects=True, timeout=timeout_s
    ) as reply:
        hub.hf_raise_for_status(reply)
        chunks = reply.iter_bytes()

        def read(_: int) -> bytes:
            received.extend(chunk := next(chunks, b""))
            return chunk

        with blaming(f"{name} of {repository}"):
            header = parse_header(read, size)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Write and then rename, because another stage that starts at the same time must not see half a file.
    with tempfile.NamedTemporaryFile(dir=target.parent, delete=False) as file:
        file.write(received[: header.data_start] + size.to_bytes(_SIZE_BYTES, "little"))
    os.chmod(file.name, 0o644)
    os.replace(file.name, target)


def _whole_size(header: Path) -> int:
    with header.open("rb") as file:
        file.seek(-_SIZE_BYTES, os.SEEK_END)
        return int.from_bytes(file.read(), "little")
