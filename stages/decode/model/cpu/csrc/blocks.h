// The weight formats, and how one block of a panel is read.
//
// A panel holds PANEL_WIDTH rows of a matrix, block by block. Within a block come first its 16-bit fields and then
// its 32-bit words, each for all the rows side by side. So a panel is as large as its rows are in a GGUF file, one
// load gives the same word of LANES rows, and GGUF's formulas apply lane by lane.
#pragma once

#include "dot.h"
#include "kernels.h"

// A group is the inputs that share an activation's scale, and a run is those that share a weight's scale.
enum { GROUP = 32, GROUP_STEPS = GROUP / 4, MAX_BLOCK = 256, MAX_BLOCK_RUNS = 16 };

typedef struct {
    int weights, halves, words;  // In a block of one row.
    int halves_at, words_at;     // Their places in the block as a file holds it, in bytes.
    int run;
    int offset;        // By which `block_bytes` exceed the integers that they stand for.
    bool has_minimum;  // A weight is scale * integer - minimum.
} Layout;

INLINE Layout layout_of(int64_t format) {
    switch (format) {
        case Q4_0: return (Layout){32, 1, 4, 0, 2, .run = 32, .offset = 8};
        case Q5_0: return (Layout){32, 1, 5, 0, 2, .run = 32, .offset = 16};
        case Q8_0: return (Layout){32, 1, 8, 0, 2, .run = 32, .offset = EIGHT_BIT_OFFSET};
        case Q4_K: return (Layout){256, 2, 35, 0, 4, .run = 32, .has_minimum = true};
        case Q5_K: return (Layout){256, 2, 43, 0, 4, .run = 32, .offset = 16, .has_minimum = true};
        case Q6_K: return (Layout){256, 1, 52, 208, 0, .run = 16, .offset = 32};
        case FP4: return (Layout){32, 1, 4, 0, 2, .run = 32, .offset = 12};
        case FP8: return (Layout){32, 0, 9, .run = 32};
        case FLOAT16: return (Layout){INPUT_GROUP, INPUT_GROUP, 0};
        case BFLOAT16: return (Layout){INPUT_GROUP, 0, INPUT_GROUP / 2};
        default: return (Layout){INPUT_GROUP, 0, INPUT_GROUP};
    }
}

// Expands to a switch that runs `CALL(format)` with a constant, so that each integer format gets code of its own.
#define FOR_QUANTIZED(format, CALL)   \
    switch (format) {                 \
        case Q4_0: CALL(Q4_0); break; \
        case Q5_0: CALL(Q5_0); break; \
        case Q8_0: CALL(Q8_0); break; \
        case Q4_K: CALL(Q4_K); break; \
        case Q5_K: CALL(Q5_K); break; \
        case Q6_K: CALL(Q6_K); break; \
        case FP4: CALL(FP4); break;   \
    }

INLINE bool is_quantized(int64_t format) { return layout_of(format).run != 0; }
INLINE int64_t block_size(int64_t format) {
    return PANEL_WIDTH * (2 * layout_of(format).halves + 4 * layout_of(format).words);
}
INLINE int64_t depth_of(const Matrix *matrix) { return divide_up(matrix->inputs, INPUT_GROUP) * INPUT_GROUP; }
INLINE int64_t panels_of(const Matrix *matrix) { return divide_up(matrix->outputs, PANEL_WIDTH); }
INLINE int64_t panel_size(const Matrix *matrix) {
    return depth_of(matrix) / layout_of(matrix->format).weights * block_size(matrix->format);
}
INLINE char *panel_at(const Matrix *matrix, int64_t panel) {
    return (char *)matrix->panels + panel * panel_size(matrix);
}

// Where a block holds a field of the rows in the panel's vector `v`.
INLINE int64_t half_place(int64_t index, int v) { return 2 * (index * PANEL_WIDTH + v * LANES); }
INLINE int64_t word_place(int64_t format, int64_t index, int v) {
    return half_place(layout_of(format).halves, 0) + 4 * (index * PANEL_WIDTH + v * LANES);
}
INLINE Bits word_of(int format, const char *block, int64_t index, int v) {
    return (Bits)load(block + word_place(format, index, v));
}

#define EACH_BYTE(value) (0x01010101u * (value))

