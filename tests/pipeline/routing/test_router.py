from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headrace.pipeline.routing.prefixes import BLOCK_TOKENS, hashes_to_announce, hashes_to_look_up
from headrace.pipeline.routing.router import Router

DOCUMENT = list(range(1000))


def router_of(**held):
    router = Router()
    for worker, count in held.items():
        router.note_load(worker, count, 64 - count, now=0)
    return router


def choice(router, prompt, scope="t", now=0):
    return router.choose(hashes_to_look_up(scope, prompt), now)


@given(st.integers(0, 3000), st.integers(0, 3000))
def test_over_half_of_a_shared_prefix_is_found_and_nothing_beyond_it(length, shared):
    shared = min(shared, length)
    announced = set(hashes_to_announce("t", list(range(length + 1))))
    hashes = hashes_to_look_up("t", [*range(shared), *[9999] * 40])
    found = max((blocks for blocks, each in enumerate(hashes, 1) if each in announced), default=0)
    assert shared // BLOCK_TOKENS / 2 <= found <= shared // BLOCK_TOKENS
    assert found == shared // BLOCK_TOKENS or shared < length
    assert len(announced) <= 2 * length.bit_length()


def test_a_turn_goes_to_the_worker_with_the_longest_prefix_of_its_own_scope():
    router = router_of(a=0, b=5, c=0)
    router.note_prefixes("a", hashes_to_announce("t", DOCUMENT[:300]))
    router.note_prefixes("b", hashes_to_announce("t", DOCUMENT))
    assert choice(router, [*DOCUMENT, 1, 2]) == "b"
    assert choice(router, [*DOCUMENT, 1, 2], scope="other") is None
    assert choice(router, DOCUMENT[::-1]) is None


def test_a_worker_that_is_full_silent_or_far_busier_is_not_preferred():
    for held, now, length in ((64, 0, 1000), (0, 2, 1000), (20, 0, 100)):
        router = router_of(a=held)
        router.note_load("b", 0, 64, now)
        router.note_prefixes("a", hashes_to_announce("t", DOCUMENT[:length]))
        assert choice(router, DOCUMENT, now=now) is None


def test_an_instruction_that_everybody_shares_spreads_evenly():
    held = Counter(dict.fromkeys("abcd", 0))
    router = router_of(**held)
    for number in range(80):
        prompt = [*DOCUMENT, *[5000 + number] * 40]
        worker = choice(router, prompt) or min(held, key=held.get)  # The shared queue serves the idlest.
        held[worker] += 1
        router.note_load(worker, held[worker], 64 - held[worker], 0)
        router.note_prefixes(worker, hashes_to_announce("t", prompt))
    assert max(held.values()) - min(held.values()) <= 1


def test_the_oldest_prefixes_are_forgotten():
    router = Router(max_prefixes=20)
    for worker in "ab":
        router.note_load(worker, 0, 64, 0)
    for scope in "xyz":
        router.note_prefixes("a", hashes_to_announce(scope, DOCUMENT))
    assert [choice(router, DOCUMENT, scope) for scope in "xz"] == [None, "a"]
