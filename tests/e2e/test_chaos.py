"""A short run of bench/chaos.py, and that its checker finds each broken promise."""

import hashlib
import json
from argparse import Namespace

import chaos
import pytest
from checker import Evidence, violations

from support.broker import Broker

# Its six faults are of all five kinds, and one freezes a decode worker for longer than its lease. Decode is
# harmed before the broker is, because just after a broker's restart a worker may hold nothing to take over.
SEED = 23110


async def test_no_promise_is_broken_under_every_kind_of_fault(tiny_model, tmp_path):
    with Broker(tmp_path) as broker:
        options = Namespace(requests=150, faults=6, interval=chaos.FAULT_INTERVAL_S, seed=SEED, no_fencing=False)
        options.answer_tokens = (300, 500)  # So long that each decode worker always holds several requests.
        report = await chaos.run([broker], tiny_model, options)

    assert not report.deaths, report.deaths
    assert list(violations(report.evidence)) == []
    assert {"kill decode", "freeze decode", "kill detokenize"} <= report.faults.keys()
    assert {fault.split()[0] for fault in report.faults} == {"kill", "freeze", "cut", "term", "broker"}
    assert report.takeovers > 0
    assert report.routed > 0
    assert report.endings.total() == 150
    assert report.endings.keys() <= {"stop", "length", "cancelled", "grammar_invalid"}


def evidence_of(pieces=("ab", "c!"), reason="stop", constraint=None):
    body = json.dumps({"structured_outputs": constraint or {"regex": "[a-c]+!"}}).encode()
    digest = {"request_sha256": hashlib.sha256(body).hexdigest()}
    events = [{"type": "accepted"} | digest, *({"type": "content", "text": piece} for piece in pieces)]
    events = [event | {"seq": seq} for seq, event in enumerate([*events, {"type": "done", "finish_reason": reason}])]
    result = digest | {"finish_reason": reason, "message": {"content": "".join(pieces)}}
    evidence = Evidence(bodies={"a": body}, unbroken_text={"a": "abc!"})
    evidence.replayed["a"], evidence.heard["a"] = events, events[1:]
    evidence.stored_results["a"], evidence.consumed_results["a"] = [result], [result]
    return evidence


@pytest.mark.parametrize(
    ("answer", "found"),
    [
        ({}, []),
        ({"pieces": ["ab", "ab", "c!"]}, ["text repeated or missing"]),
        ({"constraint": {"regex": "x"}}, ["invalid"]),
        ({"constraint": {"json": {}}}, ["invalid"]),
        ({"pieces": ["ab"], "reason": "cancelled"}, ["cancelled unasked"]),
    ],
)
def test_the_checker_judges_an_answer(answer, found):
    assert [kind for kind, _ in violations(evidence_of(**answer))] == found


DAMAGE = {
    "lost": lambda seen: seen.replayed["a"].pop(),
    "ended twice": lambda seen: seen.stored_results["a"].append(seen.stored_results["a"][0]),
    "text after the ending": lambda seen: seen.replayed["a"].append({"type": "content", "text": "", "seq": 4}),
    "gap or repeat in seq": lambda seen: seen.replayed["a"][-1].update(seq=9),
    "heard but not stored": lambda seen: seen.heard["a"].append({"type": "content", "text": "x", "seq": 1}),
    "consumed but not stored": lambda seen: seen.consumed_results["a"].append({}),
    "another request's answer": lambda seen: seen.replayed["a"][0].update(request_sha256="0"),
    "result differs from events": lambda seen: seen.stored_results["a"][0].update(finish_reason="length"),
    "ended by a fault": lambda seen: seen.replayed["a"][-1].update(code="internal"),
    "never asked for": lambda seen: seen.stored_results["b"].append({}),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_the_checker_finds_damaged_delivery(kind):
    evidence = evidence_of()
    DAMAGE[kind](evidence)
    assert [found for found, _ in violations(evidence)] == [kind]
