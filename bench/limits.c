// Loops that do nothing but read memory, or multiply in registers. Each returns how many bytes or products it did.
#include "dot.h"

enum { CHAINS = 12, AHEAD_BYTES = 4096 };

volatile float sink;

// Several streams at once keep more reads in flight than one does.
int64_t read_memory(const char *memory, int64_t bytes, int64_t streams) {
    const int64_t share = bytes / streams;
    Bits seen = {0};
    for (int64_t at = 0; at < share; at += 64) {
        for (const char *line = memory + at; line < memory + bytes; line += share) {
            __builtin_prefetch(line + AHEAD_BYTES, 0, 3);
            seen |= (Bits)load(line);
        }
    }
    sink = sum_of_lanes((Vector)seen);
    return bytes;
}

#define CHAINED(name, Sum, step, products)                                                  \
    int64_t name(const void *operand, int64_t rounds) {                                     \
        Sum sums[CHAINS], other = (Sum)load(operand);                                       \
        UNROLLED for (int at = 0; at < CHAINS; at++) sums[at] = other + (Sum)splat(at);     \
        for (int64_t round = 0; round < rounds; round++) {                                  \
            UNROLLED for (int at = 0; at < CHAINS; at++) {                                  \
                IN_REGISTER(other);                                                         \
                sums[at] = step;                                                            \
            }                                                                               \
        }                                                                                   \
        UNROLLED for (int at = 0; at < CHAINS; at++) sink = sum_of_lanes((Vector)sums[at]); \
        return rounds * CHAINS * LANES * products;                                          \
    }

CHAINED(multiply_float32, Vector, multiply_add(other, other, sums[at]), 1)
CHAINED(multiply_int8, Integers, dot_add(sums[at], (Bits)other, operand, 0, false), 4)
#if defined(WITH_BFLOAT16)
CHAINED(multiply_bfloat16, Vector, dot_bfloat16(sums[at], other, operand), 2)
#endif
