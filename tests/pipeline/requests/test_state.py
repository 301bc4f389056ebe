"""The request's state machine, under writers that race.

The writers use the real `RequestLog`. Only the stream is replaced, by a list that pauses wherever a call to the broker
could be delayed, so that a seed decides the order of every read and write. `check` does not use the table.
"""

import math
import random
import types
from collections import Counter

import pytest

from headrace.pipeline.broker.stream import Conflict, Stored
from headrace.pipeline.requests.log import RequestLog
from headrace.pipeline.requests.state import (
    CRASHES_ALONE_TO_POISON,
    CRASHES_TO_QUARANTINE,
    TRANSITIONS,
    LogStatus,
    RequestState,
)
from headrace.schemas.tokens import (
    Claim,
    Cleared,
    EarlyCancel,
    End,
    Open,
    ReasoningEnded,
    Release,
    Tokens,
    parse_record,
)
from headrace.schemas.work import RequestHeader

SEEDS = range(600)
SUBJECT = "log"


@types.coroutine
def pause():
    yield


class PausingStream:
    """One subject with the broker's compare-and-set. It also notes which writer stored each message."""

    def __init__(self):
        self.messages, self.authors, self.running, self.conflicts = [], [], None, 0
        self.room = types.SimpleNamespace(take=lambda *_, **__: pause())

    def subject(self, *_):
        return SUBJECT

    def is_last(self, seq):
        return seq == len(self.messages)

    async def append(self, subject, data, *, after):
        await pause()
        if not self.is_last(after):
            self.conflicts += 1
            raise Conflict(await self.last(subject))
        self.messages.append(stored := Stored(len(self.messages) + 1, subject, data, 1_767_225_600))
        self.authors.append(self.running)
        await pause()
        return stored.seq

    async def last(self, _):
        await pause()
        tail = self.messages[-1] if self.messages else None
        await pause()
        return tail

    async def read(self, _, after=0):
        while after < len(self.messages):
            yield self.messages[after]
            after += 1
            await pause()


def header_of(run):
    return RequestHeader(tenant="t", id="i", run=run, request_sha256="0", received_at=0, deadline=1)


def request_log_on(stream):
    streams = types.SimpleNamespace(tokens=stream)
    return RequestLog(streams, model="m", events_retention_s=math.inf, log_retention_s=math.inf)


async def admit(log, run):
    await log.append(SUBJECT, RequestState(run, "admission"), Open(run=run, ticket=header_of(run)))


async def cancel_early(log):
    await log.append(SUBJECT, RequestState("", "reaper"), EarlyCancel())


async def end(log, run, writer, reason):
    await log.append(SUBJECT, await log.peek(header_of(run), writer), End(run=run, reason=reason, decoded=False))


async def decode(log, run, owner, rng):
    """A worker whose tokens are their own positions. It ignores refusals, so only the state machine can stop it."""
    state, tokens = await log.read(header_of(run))
    position, ours = len(tokens), {"run": run, "owner": owner}
    await log.append(SUBJECT, state, Claim(**ours, item=1))
    others = [ReasoningEnded(**ours, reasoning_tokens=0, cause="marker"), Cleared(**ours), Release(**ours)]
    others.append(End(run=run, reason=rng.choice(["stop", "length", "error"]), decoded=True))
    for _ in range(rng.randrange(8)):
        if rng.random() < 0.2:
            await log.refresh(SUBJECT, state)
        if rng.random() < 0.7:
            position += await log.append(SUBJECT, state, Tokens(**ours, ids=(position,)))
        else:
            await log.append(SUBJECT, state, rng.choice(others))


def race(seed):
    """Run writers in a random order. Each starts at a random time, and may freeze for long or never go on."""
    rng, stream, running = random.Random(seed), PausingStream(), {}
    log = request_log_on(stream)
    for number in range(14):
        # The run `other` is a second request with the same id.
        run = "other" if rng.random() < 0.1 else "run"
        kinds = {"admit": 1, "cancel_early": 0.3} if number < 2 else {"admit": 1, "decode": 8, "end": 1.5}
        (kind,) = rng.choices(list(kinds), list(kinds.values()))
        name = f"{kind}.{number}"
        if kind == "admit":
            running[name] = admit(log, run)
        elif kind == "cancel_early":
            running[name] = cancel_early(log)
        elif kind == "decode":
            running[name] = decode(log, run, name, rng)
        else:
            writer = rng.choice(["admission", "compile", "decode", "detokenize", "reaper"])
            running[name] = end(log, run, writer, rng.choice(["cancelled", "error", "stop"]))
        for _ in range(rng.randrange(12)):
            if not running:
                break
            stream.running = rng.choice(list(running))
            try:
                for _ in range(rng.choice([1, 1, 2, 8])):
                    running[stream.running].send(None)
            except StopIteration:
                del running[stream.running]
    for crashed in running.values():
        crashed.close()
    return stream


