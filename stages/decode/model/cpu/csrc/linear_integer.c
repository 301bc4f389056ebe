// A panel's products of quantized weights with inputs rounded to 8 bits.
//
// One tile of rows unpacks the weights in registers as they stream past. More rows unpack a strip of the panel once,
// and all their tiles read that. Both add the same exact integer sums in the same order, so they give the same bits.
#include "internal.h"

enum { STRIP_GROUPS = 8192 / (GROUP * PANEL_WIDTH), STRIP = STRIP_GROUPS * GROUP };  // Unpacked, it stays in L1.

// A row's group of inputs: each is about `scale * value`. They lie as [strip][tile][group][row of the tile].
typedef struct {
    int8_t values[GROUP];
    float scale;
    float total;      // The sum of the inputs, negated, which meets the weights' minimums.
    int32_t sums[3];  // For `dot_start`: of the group's two halves, and of the whole.
} Inputs;
_Static_assert(sizeof(Inputs) <= 2 * GROUP && STRIP % MAX_BLOCK == 0, "inputs fit their scratch; strips hold blocks");

typedef struct {
    Bits bytes[STRIP_GROUPS][GROUP_STEPS][PANEL_VECTORS];
    RunScales runs[2 * STRIP_GROUPS];
} Strip;

INLINE Inputs *inputs_at(RowBlock block, int64_t strip_start, Span tile) {
    int64_t groups = smaller(STRIP, block.depth - strip_start) / GROUP;
    return (Inputs *)block.inputs + strip_start / GROUP * block.rows + tile.first * groups;
}

INLINE int32_t low_sum(int32_t both) { return (int16_t)both; }
INLINE int32_t high_sum(int32_t both) { return (both - low_sum(both)) >> 16; }

// The loops over a group are left rolled and in integers, in which form compilers reduce them in vector registers.
INLINE void round_group(InputRow input, int64_t start, Inputs *group) {
    Vector values[GROUP / LANES];
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) values[v] = input_vector(input, start + v * LANES);
    int32_t bits[GROUP], peak_bits = 0;
    memcpy(bits, values, sizeof bits);
    ROLLED for (int at = 0; at < GROUP; at++) {
        int32_t size = bits[at] & 0x7fffffff;  // Floats without their signs sort as their bits do.
        peak_bits = size > peak_bits ? size : peak_bits;
    }
    float peak;
    memcpy(&peak, &peak_bits, sizeof peak);
    const float scale = peak / 127;
    const Vector factor = splat(scale > 0x1p-100f ? 1 / scale : 0);  // A smaller scale's inverse could overflow.
    int32_t shifted[GROUP], halves[2] = {0};
    UNROLLED for (int v = 0; v < GROUP / LANES; v++) {
        Integers whole = to_integers(nearest(values[v] * factor));
        Bytes narrowed = __builtin_convertvector(whole, Bytes);
        memcpy(group->values + v * LANES, &narrowed, sizeof narrowed);
        // The last two of each four are summed in the high 16 bits, and the first two in the low.
        whole = (Integers)((Bits)whole << (Bits)((lane_indexes() & 2) * 8));
        memcpy(shifted + v * LANES, &whole, sizeof whole);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        ROLLED for (int at = 0; at < GROUP / 2; at++) halves[half] += shifted[half * GROUP / 2 + at];
        group->sums[half] = join_sums(low_sum(halves[half]), high_sum(halves[half]));
    }
    const int32_t both = halves[0] + halves[1];
    group->sums[2] = join_sums(low_sum(both), high_sum(both));
    group->scale = scale;
    group->total = -scale * (low_sum(both) + high_sum(both));
}

void arrange_int8(RowBlock block, int64_t row, InputRow input) {
    Span tile = tile_of_row(block.rows, INTEGER_TILE_ROWS, row);
    for (int64_t start = 0; start < block.depth; start += STRIP) {
        Inputs *group = inputs_at(block, start, tile) + row - tile.first;
        for (int64_t at = start; at < smaller(start + STRIP, block.depth); at += GROUP, group += tile.rows)
            round_group(input, at, group);
    }
}

// Adds one group's products to a tile's sums. The weights come from `unpacked`, or without it from `block`.
INLINE void add_group(int rows, int format, const char *block, uint32_t group, const Bits (*unpacked)[PANEL_VECTORS],
                      const RunScales *runs, const Inputs *inputs, RowSums *sums) {
    const Layout layout = layout_of(format);
    const int steps = layout.run / 4;
    UNROLLED for (int run = 0; run < GROUP / layout.run; run++) {
        Integers dots[INTEGER_TILE_ROWS][PANEL_VECTORS];
        UNROLLED for (int row = 0; row < rows; row++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                dots[row][v] = dot_start(&inputs[row].sums[layout.run == GROUP ? 2 : run], layout.offset);
        UNROLLED for (int step = run * steps; step < (run + 1) * steps; step++) {
            Bits weights[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                weights[v] = unpacked ? unpacked[step][v] : block_bytes(format, block, group, step, v);
            UNROLLED for (int row = 0; row < rows; row++)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    dots[row][v] = dot_add(dots[row][v], weights[v], inputs[row].values, step, format == Q8_0);
        }
        UNROLLED for (int row = 0; row < rows; row++) {
            Vector scale = splat(inputs[row].scale), total = splat(inputs[row].total);
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
                Vector dot = dot_finish(dots[row][v], runs[run].scale[v], format == Q8_0);
                Vector sum = multiply_add(dot, scale, sums[row][v]);
                sums[row][v] = layout.has_minimum ? multiply_add(runs[run].minimum[v], total, sum) : sum;
            }
        }
    }
}

// A tile's float sums are held in registers only if they leave room for its integer sums and the operands.
INLINE bool sums_fit_registers(int rows) { return (2 * rows + 2) * PANEL_VECTORS + 4 <= REGISTERS; }

INLINE void copy_sums(int rows, RowSums *to, RowSums *from) {
    if (!sums_fit_registers(rows)) return;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) to[row][v] = from[row][v];
}

