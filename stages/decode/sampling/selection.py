"""Picks one token from each row of logits, on the logits' device and without waiting for it.

Random sampling uses the Gumbel-max trick: with exponential noise, the argmax of `probability / noise` is an exact
sample. Unlike a search of the cumulative distribution, it gives the same token when rounding moves the logits a little,
as it does from one batch to another. It first picks a block of ids and then an id in that block, which takes a few
hundred noise values rather than one for every token.
"""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from ....schemas.job import Sampling
from ..device.transfer import upload

NO_TOKEN = -1
"""Picked where a row's best logit is not a finite number."""

_BLOCK = 256
_MIN_TEMPERATURE = 1e-5  # Below this temperature sampling is greedy.
_MIN_LOG2_WEIGHT = -80.0  # Smaller weights count as 0: subnormal numbers are tens of times slower on a CPU.
_SHORTLIST = 128
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def choose(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """`logits` is `[n, vocabulary]`, and is overwritten. Returns `[n]` token ids."""
    tokens = _argmax(logits)
    best = logits.gather(1, tokens[:, None])
    rows = [row for row, each in enumerate(settings) if each.temperature >= _MIN_TEMPERATURE and each.top_k != 1]
    if len(rows) == len(settings):
        tokens = _sample(_weights(logits.sub_(best), settings), settings, positions)
    elif rows:
        index = upload(rows, np.int64, logits.device)
        random_settings = [settings[row] for row in rows]
        weights = _weights(logits.index_select(0, index).sub_(best[index]), random_settings)
        tokens[index] = _sample(weights, random_settings, [positions[row] for row in rows])
    return torch.where(best[:, 0].isfinite(), tokens, NO_TOKEN)


def _weights(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Unnormalised probabilities with a maximum of 1, and 0 for what the filters drop. Ties at a cut all stay."""
    device, size = logits.device, logits.shape[1]
    columns = [(math.log2(math.e) / each.temperature, each.min_p, each.top_p) for each in settings]
    scale, floor, top_p = upload(columns, np.float32, device).split(1, dim=1)
    weights = torch.threshold_(logits.mul_(scale), _MIN_LOG2_WEIGHT, -math.inf).exp2_()
    top_k = [each.top_k if 0 < each.top_k < size else size for each in settings]
    rows = [row for row, each in enumerate(settings) if top_k[row] < size or each.top_p < 1]
    if rows:
        index = upload(rows, np.int64, device)
        counts = [top_k[row] for row in rows]
        # The top-p cut is usually in a shortlist. Only the CPU tries one, because checking would wait for a GPU.
        widths = [_SHORTLIST if count == size and logits.is_cpu else count for count in counts]
        filtered = weights if len(rows) == len(settings) else weights[index]
        cut = _smallest_kept(filtered, upload(counts, np.int64, device)[:, None], top_p[index], min(max(widths), size))
        floor[index] = torch.maximum(floor[index], cut)
    if rows or any(each.min_p for each in settings):
        weights.mul_(torch.ge(weights, floor, out=torch.empty_like(weights)))
    return weights


def _smallest_kept(weights: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    """The smallest weight that top-k, and then top-p, keep. The `width` largest weights are searched first."""
    size = weights.shape[1]
    ranked = _descending(weights, width)
    mass = ranked.cumsum(1)
    total = torch.where(top_k < size, mass.gather(1, top_k.clamp(max=width) - 1), weights.sum(1, keepdim=True))
    last = torch.where(top_p < 1, torch.searchsorted(mass, top_p * total), size).minimum(top_k - 1)
    smallest = ranked.gather(1, last.clamp(max=width - 1))
    if weights.is_cpu and (deeper := last[:, 0] >= width).any():
        smallest[deeper] = _smallest_kept(weights[deeper], top_k[deeper], top_p[deeper], size)
    return smallest


def _sample(weights: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    count, size = weights.shape
    if size % _BLOCK:
        weights = pad(weights, (0, -size % _BLOCK))
    blocks = weights.view(count, -1, _BLOCK)
    seeds = [each.seed % 2**64 for each in settings]
    noise = upload(exponential_noise(seeds, positions, _BLOCK + blocks.shape[1]), np.float32, weights.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    in_block = blocks[torch.arange(count, device=weights.device), block]
    return block * _BLOCK + (in_block / noise[:, :_BLOCK]).argmax(1)


def exponential_noise(seeds: Sequence[int], positions: Sequence[int], width: int) -> npt.NDArray[np.float64]:
    """`[n, width]` positive values that depend on the seed and the position alone, on any machine."""
    streams = _mix(_mix(np.array(seeds, np.uint64) + _GOLDEN) + np.array(positions, np.uint64))
    bits = _mix(streams[:, None] + np.arange(1, width + 1, dtype=np.uint64) * _GOLDEN)
    noise: npt.NDArray[np.float64] = -np.log(((bits >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52)
    return noise


def _mix(bits: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """The finalizer of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


# On the CPU, torch's argmax and sort are several times slower than numpy's.


def _argmax(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)


def _descending(values: Tensor, count: int) -> Tensor:
    """The `count` largest of each row."""
    if values.is_cpu and count > values.shape[1] // 8:
        return torch.from_numpy(np.sort(values.numpy())[:, -count:]).flip(1)
    return values.topk(count).values
