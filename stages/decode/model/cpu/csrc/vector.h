// One vector type and its float operations. This file and dot.h hold all that depends on the instruction set.
//
// build.py names the set with WITH_ macros. With EMULATED, a header included before this one supplies the intrinsics.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(EMULATED)
#define RELAX()
#elif defined(WITH_NEON)
#include <arm_neon.h>
#define RELAX() __asm__ volatile("yield")
#else
#include <immintrin.h>
#define RELAX() _mm_pause()
#endif

// A tile of a matrix product is TILE_ROWS by PANEL_VECTORS sums: as many as leave a few registers for the operands.
#if defined(WITH_AVX512)
enum { LANES = 16, REGISTERS = 32, PANEL_VECTORS = 2, ATTENTION_VECTORS = 4 };
#define TILE_ROWS 12
#define NATIVE_FMA(a, b, c) _mm512_fmadd_ps(a, b, c)
#define NATIVE_WIDEN(halves) _mm512_cvtph_ps(_mm256_loadu_si256(halves))
#define NATIVE_NARROW(halves, a) _mm256_storeu_si256(halves, _mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT))
#define NATIVE_MAX(a, b) _mm512_max_ps(a, b)
#define NATIVE_MIN(a, b) _mm512_min_ps(a, b)
#elif defined(WITH_AVX2)
enum { LANES = 8, REGISTERS = 16, PANEL_VECTORS = 2, ATTENTION_VECTORS = 2 };
#define TILE_ROWS 6
#define NATIVE_FMA(a, b, c) _mm256_fmadd_ps(a, b, c)
#define NATIVE_WIDEN(halves) _mm256_cvtph_ps(_mm_loadu_si128(halves))
#define NATIVE_NARROW(halves, a) _mm_storeu_si128(halves, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT))
#define NATIVE_MAX(a, b) _mm256_max_ps(a, b)
#define NATIVE_MIN(a, b) _mm256_min_ps(a, b)
#elif defined(WITH_NEON)
enum { LANES = 4, REGISTERS = 32, PANEL_VECTORS = 4, ATTENTION_VECTORS = 4 };
#define TILE_ROWS 6
#define NATIVE_FMA(a, b, c) vfmaq_f32(c, a, b)
#define NATIVE_WIDEN(halves) vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(halves)))
#define NATIVE_NARROW(halves, a) vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(a)))
#define NATIVE_MAX(a, b) vmaxq_f32(a, b)
#define NATIVE_MIN(a, b) vminq_f32(a, b)
#else
#error "the kernels need AVX2, AVX-512 or NEON"
#endif

enum { PANEL_WIDTH = PANEL_VECTORS * LANES };

// Tiles are written once with their sizes as arguments. Inlined with constants and unrolled, they live in registers.
#define INLINE static inline __attribute__((always_inline))
#if defined(EMULATED)
#define UNROLLED
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Vector load(const void *from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE Vector load_bfloat16(const void *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
    return (Vector)(__builtin_convertvector(halves, Bits) << 16);
}

INLINE Vector load_float16(const void *from) { return NATIVE_WIDEN(from); }
INLINE void store(float *to, Vector vector) { memcpy(to, &vector, sizeof vector); }
INLINE Vector splat(float value) { return value - (Vector){0}; }

// Spelled out, because a compiler that fused some tiles and not others would make results depend on the batch.
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return NATIVE_FMA(a, b, c); }

// `multiply_add` for a tile's sums. AVX2's tiles need all 16 registers, and GCC spills sums if it may choose which
// operand the instruction overwrites.
INLINE Vector accumulate(Vector a, Vector b, Vector sum) {
#if defined(WITH_AVX2) && !defined(EMULATED)
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

INLINE Vector choose(Integers mask, Vector yes, Vector no) {
    return (Vector)((mask & (Integers)yes) | (~mask & (Integers)no));
}

INLINE Vector maximum(Vector a, Vector b) { return NATIVE_MAX(a, b); }
INLINE Vector minimum(Vector a, Vector b) { return NATIVE_MIN(a, b); }
INLINE Vector clamp(Vector x, float low, float high) { return minimum(splat(high), maximum(splat(low), x)); }
INLINE Vector magnitude(Vector x) { return (Vector)((Bits)x & 0x7fffffffu); }
INLINE Vector to_floats(Integers x) { return __builtin_convertvector(x, Vector); }
INLINE Integers to_integers(Vector x) { return __builtin_convertvector(x, Integers); }

// To the nearest whole number, with ties to the even one, for magnitudes below 2^22.
INLINE Vector nearest(Vector x) { return x + 0x1.8p23f - 0x1.8p23f; }

// 1 / x, or 0 where x is so small that its inverse could overflow.
INLINE Vector inverse(Vector x) { return choose(magnitude(x) > 0x1p-100f, 1.0f / x, splat(0)); }

// A value beyond float16's range becomes its largest number, since one infinity would spoil every later sum.
INLINE void store_float16(void *to, Vector vector) { NATIVE_NARROW(to, clamp(vector, -65504, 65504)); }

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
