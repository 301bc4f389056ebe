// Dot products of bytes, four to a 32-bit lane, and of bfloat16 pairs.
//
// A lane is one output. It starts at `dot_start`, gains four inputs with each `dot_add`, and `dot_finish` gives its
// exact integer sum times a scale, rounded once. Weights arrive as unsigned bytes that exceed their value by an offset,
// or as signed bytes.
#pragma once

#include <stdbool.h>

#include "vector.h"

typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));

#if defined(WITH_AVX512)
#define X86(name) _mm512_##name
#define INTEGER_TILE_ROWS 6
typedef __m512i Native;
#elif defined(WITH_AVX2)
#define X86(name) _mm256_##name
#define INTEGER_TILE_ROWS 4
typedef __m256i Native;
#else
#define INTEGER_TILE_ROWS 4
#endif

// Keeps the compiler from regrouping a chain of integer sums, which would need more registers than there are.
#if defined(EMULATED) || defined(WITH_NEON)
#define IN_REGISTER(value)
#else
#define IN_REGISTER(value) __asm__("" : "+v"(value))
#endif

INLINE Integers splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return word + (Integers){0};
}

// Replaces each byte, which is below 16, by that entry of the table.
INLINE Bits look_up(const uint8_t *table, Bits indexes) {
#if defined(WITH_NEON)
    return (Bits)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes);
#else
    Bits tables;
    UNROLLED for (int lane = 0; lane < LANES; lane += 4) memcpy((uint32_t *)&tables + lane, table, 16);
    return (Bits)X86(shuffle_epi8)((Native)tables, (Native)indexes);
#endif
}

#if defined(WITH_NEON) || defined(WITH_VNNI)

// What `dot_start` needs to know of a run of inputs: the sums of the first two, and of the last two, in each four.
INLINE int32_t join_sums(int32_t first_pairs, int32_t second_pairs) { return -(first_pairs + second_pairs); }

// Sums start from the bits of the float 1.5 * 2^23, whose last bit is worth 1, so they end as floats with no
// conversion. A weight's scale has at most 19 significant bits, so its product with that float is exact.
#define DOT_ORIGIN 0x1.8p23f
INLINE Integers dot_start(const int32_t *sums, int offset) {
    return splat_word(sums) * offset + (Integers)splat(DOT_ORIGIN);
}

INLINE Vector dot_finish(Integers sums, Vector scale, bool eight_bits) {
    return multiply_add((Vector)sums, scale, scale * -DOT_ORIGIN);
}

#else

// Without VNNI a lane holds two 16-bit sums. They may wrap on the way, because for weights of up to 6 bits the true
// sum of a run fits.
INLINE int32_t join_sums(int32_t first_pairs, int32_t second_pairs) {
    return (int32_t)((uint16_t)-first_pairs | (uint32_t)-second_pairs << 16);
}

INLINE Integers dot_start(const int32_t *sums, int offset) {
    return (Integers)((UnsignedShorts)splat_word(sums) * (uint16_t)offset);
}

INLINE Integers add_halves(Integers pairs) { return (Integers)X86(madd_epi16)((Native)pairs, X86(set1_epi16)(1)); }

INLINE Vector dot_finish(Integers sums, Vector scale, bool eight_bits) {
    return to_floats(eight_bits ? sums : add_halves(sums)) * scale;
}

#endif

#if defined(WITH_NEON)

enum { EIGHT_BIT_OFFSET = 0 };

INLINE Integers dot_add(Integers sums, Bits weights, const int8_t *inputs, int step, bool eight_bits) {
#if defined(WITH_DOTPROD)
    int8x16_t sixteen = vld1q_s8(inputs + step / 4 * 16);
#define BY_LANE(LANE) \
    case LANE: return (Integers)vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights, sixteen, LANE);
    switch (step % 4) { BY_LANE(0) BY_LANE(1) BY_LANE(2) BY_LANE(3) }
    return sums;
#else
    int8x8_t four = vget_low_s8((int8x16_t)splat_word(inputs + 4 * step));
    int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8((int8x16_t)weights), four));
    int32x4_t high = vpaddlq_s16(vmull_s8(vget_high_s8((int8x16_t)weights), four));
    return sums + (Integers)vpaddq_s32(low, high);
#endif
}

#elif defined(WITH_VNNI)

enum { EIGHT_BIT_OFFSET = 128 };

INLINE Integers dot_add(Integers sums, Bits weights, const int8_t *inputs, int step, bool eight_bits) {
    Native four = (Native)splat_word(inputs + 4 * step);
#if defined(WITH_AVX512) || defined(EMULATED)
    return (Integers)X86(dpbusd_epi32)((Native)sums, (Native)weights, four);
#else
    return (Integers)_mm256_dpbusd_avx_epi32((Native)sums, (Native)weights, four);
#endif
}

#else

enum { EIGHT_BIT_OFFSET = 0 };

INLINE Native with_signs_of(Native values, Native signs) {
#if defined(WITH_AVX512)
    return _mm512_mask_sub_epi8(values, _mm512_movepi8_mask(signs), _mm512_setzero_si512(), values);
#else
    return _mm256_sign_epi8(values, signs);
#endif
}

INLINE Integers dot_add(Integers sums, Bits weights, const int8_t *inputs, int step, bool eight_bits) {
    Native four = (Native)splat_word(inputs + 4 * step);
    // A pair of products saturates at 16 bits. Unsigned 8-bit weights could reach that, and their magnitudes cannot.
    if (eight_bits) {
        Native pairs = X86(maddubs_epi16)(X86(abs_epi8)((Native)weights), with_signs_of(four, (Native)weights));
        sums += add_halves((Integers)pairs);
    } else {
        sums = (Integers)((UnsignedShorts)sums + (UnsignedShorts)X86(maddubs_epi16)((Native)weights, four));
    }
    IN_REGISTER(sums);
    return sums;
}

#endif

#if defined(WITH_BFLOAT16)
enum { HAS_BFLOAT16_DOT = true };
INLINE Vector dot_bfloat16(Vector sums, Vector weights, const void *pair) {
    return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)splat_word(pair));
}
#else
enum { HAS_BFLOAT16_DOT = false };
INLINE Vector dot_bfloat16(Vector sums, Vector weights, const void *pair) { __builtin_unreachable(); }
#endif
