"""Triton kernels that write and read the paged cache. One attention kernel serves decode, verification and prefill.

A pool is `[slots, kv heads, size]`. A tile is four integers: its first token in the batch, how many tokens it has,
the position of the first, and its row of the page tables. Lengths are read on the device, so a launch can be replayed
for any context.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def store(
    key,
    value,
    key_pool,
    value_pool,
    slots,
    key_token_stride,
    key_head_stride,
    value_token_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each token and head. Padding has a negative slot, and is not stored."""
    token, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    place, lanes = slot * KV_HEADS + head, tl.arange(0, BLOCK)
    in_key, in_value = lanes < KEY_SIZE, lanes < VALUE_SIZE
    new_key = tl.load(key + token * key_token_stride + head * key_head_stride + lanes, in_key)
    new_value = tl.load(value + token * value_token_stride + head * value_head_stride + lanes, in_value)
    tl.store(key_pool + place * KEY_SIZE + lanes, new_key, in_key)
    tl.store(value_pool + place * VALUE_SIZE + lanes, new_value, in_value)


@triton.jit(do_not_specialize=["table_stride", "window"])
def attend(
    query,
    key_pool,
    value_pool,
    sinks,
    tables,
    tiles,
    output,
    log_sums,
    token_stride,
    head_stride,
    table_stride,
    window,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
):
    """One program for each kv head, tile and split. A row is one token's query in one head of the group.

    With `log_sums`, each program covers a stretch of the context and leaves `[ROWS, VALUE_BLOCK]` for `merge`.
    """
    kv_head, tile, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count = tl.load(tiles + 4 * tile + 1).to(tl.int32)
    if count == 0:
        return
    first_position = tl.load(tiles + 4 * tile + 2).to(tl.int32)
    table = tables + tl.load(tiles + 4 * tile + 3) * table_stride

    rows = tl.arange(0, ROWS)
    live = rows < count * GROUP
    token = tl.load(tiles + 4 * tile) + rows // GROUP
    head = kv_head * GROUP + rows % GROUP
    position = first_position + rows // GROUP
    key_lanes, value_lanes = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    query_rows = query + token * token_stride + head * head_stride
    queries = tl.load(query_rows[:, None] + key_lanes, live[:, None] & (key_lanes < KEY_SIZE), 0.0)

    begin = tl.maximum(first_position + 1 - window, 0) // COLUMNS * COLUMNS
    end = first_position + count
    stretch = tl.cdiv(end - begin, tl.num_programs(2) * COLUMNS) * COLUMNS
    begin += split * stretch
    end = tl.minimum(end, begin + stretch)

    # The running softmax: the highest score, the sum of exp(score - highest), and the values weighted likewise.
    highest = tl.full([ROWS], -float("inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, VALUE_BLOCK], tl.float32)
    if sinks is not None:
        highest = tl.where(split == 0, tl.load(sinks + head), highest)
        total = tl.where(split == 0, 1.0, total)

    for start in range(begin, end, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        written = columns < end  # Slots beyond may hold anything, NaN too, so they are not even read.
        page = tl.load(table + columns // PAGE_SIZE, written, 0).to(tl.int64)
        place = ((page * PAGE_SIZE + columns % PAGE_SIZE) * KV_HEADS + kv_head)[:, None]
        keys = tl.load(key_pool + place * KEY_SIZE + key_lanes, written[:, None] & (key_lanes < KEY_SIZE), 0.0)
        values = tl.load(
            value_pool + place * VALUE_SIZE + value_lanes, written[:, None] & (value_lanes < VALUE_SIZE), 0.0
        )
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)  # tanh
        age = position[:, None] - columns[None, :]
        scores = tl.where(written[None, :] & (age >= 0) & (age < window), scores, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        base = tl.where(raised == -float("inf"), 0.0, raised)
        weights, fade = tl.exp(scores - base[:, None]), tl.exp(highest - base)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        highest = raised

    total = tl.where(total == 0, 1.0, total)
    mixed /= total[:, None]
    if log_sums is not None:
        part = ((tile.to(tl.int64) * KV_HEADS + kv_head) * ROWS + rows) * tl.num_programs(2) + split
        tl.store(log_sums + part, highest + tl.log(total), live)
        tl.store(output + part[:, None] * VALUE_BLOCK + value_lanes, mixed, live[:, None])
    else:
        output_rows = output + (token * (KV_HEADS * GROUP) + head) * VALUE_SIZE
        tl.store(output_rows[:, None] + value_lanes, mixed, live[:, None] & (value_lanes < VALUE_SIZE))


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts,
    log_sums,
    tiles,
    output,
    splits,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
):
    """One program for each kv head, tile and row: weighs each split's result by its share of the softmax."""
    kv_head, tile, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    if row >= tl.load(tiles + 4 * tile + 1) * GROUP:
        return
    split, lanes = tl.arange(0, MOST_SPLITS), tl.arange(0, VALUE_BLOCK)
    part = ((tile.to(tl.int64) * KV_HEADS + kv_head) * ROWS + row) * splits + split
    shares = tl.load(log_sums + part, split < splits, -float("inf"))
    results = tl.load(parts + part[:, None] * VALUE_BLOCK + lanes[None, :], (split < splits)[:, None], 0.0)
    highest = tl.max(shares, 0)
    weights = tl.exp(shares - tl.where(highest == -float("inf"), 0.0, highest))
    total = tl.sum(weights, 0)
    mixed = tl.sum(results * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    token = tl.load(tiles + 4 * tile) + row // GROUP
    head = kv_head * GROUP + row % GROUP
    tl.store(output + (token * (KV_HEADS * GROUP) + head) * VALUE_SIZE + lanes, mixed, lanes < VALUE_SIZE)
