"""Names a prompt's prefixes by hashes, so that workers can say what they have cached without sending any text.

A collision can only misroute a request: the prefix cache itself compares the tokens.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence

BLOCK_TOKENS = 16


def hashes_to_look_up(scope: str, prompt: Sequence[int]) -> list[int]:
    """One for each whole number of blocks, shortest first. The last token is left out, since it is always computed."""
    return _hashes(scope, prompt, range(1, (len(prompt) - 1) // BLOCK_TOKENS + 1))


def hashes_to_announce(scope: str, tokens: Sequence[int]) -> list[int]:
    """A few prefixes, dense at both ends: prompts part after a shared instruction, or near the previous turn's end."""
    blocks = (len(tokens) - 1) // BLOCK_TOKENS
    powers = [1 << exponent for exponent in range(max(blocks, 0).bit_length())]
    return _hashes(scope, tokens, sorted({*powers, *(blocks + 1 - power for power in powers)}))


def _hashes(scope: str, tokens: Sequence[int], block_counts: Iterable[int]) -> list[int]:
    running = hashlib.blake2b(hashlib.sha256(scope.encode(errors="surrogatepass")).digest(), digest_size=7)
    data, done, found = memoryview(array("q", tokens)), 0, []
    for count in block_counts:
        running.update(data[done : count * BLOCK_TOKENS])
        found.append(int.from_bytes(running.digest()))
        done = count * BLOCK_TOKENS
    return found
