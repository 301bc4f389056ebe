"""Picks one token from each row of logits, on the logits' device and without waiting for it.

A random pick is an exponential race: the winner of `probability / noise` is an exact sample. Unlike a walk along
the cumulative distribution, a race has the same winner when rounding moves the logits a little, as it does from one
batch to another. It is run in two heats, among blocks of ids and then within one, which takes a few hundred noise
values rather than one for every token.
"""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...schemas.job import Sampling
from .transfer import upload

NO_TOKEN = -1
"""Picked where a row's best logit is not a finite number."""

_BLOCK = 256
_COLDEST = 1e-5  # Below this temperature a pick is greedy.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def choose(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """`logits` is `[n, vocabulary]`, and is overwritten. Gives `[n]` token ids."""
    tokens = _argmax(logits)
    best = logits.gather(1, tokens[:, None])
    rows = [row for row, each in enumerate(settings) if each.temperature >= _COLDEST and each.top_k != 1]
    if len(rows) == len(settings):
        tokens = _race(_weights(logits.sub_(best), settings), settings, positions)
    elif rows:
        index = upload(rows, np.int64, logits.device)
        warm = [settings[row] for row in rows]
        weights = _weights(logits.index_select(0, index).sub_(best[index]), warm)
        tokens[index] = _race(weights, warm, [positions[row] for row in rows])
    return torch.where(best[:, 0].isfinite(), tokens, NO_TOKEN)


def _weights(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Unnormalised probabilities with a maximum of 1, and 0 for what the filters drop. Ties at a cut all stay."""
    columns = [(each.temperature, each.min_p) for each in settings]
    temperature, floor = upload(columns, np.float32, logits.device).split(1, dim=1)
    weights = logits.div_(temperature).exp_()
    rows = [row for row, each in enumerate(settings) if each.top_k > 0 or each.top_p < 1]
    if rows:
        index = upload(rows, np.int64, logits.device)
        cut = _lightest_kept(weights.index_select(0, index), [settings[row] for row in rows])
        floor[index] = torch.maximum(floor[index], cut)
    if rows or any(each.min_p for each in settings):
        weights.mul_(weights >= floor)
    return weights


def _lightest_kept(weights: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Top-k, then top-p of what is left."""
    device, size = weights.device, weights.shape[1]
    counts = [each.top_k if 0 < each.top_k < size else size for each in settings]
    ranked = _descending(weights, max(counts))
    last = upload(counts, np.int64, device)[:, None] - 1
    mass = ranked.cumsum(1)
    top_p = upload([each.top_p for each in settings], np.float32, device)[:, None]
    reached = torch.searchsorted(mass, top_p * mass.gather(1, last))
    return ranked.gather(1, torch.where(top_p < 1, torch.minimum(reached, last), last))


def _race(weights: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    count, size = weights.shape
    if size % _BLOCK:
        weights = pad(weights, (0, -size % _BLOCK))
    blocks = weights.view(count, -1, _BLOCK)
    seeds = [each.seed for each in settings]
    noise = upload(exponential_noise(seeds, positions, _BLOCK + blocks.shape[1]), np.float32, weights.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    runners = blocks[torch.arange(count, device=weights.device), block]
    return block * _BLOCK + (runners / noise[:, :_BLOCK]).argmax(1)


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


# On the CPU, numpy has vector code for these two and torch has not: it is ten times slower or more.


def _argmax(values: Tensor) -> Tensor:
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)


def _descending(values: Tensor, count: int) -> Tensor:
    """The `count` largest of each row. Overwrites `values`."""
    if not values.is_cpu:
        return values.topk(count).values
    rows = values.numpy()
    rows.partition(-count)
    rows[:, -count:].sort()
    return values[:, -count:].flip(1)
