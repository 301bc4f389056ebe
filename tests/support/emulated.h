// Supplies another CPU's intrinsics in portable C, from SIMDe, so that its kernels can be tested on this one.
#pragma once

#define EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE

// SIMDe rounds twice in a fused multiply-add, where the CPUs round once and the kernels count on it.
#define FUSED(name, Type)                                                   \
    static __attribute__((noinline)) Type name(Type a, Type b, Type c) {    \
        for (unsigned at = 0; at < sizeof c / sizeof(float); at++)          \
            c[at] = __builtin_fmaf(a[at], b[at], c[at]);                    \
        return c;                                                           \
    }

#if defined(WITH_NEON)
#include <simde/arm/neon.h>

FUSED(fused_128, simde_float32x4_t)
#undef vfmaq_f32
#define vfmaq_f32(c, a, b) fused_128(a, b, c)
#else
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

FUSED(fused_256, simde__m256)
FUSED(fused_512, simde__m512)
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused_256
#define _mm512_fmadd_ps fused_512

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
