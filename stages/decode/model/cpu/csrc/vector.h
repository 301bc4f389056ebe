// One vector type and a few operations on it. Everything that depends on the instruction set is in this file.
#pragma once

#include <stdint.h>
#include <string.h>

// A tile of a matrix product is TILE_ROWS by PANEL_VECTORS sums: as many as leave a few registers for the operands.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, PANEL_VECTORS = 2, ATTENTION_VECTORS = 4 };
#define TILE_ROWS 12
#define NATIVE_FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define NATIVE_WIDEN(halves) _mm512_cvtph_ps(_mm256_loadu_si256(halves))
#define RELAX() _mm_pause()
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, PANEL_VECTORS = 2, ATTENTION_VECTORS = 2 };
#define TILE_ROWS 6
#define NATIVE_FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#define NATIVE_WIDEN(halves) _mm256_cvtph_ps(_mm_loadu_si128(halves))
#define RELAX() _mm_pause()
#elif defined(__aarch64__)
#include <arm_neon.h>
enum { LANES = 4, PANEL_VECTORS = 4, ATTENTION_VECTORS = 4 };
#define TILE_ROWS 6
#define NATIVE_FMA(a, b, c) vfmaq_f32(c, a, b)
#define NATIVE_WIDEN(halves) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)))
#define RELAX() __asm__ volatile("yield")
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

// Tiles are written once with their sizes as arguments. Inlined with constants and unrolled, they live in registers.
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vector load(const void *from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE Vector load_float16(const void *from) { return NATIVE_WIDEN(from); }
INLINE void store(float *to, Vector vector) { memcpy(to, &vector, sizeof vector); }
INLINE Vector splat(float value) { return value - (Vector){0}; }

// Spelled out, because a compiler that fused some tiles and not others would make results depend on the batch.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return NATIVE_FMA(a, b, c); }

INLINE Vector choose(Integers mask, Vector yes, Vector no) {
    return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

INLINE Vector maximum(Vector a, Vector b) { return choose(a > b, a, b); }

INLINE Integers lane_indexes(void) {
    Integers indexes = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) indexes[lane] = lane;
    return indexes;
}

INLINE float sum_of_lanes(Vector vector) {
    float sum = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum += vector[lane];
    return sum;
}

INLINE float largest_lane(Vector vector) {
    float largest = vector[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) largest = vector[lane] > largest ? vector[lane] : largest;
    return largest;
}

INLINE int any_lane(Integers mask) {
    const Integers none = {0};
    return memcmp(&mask, &none, sizeof mask) != 0;
}

// Good to float32's last bit or two. Exactly 0 below -64, which keeps slow subnormal numbers out of later products.
INLINE Vector exponential(Vector x) {
    const Vector rounder = splat(0x1.8p23f);  // Adding it leaves the nearest integer in the low bits.
    x = choose(x > 88.0f, splat(88.0f), x);
    Vector rounded = multiply_add(x, splat(1.44269504f), rounder), power = rounded - rounder;
    // x = power * ln 2 + rest, with ln 2 in two parts.
    Vector rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
    const float series[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Vector result = splat(1.0f / 5040);
    UNROLLED for (int term = 0; term < 7; term++) result = multiply_add(result, rest, splat(series[term]));
    return choose(x < -64.0f, splat(0), result * (Vector)(((Bits)rounded + 127) << 23));
}

INLINE Vector hyperbolic_tangent(Vector x) { return 1.0f - 2.0f / (exponential(x + x) + 1.0f); }
