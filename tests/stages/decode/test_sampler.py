import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from headrace.parsers.vocabulary import Vocabulary
from headrace.schemas.job import Sampling
from headrace.stages.decode.sampling.penalties import PenaltyState, has_penalties
from headrace.stages.decode.sampling.sampler import Draw, Sampler
from headrace.stages.decode.sampling.selection import NO_TOKEN, choose, exponential_noise
from headrace.stages.grammar.backends import bitmask_of
from headrace.stages.grammar.bitmask import allows, legal_tokens

SIZE = 600  # Not a multiple of a mask's word, nor of a block.
PADDING = range(590, SIZE)
VOCABULARY = Vocabulary(
    pieces=tuple(b"" if token in PADDING else b"x" for token in range(SIZE)),
    added={},
    control=frozenset(),
    end_tokens=frozenset(),
    encode=lambda text: [],
)


class Identity:
    """Its hidden states are its logits."""

    def __init__(self):
        self.computed = 0

    def logits(self, hidden, tokens=None):
        logits = hidden.clone() if tokens is None else hidden[:, tokens]
        self.computed += logits.numel()
        return logits


def reference_scores(logits, sampling, prompt, output, legal):
    scores = {token: logits[token] for token in legal if token not in PADDING}
    counts = Counter(output)
    for token, score in scores.items():
        if token in prompt or token in counts:
            score = score / sampling.repetition_penalty if score > 0 else score * sampling.repetition_penalty
        if token in counts:
            score -= sampling.presence_penalty + sampling.frequency_penalty * counts[token]
        scores[token] = score + sampling.logit_bias.get(token, 0)
    return scores


def reference_distribution(scores, sampling):
    ranked = sorted(scores, key=scores.get, reverse=True)
    if sampling.temperature == 0:
        return {ranked[0]: 1.0}
    ranked = ranked[: sampling.top_k or None]
    weights = {token: math.exp((scores[token] - scores[ranked[0]]) / sampling.temperature) for token in ranked}
    kept, mass, total = {}, 0, sum(weights.values())
    for token, weight in weights.items():
        if mass < sampling.top_p * total and weight >= sampling.min_p:
            kept[token] = weight
        mass += weight
    total = sum(kept.values())
    return {token: weight / total for token, weight in kept.items()}