def check(stream):
    """Assert the log's invariants, and return what happened in it."""
    opening, owner, tokens, seen = None, None, [], []
    for message, author in zip(stream.messages, stream.authors, strict=True):
        record = parse_record(message.data)
        assert "end" not in seen, "a record follows the end"
        if isinstance(record, EarlyCancel):
            assert not seen, "an early cancel is not first"
        elif isinstance(record, Open):
            assert opening is None, "the log is opened twice"
            assert record.cancelled == ("early_cancel" in seen), "an early cancel is lost"
            opening = record
        else:
            assert record.run == (opening and opening.run), "a record is not of the run that opened the log"
        match record:
            case Claim():
                seen += ["takeover"] if owner else []
                owner = author
            case Tokens() | ReasoningEnded() | Cleared() | Release():
                assert author == owner, "a writer is not the owner"
                owner = None if isinstance(record, Release) else owner
                tokens += getattr(record, "ids", ())
                assert tokens == list(range(len(tokens))), "a token is repeated or missing"
            case End():
                assert author == owner or record.reason in ("cancelled", "error"), "a writer is not the owner"
                assert record.decoded == ("claim" in seen), "the terminal event is left to the wrong stage"
                seen.append(record.reason)
        seen.append(record.type)
    return set(seen) | ({"conflict"} if stream.conflicts else set())


def check_every_seed():
    happened = Counter()
    for seed in SEEDS:
        try:
            happened.update(check(race(seed)))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    return happened


def test_no_order_of_writers_breaks_the_log():
    happened = check_every_seed()
    assert min(happened[name] for name in (*TRANSITIONS, "takeover", "conflict")) >= 5, happened


def test_the_check_fails_without_the_fence(monkeypatch):
    skip_to = RequestState.skip_to

    def skip_and_keep_the_role(self, *args):
        writer = self.writer
        skip_to(self, *args)
        self.writer = writer

    monkeypatch.setattr(RequestState, "skip_to", skip_and_keep_the_role)
    with pytest.raises(AssertionError, match=r"not the owner|repeated or missing"):
        check_every_seed()


@pytest.mark.parametrize("row", ["cancelled", "error", "claim"])
def test_the_check_fails_if_anything_may_follow_the_end(monkeypatch, row):
    allowed_in = TRANSITIONS[row].allowed_in | {LogStatus.ENDED}
    monkeypatch.setitem(TRANSITIONS, row, TRANSITIONS[row]._replace(allowed_in=allowed_in))
    with pytest.raises(AssertionError, match="follows the end"):
        check_every_seed()


def test_the_check_fails_without_compare_and_set(monkeypatch):
    monkeypatch.setattr(PausingStream, "is_last", lambda *_: True)
    with pytest.raises(AssertionError):
        check_every_seed()


OURS = {"run": "run", "owner": "o"}
CRASH, CRASH_ALONE, RELEASE = Claim(**OURS, item=1), Claim(**OURS, item=1, alone=True), Release(**OURS)


def verdict(*records):
    state = RequestState("run", "claimant")
    for seq, record in enumerate(records, 1):
        state.apply(record, seq)
    if state.crashes_alone >= CRASHES_ALONE_TO_POISON:
        return "poison"
    return "quarantined" if state.crashes >= CRASHES_TO_QUARANTINE else "free"


def test_only_crashing_alone_makes_a_poison_request():
    assert verdict(CRASH) == verdict(*[CRASH, RELEASE] * 5) == "free"
    assert verdict(*[CRASH] * 9) == verdict(CRASH, CRASH, CRASH_ALONE, CRASH_ALONE, RELEASE) == "quarantined"
    assert verdict(CRASH, CRASH, CRASH_ALONE, CRASH_ALONE) == "poison"
    assert verdict(CRASH, CRASH, CRASH_ALONE, CRASH_ALONE, Cleared(**OURS)) == "free"
    assert verdict(CRASH_ALONE, Cleared(**OURS), RELEASE, CRASH_ALONE, CRASH_ALONE) == "poison"
