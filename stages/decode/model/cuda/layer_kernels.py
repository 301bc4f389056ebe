"""Triton kernels for what lies between a Llama-shaped layer's matrix products. Tensors are contiguous."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def add_and_normalize(
    hidden, update, weight, summed, normalized, scale, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """One program for each token: the residual sum, and its RMS norm."""
    lanes = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0).to(tl.int64) * WIDTH + lanes, lanes < WIDTH
    state = tl.load(hidden + places, inside, 0.0).to(tl.float32)
    state += scale * tl.load(update + places, inside, 0.0).to(tl.float32)
    rounded = state.to(summed.dtype.element_ty)
    tl.store(summed + places, rounded, inside)
    state = rounded.to(tl.float32)
    state *= tl.rsqrt(tl.sum(state * state, 0) / WIDTH + epsilon)
    tl.store(normalized + places, state * tl.load(weight + lanes, inside, 0.0).to(tl.float32), inside)


@triton.jit
def rotate(
    projected,
    cosines,
    sines,
    query_weight,
    key_weight,
    rotated,
    epsilon,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
):
    """One program for each token and block of heads: the heads' RMS norm where there is one, then their rotation.

    `projected` holds each token's queries, keys and values, and `rotated` gets its queries and keys.
    """
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    lanes = tl.arange(0, HALF_BLOCK)[None, :]
    in_half = lanes < HALF
    inside = in_half & (head < HEADS + KV_HEADS)
    source = projected + (token * (HEADS + 2 * KV_HEADS) + head) * (2 * HALF) + lanes
    low, high = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low *= factor * _head_weights(query_weight + lanes, key_weight + lanes, in_half, head < HEADS)
        high *= factor * _head_weights(query_weight + HALF + lanes, key_weight + HALF + lanes, in_half, head < HEADS)
    cosine = tl.load(cosines + token * (2 * HALF) + lanes, in_half, 0.0).to(tl.float32)
    sine = tl.load(sines + token * (2 * HALF) + lanes, in_half, 0.0).to(tl.float32)
    target = rotated + (token * (HEADS + KV_HEADS) + head) * (2 * HALF) + lanes
    tl.store(target, low * cosine - high * sine, inside)
    tl.store(target + HALF, high * cosine + low * sine, inside)


@triton.jit
def _head_weights(of_queries, of_keys, inside, is_query):
    query_weights, key_weights = tl.load(of_queries, inside, 0.0), tl.load(of_keys, inside, 0.0)
    return tl.where(is_query, query_weights.to(tl.float32), key_weights.to(tl.float32))


@triton.jit
def gate(gate_and_up, gated, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each token and block: SiLU of a row's first half, times its second."""
    token = tl.program_id(0).to(tl.int64)
    lanes = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = gate_and_up + token * (2 * WIDTH) + lanes, lanes < WIDTH
    opening, up = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(gated + token * WIDTH + lanes, opening * tl.sigmoid(opening) * up, inside)