INLINE void multiply_streaming(int rows, int format, RowBlock block, const char *packed, RowSums *result) {
    const Layout layout = layout_of(format);
    const int groups = layout.weights / GROUP, share = block_size(format) / groups;
    const Inputs *inputs = block.inputs;
    RowSums held[INTEGER_TILE_ROWS], *sums = sums_fit_registers(rows) ? held : result;
    copy_sums(rows, held, result);
    for (int64_t start = 0; start < block.depth; start += layout.weights, packed += block_size(format)) {
        RunScales runs[MAX_BLOCK_RUNS];
        block_scales(format, packed, runs);
        _Pragma("GCC unroll 2") for (int group = 0; group < groups; group++, inputs += rows) {
            prefetch_next_window(packed + group * share, share);
            prefetch_next_lines(packed + group * share, share);
            add_group(rows, format, packed, group, NULL, runs + group * (GROUP / layout.run), inputs, sums);
        }
    }
    copy_sums(rows, result, held);
}

INLINE void unpack_strip(int format, const char *packed, int64_t groups, Strip *strip) {
    const Layout layout = layout_of(format);
    const int share = block_size(format) * GROUP / layout.weights;
    for (int64_t first = 0; first < groups; first += layout.weights / GROUP, packed += block_size(format)) {
        block_scales(format, packed, strip->runs + first * (GROUP / layout.run));
        _Pragma("GCC unroll 2") for (int group = 0; group < layout.weights / GROUP; group++) {
            prefetch_next_lines(packed + group * share, share);
            UNROLLED for (int step = 0; step < GROUP_STEPS; step++)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    strip->bytes[first + group][step][v] = block_bytes(format, packed, group, step, v);
        }
    }
}

// Meanwhile it prefetches from `ahead`, `ahead_step` bytes for each group.
INLINE void multiply_unpacked(int rows, int format, const Strip *strip, int64_t groups, const Inputs *inputs,
                              const char *ahead, int64_t ahead_step, RowSums *result) {
    RowSums held[INTEGER_TILE_ROWS], *sums = sums_fit_registers(rows) ? held : result;
    copy_sums(rows, held, result);
    ROLLED for (int64_t group = 0; group < groups; group++, inputs += rows, ahead += ahead_step) {
        prefetch_next_window(ahead, ahead_step);
        const RunScales *runs = strip->runs + group * (GROUP / layout_of(format).run);
        add_group(rows, format, NULL, 0, strip->bytes[group], runs, inputs, sums);
    }
    copy_sums(rows, result, held);
}

#if INTEGER_TILE_ROWS == 6
#define EACH_HEIGHT(CASE) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#else
#define EACH_HEIGHT(CASE) CASE(1) CASE(2) CASE(3) CASE(4)
#endif

INLINE void multiply_strips(int format, RowBlock block, const char *packed, RowSums *sums) {
    const int64_t tiles = divide_up(block.rows, INTEGER_TILE_ROWS);
    const int64_t group_size = block_size(format) * GROUP / layout_of(format).weights;
    const int64_t ahead_step = divide_up(group_size, tiles);
    Span spans[MAX_BLOCK_ROWS / INTEGER_TILE_ROWS];
    for (int64_t turn = 0; turn < tiles; turn++) spans[turn] = even_part(block.rows, tiles, turn);
    Strip strip;
    for (int64_t start = 0; start < block.depth; start += STRIP) {
        int64_t groups = smaller(STRIP, block.depth - start) / GROUP;
        unpack_strip(format, packed, groups, &strip);
        const char *ahead = packed;
        packed += groups * group_size;
        for (int64_t turn = 0; turn < tiles; turn++, ahead += groups * ahead_step) {
            Span tile = spans[turn];
            const Inputs *inputs = inputs_at(block, start, tile);
            // Even tiles of more rows than one tile holds are at least half full.
#define UNPACKED(ROWS)                                     \
    if (2 * ROWS >= INTEGER_TILE_ROWS && tile.rows == ROWS) \
        multiply_unpacked(ROWS, format, &strip, groups, inputs, ahead, ahead_step, sums + tile.first);
            EACH_HEIGHT(UNPACKED)
        }
    }
}

INLINE void multiply_format(int format, RowBlock block, const char *packed, RowSums *sums) {
#define STREAMING(ROWS) \
    if (block.rows == ROWS) multiply_streaming(ROWS, format, block, packed, sums);
    EACH_HEIGHT(STREAMING)
    if (block.rows > INTEGER_TILE_ROWS) multiply_strips(format, block, packed, sums);
}

// A function for each format, because compilers allocate registers badly, and slowly, in one that holds them all.
#define APART static __attribute__((noinline, nonnull))
#define DEFINE(FORMAT)                                                                \
    APART void multiply_##FORMAT(RowBlock block, const char *packed, RowSums *sums) { \
        multiply_format(FORMAT, block, packed, sums);                                 \
    }
DEFINE(Q4_0) DEFINE(Q5_0) DEFINE(Q8_0) DEFINE(Q4_K) DEFINE(Q5_K) DEFINE(Q6_K) DEFINE(FP4)

void multiply_int8(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums) {
#define MULTIPLY(FORMAT) multiply_##FORMAT(block, panel_at(matrix, panel), sums)
    FOR_QUANTIZED(matrix->format, MULTIPLY)
}
