"""Stand-ins for a model, at the engine's `Model` seam, and a loop that drives an engine."""

import time
import zlib
from array import array
from dataclasses import dataclass, field

import torch

FAVOURED = 30.0


class ScriptedModel:
    """Favours what `script(tokens so far, prompt included)` gives.

    That is a token, a list of tokens (best first), a dict of logits by token, or None. All other logits are 0, or
    with `noise` a fixed random function of the tokens so far. The tokens are read back from the pages, as keys and
    values would be, so a fault in the page bookkeeping changes the output.
    """

    def __init__(self, vocabulary_size, script, *, noise=0.0, page_size=16, page_count=1024, step_tokens=256, wait_s=0):
        self.page_size, self.page_count, self.step_tokens = page_size, page_count, step_tokens
        self.vocabulary_size, self.script, self.noise, self.wait_s = vocabulary_size, script, noise, wait_s
        self.steps = []  # For each forward pass, its rows' (start, tokens, outputs).
        self._cache = {}
        self._contexts = []

    def forward(self, rows):
        time.sleep(self.wait_s)
        self.steps.append([(row.start, list(row.tokens), row.outputs) for row in rows])
        for row in rows:
            for position, token in enumerate(row.tokens, row.start):
                self._cache[self._slot(row, position)] = token
        self._contexts = []
        for row in rows:
            end = row.start + len(row.tokens)
            tokens = [self._cache[self._slot(row, position)] for position in range(end)] if row.outputs else []
            self._contexts += [tokens[:length] for length in range(end - row.outputs + 1, end + 1)]
        return torch.arange(len(self._contexts))[:, None]

    def logits(self, hidden, tokens=None):
        logits = torch.stack([self.logits_after(self._contexts[index]) for index in hidden[:, 0].tolist()])
        return logits if tokens is None else logits[:, tokens]

    def logits_after(self, tokens):
        logits = torch.zeros(self.vocabulary_size)
        if self.noise:
            seeded = torch.Generator().manual_seed(zlib.crc32(array("I", tokens)))
            logits.normal_(std=self.noise, generator=seeded)
        wanted = self.script(tokens)
        if not isinstance(wanted, dict):
            ranked = [] if wanted is None else [wanted] if isinstance(wanted, int) else wanted
            wanted = {token: FAVOURED - rank for rank, token in reversed(list(enumerate(ranked)))}
        for token, logit in wanted.items():
            logits[token] = logit
        return logits

    def _slot(self, row, position):
        page = row.pages[position // self.page_size]
        assert 0 <= page < self.page_count
        return page, position % self.page_size


def recite(answers, then=None):
    """A script that gives the tokens `answers[prompt]` in turn, whatever was sampled, and after them `then`."""
    longest_first = sorted(answers, key=len, reverse=True)

    def script(tokens):
        prompt = next((prompt for prompt in longest_first if tuple(tokens[: len(prompt)]) == prompt), None)
        said = None if prompt is None else len(tokens) - len(prompt)
        return answers[prompt][said] if prompt is not None and said < len(answers[prompt]) else then

    return script


class CostFreeModel:
    """Does no work that depends on the context, so that what is measured is the host.

    It favours one of `tokens`, chosen by the last token and its position, so there is next to nothing to copy. Its
    logits still have to be written and read: keep the vocabulary small where that should not count.
    """

    def __init__(self, vocabulary_size, tokens, *, page_size=16, page_count=65536, step_tokens=8192, wait_s=0):
        self.page_size, self.page_count, self.step_tokens = page_size, page_count, step_tokens
        self.wait_s = wait_s
        self._tokens = torch.tensor(list(tokens))
        self._logits = torch.zeros(0, vocabulary_size)

    def forward(self, rows):
        if self.wait_s:
            time.sleep(self.wait_s)
        mixed = [
            (row.tokens[at] + 1) * (row.start + at + 1) * 2654435761 >> 11 & 0xFFFFFF
            for row in rows
            for at in range(len(row.tokens) - row.outputs, len(row.tokens))
        ]
        return self._tokens[torch.tensor(mixed, dtype=torch.int64) % len(self._tokens)][:, None]

    def logits(self, hidden, tokens=None):
        if tokens is not None:
            return (hidden == tokens) * FAVOURED
        if len(self._logits) < len(hidden):
            self._logits = torch.empty(len(hidden), self._logits.shape[1])
        return self._logits[: len(hidden)].zero_().scatter_(1, hidden, FAVOURED)


@dataclass
class Outcome:
    """All of a request's updates, joined."""

    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    transitions: list = field(default_factory=list)
    cached_tokens: int = 0
    finish: str | None = None
    failure: object = None

    def add(self, update):
        assert self.finish is None, "an update came after the ending"
        assert self.failure is None, "an update came after the ending"
        self.tokens += update.tokens
        self.logprobs += update.logprobs or []
        self.transitions += update.transitions
        self.cached_tokens, self.finish, self.failure = update.cached_tokens, update.finish, update.failure


def drain(engine, outcomes=None, until=None):
    """Step until the engine is idle, or `until(outcomes)`. Gives an `Outcome` for each key."""
    outcomes = {} if outcomes is None else outcomes
    while not engine.idle and not (until and until(outcomes)):
        for update in engine.step():
            outcomes.setdefault(update.key, Outcome()).add(update)
    return outcomes
