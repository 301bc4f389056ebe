"""How the Triton kernels are launched: the sizes of attention's blocks, chosen by head size to fit shared memory."""

from functools import cache
from typing import NamedTuple

LEAST_BLOCK = 16  # Of a matrix product in Triton.
ARITHMETIC = {"enable_fp_fusion": True}
"""Options of every launch. Triton's default is to change, and results should not move with its version."""

_MOST_ROWS = 64
_MOST_COLUMNS = 64
_KEY_BLOCK_BYTES = 16 * 2**10
_SPARE_BYTES = 2**10


class Processors(NamedTuple):
    """A GPU's streaming multiprocessors."""

    number: int
    shared_bytes: int
    """The most shared memory that one program may have."""


class Tiling(NamedTuple):
    columns: int
    """How many positions of the context are read at a time."""
    warps: int
    stages: int


def block_of(size: int) -> int:
    return max(1 << (size - 1).bit_length(), LEAST_BLOCK)


def wide_rows(head_block: int, item_size: int, shared_bytes: int) -> int:
    """How many queries of a prefill share their reads. They stay in shared memory, and may take a third of it."""
    rows = _MOST_ROWS
    while rows > LEAST_BLOCK and 3 * rows * head_block * item_size > shared_bytes:
        rows //= 2
    return rows


@cache
def choose_tiling(rows: int, head_block: int, item_size: int, shared_bytes: int) -> Tiling:
    """Choose the fastest tiling that fits shared memory, giving up pipeline stages before block size."""
    warps = 8 if rows * head_block > 64 * 128 else 4  # The running sums must fit in registers.
    columns = min(max(_KEY_BLOCK_BYTES // (head_block * item_size), LEAST_BLOCK), _MOST_COLUMNS)
    while columns >= LEAST_BLOCK:
        for stages in (3,):
            tiling = Tiling(columns, warps, stages)
            if _shared_bytes(tiling, rows, head_block, item_size) <= shared_bytes:
                return tiling
        columns //= 2
    return Tiling(LEAST_BLOCK, warps, 1)


def _shared_bytes(tiling: Tiling, rows: int, head_block: int, item_size: int) -> int:
    """An upper bound for the queries, the softmax weights, and the keys and values that are in flight."""
    # Every other stage goes to the page table, which has to be read before the keys can be.
    blocks = max(1, (tiling.stages - 1) // 2)
    if rows >= 64 and item_size == 2:
        blocks += 1  # Since Hopper, such products run asynchronously, and hold their block meanwhile.
    values = rows * (head_block + tiling.columns) + 2 * blocks * tiling.columns * head_block
    return values * item_size + _SPARE_BYTES
