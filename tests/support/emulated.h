// Supplies another CPU's intrinsics in portable C, from SIMDe, so that its kernels can be tested on this one.
#pragma once

#define EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE

#if defined(WITH_NEON)
#include <simde/arm/neon.h>
#else
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 gives this name the wrong number of arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7 has the float16 conversions for 256 bits alone.
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
typedef union {
    simde__m512 floats;
    simde__m256 float_halves[2];
    simde__m256i narrow;
    simde__m128i narrow_halves[2];
} Parts;

static inline simde__m512 _mm512_cvtph_ps(simde__m256i narrow) {
    Parts from = {.narrow = narrow}, to;
    for (int half = 0; half < 2; half++) to.float_halves[half] = simde_mm256_cvtph_ps(from.narrow_halves[half]);
    return to.floats;
}

static inline simde__m256i _mm512_cvtps_ph(simde__m512 floats, int rounding) {
    Parts from = {.floats = floats}, to;
    for (int half = 0; half < 2; half++) to.narrow_halves[half] = simde_mm256_cvtps_ph(from.float_halves[half], 0);
    return to.narrow;
}
#endif
