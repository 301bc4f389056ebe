// A panel's products with float32 or bfloat16 inputs. One tile serves a lone row, where memory sets the pace, and a
// prefill, where arithmetic does: weights are widened in registers, and those needed next are fetched meanwhile.
#include "internal.h"

enum { STRIP = 512 };           // Of inputs.
enum { BFLOAT16_PAIRS = -1 };  // In place of a format: bfloat16 weights that meet bfloat16 inputs.

// A tile's operands. The window after `ahead` is prefetched, `ahead_step` bytes further for each group of inputs.
typedef struct {
    const char *input, *weights, *ahead;
    int64_t depth, ahead_step;
} Operands;

// A tile's inputs lie as [group][row][INPUT_GROUP], so that it reads them through one pointer.
INLINE int64_t input_place(RowBlock block, Span tile, int64_t row, int64_t at) {
    int64_t group = at / INPUT_GROUP * tile.rows + row - tile.first;
    return tile.first * block.depth + group * INPUT_GROUP + at % INPUT_GROUP;
}

void arrange_float32(RowBlock block, int64_t row, InputRow input) {
    Span tile = tile_of_row(block.rows, TILE_ROWS, row);
    for (int64_t at = 0; at < block.depth; at += LANES)
        store((float *)block.inputs + input_place(block, tile, row, at), input_vector(input, at));
}

void arrange_bfloat16(RowBlock block, int64_t row, InputRow input) {
    Span tile = tile_of_row(block.rows, TILE_ROWS, row);
    for (int64_t at = 0; at < block.depth; at += LANES) {
        Bits bits = (Bits)input_vector(input, at);
        Halves rounded = __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
        memcpy((uint16_t *)block.inputs + input_place(block, tile, row, at), &rounded, sizeof rounded);
    }
}

INLINE void multiply_tile(int rows, int format, Operands at, RowSums *result) {
    const bool paired = format == BFLOAT16_PAIRS;
    const int passes = paired ? 1 : 2, input_bytes = 2 * passes, pair_bytes = PANEL_WIDTH * (format == FLOAT32 ? 8 : 4);
    RowSums sums[TILE_ROWS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = result[row][v];
    for (int64_t group = 0; group < at.depth; group += INPUT_GROUP) {
        prefetch_next_window(at.ahead, at.ahead_step);
        at.ahead += at.ahead_step;
        if (rows > 6) prefetch_next_lines(at.input, rows * INPUT_GROUP * input_bytes);
        ROLLED for (int pair = 0; pair < INPUT_GROUP / 2; pair++) {
            prefetch_next_lines(at.weights, pair_bytes);
            UNROLLED for (int k = 0; k < passes; k++) {
                RowSums weights;
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    weights[v] = block_floats(paired ? FLOAT32 : format, at.weights, k, v);
                UNROLLED for (int row = 0; row < rows; row++) {
                    const char *input = at.input + (row * INPUT_GROUP + k) * input_bytes;
                    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                        sums[row][v] = paired ? dot_bfloat16(sums[row][v], weights[v], input)
                                              : accumulate((Vector)splat_word(input), weights[v], sums[row][v]);
                }
                __asm__("" : "+r"(at.weights));  // The second input loads its word again, which spares registers.
            }
            at.input += 2 * input_bytes, at.weights += pair_bytes;
        }
        at.input += (rows - 1) * INPUT_GROUP * input_bytes;
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) result[row][v] = sums[row][v];
}

static void multiply_any_tile(int64_t rows, int64_t format, Operands at, RowSums *result) {
#define TILE(ROWS)                                                                                              \
    case ROWS:                                                                                                  \
        if (HAS_BFLOAT16_DOT && format == BFLOAT16_PAIRS) multiply_tile(ROWS, BFLOAT16_PAIRS, at, result);      \
        else if (format == BFLOAT16) multiply_tile(ROWS, BFLOAT16, at, result);                                 \
        else if (format == FLOAT16) multiply_tile(ROWS, FLOAT16, at, result);                                   \
        else multiply_tile(ROWS, FLOAT32, at, result);                                                          \
        break;
    switch (rows) {
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if TILE_ROWS == 12
        TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
    }
}

// The tiles take turns on a strip of the panel while it is in the cache, and together they prefetch what follows it.
static void multiply_tiles(RowBlock block, const Matrix *matrix, int64_t panel, int64_t format, RowSums *sums) {
    const int64_t tiles = divide_up(block.rows, TILE_ROWS), group_size = block_size(matrix->format);
    const int64_t input_bytes = format == BFLOAT16_PAIRS ? 2 : 4, ahead_step = divide_up(group_size, tiles);
    for (int64_t start = 0; start < block.depth; start += STRIP) {
        const int64_t depth = smaller(STRIP, block.depth - start);
        const char *weights = panel_at(matrix, panel) + start / INPUT_GROUP * group_size;
        const char *ahead = tiles == 1 ? weights : weights + STRIP / INPUT_GROUP * group_size;
        for (int64_t turn = 0; turn < tiles; turn++, ahead += depth / INPUT_GROUP * ahead_step) {
            Span tile = even_part(block.rows, tiles, turn);
            const char *input = (char *)block.inputs + input_place(block, tile, tile.first, start) * input_bytes;
            Operands at = {input, weights, ahead, depth, ahead_step};
            multiply_any_tile(tile.rows, format, at, sums + tile.first);
        }
    }
}

// Quantized weights are expanded a block at a time, so that they stay packed in memory.
static void multiply_expanded(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums) {
    int64_t tiles = divide_up(block.rows, TILE_ROWS), width = layout_of(matrix->format).weights;
    int64_t size = block_size(matrix->format);
    const char *packed = panel_at(matrix, panel);
    RowSums weights[MAX_BLOCK];
    for (int64_t start = 0; start < block.depth; start += width, packed += size) {
        expand_block(matrix->format, packed, weights);
        for (int64_t turn = 0; turn < tiles; turn++) {
            Span tile = even_part(block.rows, tiles, turn);
            const char *input = (char *)((float *)block.inputs + input_place(block, tile, tile.first, start));
            Operands at = {input, (char *)weights, packed, width, turn ? 0 : INPUT_GROUP * size / width};
            multiply_any_tile(tile.rows, FLOAT32, at, sums + tile.first);
        }
    }
}

void multiply_float32(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums) {
    if (is_quantized(matrix->format)) multiply_expanded(block, matrix, panel, sums);
    else multiply_tiles(block, matrix, panel, matrix->format, sums);
}

void multiply_bfloat16(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums) {
    multiply_tiles(block, matrix, panel, BFLOAT16_PAIRS, sums);
}
