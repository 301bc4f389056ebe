"""Tells one set of weights from another without reading them all.

A revision is a hash of the model's configuration, and of each tensor's name, type, shape and bytes: all the bytes of
a small tensor, and evenly spaced samples of a large one. Training, merging and quantizing change a whole tensor, so
samples detect them. Paths, dates and the way that tensors are spread over files do not affect the hash.
"""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ...schemas.errors import SetupError
from .checkpoint import Checkpoint

_SAMPLES, _SAMPLE_BYTES = 8, 8192
_MAX_INDEX_BYTES = 100_000_000  # The safetensors format's own limit.
# These say how a model was saved, and change no logit.
_INCIDENTAL = {"_name_or_path", "transformers_version", "use_cache", "text_config"}


class Identity(NamedTuple):
    revision: str
    format: str
    """The container and the types of the matrices, as in `GGUF Q4_K+Q6_K`."""


class _Stored(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    file: Path
    start: int
    size: int


def identify_weights(checkpoint: Checkpoint) -> Identity | None:
    """None where the weights are not on this machine."""
    if not (files := checkpoint.weight_files):
        return None
    try:
        if model := checkpoint.gguf:
            container, settings = "GGUF", model.hyperparameters()
            tensors = [
                _Stored(name, each.type.name, each.shape, each.part.path, each.offset, each.nbytes)
                for name, each in model.stored.items()
            ]
        else:
            config = {name: value for name, value in checkpoint.config.items() if name not in _INCIDENTAL}
            container, settings = "safetensors", json.dumps(config, sort_keys=True)
            tensors = [tensor for file in files for tensor in _safetensors_in(file)]
        digest = hashlib.sha256(settings.encode())
        zeroed = set()
        for tensor in sorted(tensors):
            digest.update(repr((tensor.name, tensor.type, tensor.shape)).encode())
            digest.update(sample := _sample(tensor))
            if not any(sample):
                zeroed.add(tensor)
        _refuse_gaps(checkpoint.name, tensors, zeroed)
        return Identity(digest.hexdigest()[:16], f"{container} {'+'.join(_types(tensors))}".strip())
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise SetupError(f"the weights of the model {checkpoint.name} are damaged; download them again") from None


def _refuse_gaps(name: str, tensors: list[_Stored], zeroed: set[_Stored]) -> None:
    """A download that reserved its file and then stopped leaves zeros. One zeroed matrix is legal: merges have them."""
    matrices = sorted((each for each in tensors if len(each.shape) > 1), key=lambda each: (each.file, each.start))
    for pair in pairwise(matrices):
        if zeroed.issuperset(pair):
            raise SetupError(f"the model {name} has only zeros where weights should be; download it again")


def _types(tensors: list[_Stored]) -> list[str]:
    """The types of the matrices, starting with the type that has the most weights."""
    counts: Counter[str] = Counter()
    for tensor in tensors:
        if len(tensor.shape) > 1:
            counts[tensor.type] += math.prod(tensor.shape)
    return sorted(counts, key=lambda name: (-counts[name], name))


def _sample(tensor: _Stored) -> bytes:
    with tensor.file.open("rb", buffering=0) as file:
        if tensor.size <= _SAMPLES * _SAMPLE_BYTES:
            return os.pread(file.fileno(), tensor.size, tensor.start)
        last = tensor.size - _SAMPLE_BYTES
        starts = (tensor.start + last * step // (_SAMPLES - 1) for step in range(_SAMPLES))
        return b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts)


def _safetensors_in(path: Path) -> Iterator[_Stored]:
    """Parse the index directly: the safetensors library gives no offsets, and needs torch to read bfloat16."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if (length := int.from_bytes(file.read(8), "little")) > min(file_size, _MAX_INDEX_BYTES):
            raise ValueError("the index is longer than the file")
        index = json.loads(file.read(length))
    for name, tensor in index.items():
        if name != "__metadata__":
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            if not (0 <= start <= stop <= file_size and tensor["dtype"].isidentifier()):
                raise ValueError("a tensor lies outside the file, or has no type")
            yield _Stored(name, tensor["dtype"], tuple(map(int, tensor["shape"])), path, start, stop - start)