// Twice the value of each 4-bit float, plus the format's offset.
static const uint8_t FP4_VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// The weights of the inputs `4 * step` to `4 * step + 3` in a block's group, a byte each.
INLINE Bits block_bytes(int format, const char *block, uint32_t group, int step, int v) {
#define WORD(index) word_of(format, block, index, v)
#define LOW_BITS(index, shift) (WORD(index) >> (shift) & EACH_BYTE(0x0f))
    switch (format) {
        case Q4_0: return LOW_BITS(step % 4, step / 4 * 4);
        case FP4: return look_up(FP4_VALUES, LOW_BITS(step % 4, step / 4 * 4));
        case Q5_0: {
            Bits fifth = WORD(0) >> 4 * step & 0x0f;  // Its four bits move to a byte each.
            fifth |= fifth << 14;
            return LOW_BITS(1 + step % 4, step / 4 * 4) | ((fifth << 4 | fifth << 11) & EACH_BYTE(0x10));
        }
        case Q8_0: return WORD(step) ^ EACH_BYTE(EIGHT_BIT_OFFSET);
        case Q4_K: return LOW_BITS(3 + (int64_t)(group / 2) * 8 + step, group % 2 * 4);
        case Q5_K:
            return LOW_BITS(11 + (int64_t)(group / 2) * 8 + step, group % 2 * 4) |
                   (WORD(3 + step) >> group << 4 & EACH_BYTE(0x10));
        default: {
            int64_t half = group / 4, quarter = group % 4;
            Bits high = WORD(32 + half * 8 + step);
            high = quarter < 2 ? high << (4 - 2 * quarter) : high >> (2 * quarter - 4);
            return LOW_BITS(half * 16 + quarter % 2 * 8 + step, quarter / 2 * 4) | (high & EACH_BYTE(0x30));
        }
    }
#undef LOW_BITS
#undef WORD
}

typedef struct {
    Vector scale[PANEL_VECTORS], minimum[PANEL_VECTORS];
} RunScales;

INLINE Vector unsigned_byte(Bits word, int index) { return to_floats((Integers)(word >> 8 * index & 0xff)); }
INLINE Vector signed_byte(Bits word, int index) { return to_floats((Integers)(word << (24 - 8 * index)) >> 24); }

// Fills one `RunScales` for each run of the block.
INLINE void block_scales(int format, const char *block, RunScales *runs) {
    const Layout layout = layout_of(format);
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
        Vector unit = format == FP4 ? load_bfloat16(block + half_place(0, v)) : load_float16(block + half_place(0, v));
        if (layout.has_minimum) {
            Vector minimum_unit = load_float16(block + half_place(1, v));
            Bits a = word_of(format, block, 0, v), b = word_of(format, block, 1, v), c = word_of(format, block, 2, v);
            Bits scales[] = {a & EACH_BYTE(0x3f), (c & EACH_BYTE(0x0f)) | (a >> 2 & EACH_BYTE(0x30))};
            Bits minimums[] = {b & EACH_BYTE(0x3f), (c >> 4 & EACH_BYTE(0x0f)) | (b >> 2 & EACH_BYTE(0x30))};
            UNROLLED for (int run = 0; run < 8; run++) {
                Vector scale = unit * unsigned_byte(scales[run / 4], run % 4);
                Vector minimum = minimum_unit * unsigned_byte(minimums[run / 4], run % 4);
                runs[run].scale[v] = scale;
                runs[run].minimum[v] = layout.offset ? minimum - scale * (float)layout.offset : minimum;
            }
        } else if (format == Q6_K) {
            UNROLLED for (int run = 0; run < 16; run++)
                runs[run].scale[v] = unit * signed_byte(word_of(format, block, 48 + run / 4, v), run % 4);
        } else {
            runs->scale[v] = unit;
        }
    }
}

// The float weights of input `k` in a block of a float format. A bfloat16 word holds two inputs.
INLINE Vector block_floats(int format, const char *block, int k, int v) {
    if (format == FLOAT16) return load_float16(block + half_place(k, v));
    if (format == FLOAT32) return (Vector)word_of(format, block, k, v);
    Bits pair = word_of(format, block, k / 2, v);
    return (Vector)(k % 2 ? pair & 0xffff0000u : pair << 16);
}