def reference_pick(distribution, seed, position):
    noise = exponential_noise([seed], [position], 256 + 3)[0]
    blocks = Counter()
    for token, chance in distribution.items():
        blocks[token // 256] += chance
    block = max(blocks, key=lambda block: blocks[block] / noise[256 + block])
    runners = [token for token in distribution if token // 256 == block]
    return max(runners, key=lambda token: distribution[token] / noise[token % 256])


def random_sampling(rng):
    return Sampling(
        max_tokens=9,
        temperature=rng.choice([0, 0.3, 1, 5]),
        top_k=rng.choice([0, 0, 1, 5, 10_000]),
        top_p=rng.choice([1, 1, 0.9, 0.3, 1e-9]),
        min_p=rng.choice([0, 0, 0.1, 1]),
        seed=rng.getrandbits(64),
        presence_penalty=rng.choice([0, 0, 2, -2]),
        frequency_penalty=rng.choice([0, 0, 1.5, -2]),
        repetition_penalty=rng.choice([1, 1, 0.5, 3]),
        logit_bias=rng.choice([{}, {}, {3: 4.0, 5: -100, 595: 100}]),
        top_logprobs=rng.choice([None, None, 0, 3]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_mixed_batches_equal_the_slow_reference(seed, monkeypatch):
    if seed % 2:  # As with a large vocabulary, the rows are sampled a few at a time.
        monkeypatch.setattr("headrace.stages.decode.sampling.sampler._LOGITS_ON_A_CPU", 1)
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sampler, streams = Sampler(Identity(), VOCABULARY), []
    for _ in range(4):
        for *_, state in streams[::3]:
            sampler.penalties.release(state)
        del streams[::3]
        for _ in range(rng.choice([1, 8]) if seed else 45):
            sampling, tokens = random_sampling(rng), rng.choices(range(12), k=4)
            streams.append((sampling, tokens, PenaltyState(sampling, tokens, 4) if has_penalties(sampling) else None))
        draws, wanted = [], []
        hidden = torch.randn(2 * len(streams), SIZE, generator=generator) * 2
        hidden[:, :12] *= 3
        for sampling, tokens, state in streams:
            for draft in ([], rng.choices(range(12), k=3)):
                legal = rng.choice([range(SIZE), range(12), [0, *rng.sample(range(SIZE), 300)]])
                mask = None if len(legal) == SIZE else bitmask_of(legal, SIZE)
                few = None if mask is None else legal_tokens(mask, 20)
                row, position = len(draws), len(tokens) + len(draft)
                draws.append(Draw(row, sampling, position, mask, few, state, draft))
                scores = reference_scores(hidden[row].tolist(), sampling, tokens[:4], tokens[4:] + draft, legal)
                wanted.append(reference_pick(reference_distribution(scores, sampling), sampling.seed, position))
        sampler.sample(hidden, draws)
        assert [draw.token for draw in draws] == wanted
        for draw, logprobs in zip(draws, hidden.log_softmax(1), strict=True):
            if draw.sampling.top_logprobs is None:
                assert draw.logprobs is None
                continue
            top = logprobs[: PADDING.start].topk(draw.sampling.top_logprobs)
            assert draw.logprobs.logprob == pytest.approx(logprobs[draw.token].item())
            assert draw.logprobs.top == tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        for _, tokens, _ in streams:
            tokens += rng.choices(range(12), k=rng.randint(0, 3))


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize("filters", [{}, {"top_k": 20, "top_p": 0.9}, {"min_p": 0.05}])
def test_picks_follow_the_distribution(vary, filters):
    count, logits = 8000, torch.randn(SIZE, generator=torch.Generator().manual_seed(1)) * 2
    sampling = Sampling(max_tokens=1, temperature=0.8, **filters)
    settings = [sampling.model_copy(update={"seed": n}) if vary == "seed" else sampling for n in range(count)]
    picks = Counter(choose(logits.repeat(count, 1), settings, [0] * count if vary == "seed" else range(count)).tolist())
    distribution = reference_distribution(dict(enumerate(logits.tolist())), sampling)
    assert set(picks) <= set(distribution)
    cells = [(picks[token], chance * count) for token, chance in distribution.items() if chance * count >= 10]
    if (rest := count - sum(expected for _, expected in cells)) >= 10:
        cells.append((count - sum(seen for seen, _ in cells), rest))
    chi_squared = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    assert chi_squared < len(cells) + 4 * math.sqrt(2 * len(cells))


def test_rounding_in_the_logits_does_not_change_a_seeded_pick():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 20_000, generator=generator)
    nudged = logits + 1e-4 * torch.randn(logits.shape, generator=generator)
    settings = [Sampling(max_tokens=1, temperature=1, seed=7)] * 200
    assert torch.equal(choose(logits, settings, range(200)), choose(nudged, settings, range(200)))


def test_noise_is_the_same_in_every_release():
    # A request that is resumed across an upgrade must draw the same tokens.
    def mix(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    golden, seed, position = 0x9E3779B97F4A7C15, 2**64 - 1, 12
    stream = mix((mix((seed + golden) % 2**64) + position) % 2**64)
    wanted = [-math.log(((mix((stream + golden * n) % 2**64) >> 12) + 0.5) / 2**52) for n in (1, 2, 3)]
    assert exponential_noise([seed], [position], 3)[0].tolist() == pytest.approx(wanted)


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-40, 1e-5, 0.1])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_row_spoils_only_itself(temperature, poison):
    sampling = Sampling(max_tokens=1, temperature=temperature, top_p=0.9, top_logprobs=2)
    hidden = torch.zeros(4, SIZE)
    hidden[:, 9], hidden[1, 300], hidden[2] = 1e4, poison, -math.inf
    draws = [Draw(row, sampling, 0, bitmask_of([], SIZE) if row == 3 else None) for row in range(4)]
    Sampler(Identity(), VOCABULARY).sample(hidden, draws)
    assert [draw.token for draw in draws] == [9, NO_TOKEN, NO_TOKEN, NO_TOKEN]


def test_a_tight_mask_computes_only_its_logits():
    model, mask = Identity(), bitmask_of([4, 77, 500], SIZE)
    draw = Draw(0, Sampling(max_tokens=1), 0, mask, legal_tokens(mask, 10))
    Sampler(model, VOCABULARY).sample(torch.arange(float(SIZE))[None], [draw])
    assert (draw.token, model.computed) == (500, 3)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.01}, {"repetition_penalty": 1.1}, {"top_logprobs": 1}])
@pytest.mark.parametrize("mask", [None, bitmask_of(range(SIZE), SIZE)], ids=["free", "masked"])
def test_logits_beyond_the_vocabulary_are_dropped(settings, mask):
    sampling = Sampling(max_tokens=1, **settings)
    state = PenaltyState(sampling, [1], 1) if has_penalties(sampling) else None
    draws = [Draw(row, sampling, 0, mask, penalty_state=state) for row in range(2)]
    Sampler(Identity(), VOCABULARY).sample(torch.arange(SIZE + 63.0).repeat(2, 1), draws)
    assert [draw.token for draw in draws] == [PADDING[0] - 1] * 2


def test_the_device_is_read_only_once_everything_is_launched():
    # Any read of a meta tensor raises, so getting as far as the copy of the tokens shows that none came before.
    rng, draws = random.Random(0), []
    for row in range(40):
        sampling, mask = (
            random_sampling(rng),
            rng.choice([None, bitmask_of(range(9), SIZE), bitmask_of(range(400), SIZE)]),
        )
        state = PenaltyState(sampling, [1, 2, 3], 2) if has_penalties(sampling) else None
        draws.append(Draw(row, sampling, 0, mask, None if mask is None else legal_tokens(mask, 20), state, [4]))
    with pytest.raises(NotImplementedError, match="copy out of meta") as raised:
        Sampler(Identity(), VOCABULARY).sample(torch.empty(40, SIZE, device="meta"), draws)
    assert "read" in [entry.name for entry in raised.traceback]


def test_masks_round_trip():
    tokens = [0, 31, 32, 63, 300, 599]
    mask = bitmask_of(tokens, SIZE)
    assert mask.dtype == np.int32
    assert [token for token in range(SIZE) if allows(mask, token)] == legal_tokens(mask, 6).tolist() == tokens
    assert legal_tokens(mask, 5) is None
