// Moves weights between the rows of a file and the panels of a matrix.
#include "internal.h"

typedef struct {
    const Matrix *matrix;
    const char *rows;
} Packing;

static void pack_panel(const void *argument, int64_t panel) {
    const Packing *job = argument;
    const int64_t format = job->matrix->format, size = panel_size(job->matrix);
    const int64_t rows = smaller(PANEL_WIDTH, job->matrix->outputs - panel * PANEL_WIDTH);
    const Layout layout = layout_of(format);
    char *to = panel_at(job->matrix, panel);
    if (rows < PANEL_WIDTH) memset(to, 0, size);
    for (int64_t done = 0; done < size; done += block_size(format)) {
        for (int64_t row = 0; row < rows; row++) {
            const char *from = job->rows + panel * size + (row * size + done) / PANEL_WIDTH;
            char *halves = to + done + 2 * row, *words = to + done + word_place(format, 0, 0) + 4 * row;
            for (int at = 0; at < layout.halves; at++)
                memcpy(halves + 2 * at * PANEL_WIDTH, from + layout.halves_at + 2 * at, 2);
            for (int at = 0; at < layout.words; at++)
                memcpy(words + 4 * at * PANEL_WIDTH, from + layout.words_at + 4 * at, 4);
        }
    }
}

void pack(const Matrix *matrix, const void *rows) {
    run_tasks(pack_panel, &(Packing){matrix, rows}, panels_of(matrix));
}

INLINE void expand_quantized(int format, const char *block, RowSums *weights) {
    const Layout layout = layout_of(format);
    RunScales runs[MAX_BLOCK_RUNS];
    block_scales(format, block, runs);
    _Pragma("GCC unroll 1") for (int at = 0; at < layout.weights; at += 4) {
        const RunScales *run = &runs[at / layout.run];
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            Bits bytes = block_bytes(format, block, at / GROUP, at % GROUP / 4, v);
            UNROLLED for (int k = 0; k < 4; k++) {
                bool is_signed = format == Q8_0 && !layout.offset;
                Vector whole = is_signed ? signed_byte(bytes, k) : unsigned_byte(bytes, k) - (float)layout.offset;
                weights[at + k][v] =
                    layout.has_minimum ? multiply_add(whole, run->scale[v], -run->minimum[v]) : whole * run->scale[v];
            }
        }
    }
}

// An 8-bit float's seven low bits move into a float32's exponent and mantissa, unless its own exponent is zero.
static void expand_fp8(const char *block, RowSums *weights) {
    for (int v = 0; v < PANEL_VECTORS; v++) {
        const Vector scale = (Vector)word_of(FP8, block, 0, v);
        for (int k = 0; k < GROUP; k++) {
            const Bits byte = word_of(FP8, block, 1 + k / 4, v) >> k % 4 * 8, size = byte & 0x7f;
            const Vector normal = (Vector)((size << 20) + (120u << 23)), small = to_floats((Integers)size) * 0x1p-9f;
            weights[k][v] = (Vector)((Bits)choose((Integers)size < 8, small, normal) | (byte & 0x80) << 24) * scale;
        }
    }
}

void expand_block(int64_t format, const char *block, RowSums *weights) {
#define EXPAND(FORMAT) expand_quantized(FORMAT, block, weights)
    FOR_QUANTIZED(format, EXPAND)
    if (format == FP8) expand_fp8(block, weights);
    if (is_quantized(format)) return;
    for (int k = 0; k < INPUT_GROUP; k++)
        for (int v = 0; v < PANEL_VECTORS; v++) weights[k][v] = block_floats(format, block, k, v);
}

typedef struct {
    const Matrix *matrix;
    const int64_t *rows;
    float *output;
} Lookup;

static void expand_row(const void *argument, int64_t index) {
    const Lookup *job = argument;
    const Matrix *matrix = job->matrix;
    const int64_t row = job->rows[index], width = layout_of(matrix->format).weights;
    const char *block = panel_at(matrix, row / PANEL_WIDTH);
    RowSums weights[MAX_BLOCK];
    for (int64_t start = 0; start < matrix->inputs; start += width, block += block_size(matrix->format)) {
        expand_block(matrix->format, block, weights);
        for (int64_t k = 0; k < smaller(width, matrix->inputs - start); k++)
            job->output[index * matrix->inputs + start + k] = weights[k][row % PANEL_WIDTH / LANES][row % LANES];
    }
}

void expand_rows(const Matrix *matrix, const int64_t *rows, int64_t count, float *output) {
    run_tasks(expand_row, &(Lookup){matrix, rows, output}, count);
}
