// Matrix products over packed weights. One tile serves a lone row, where memory sets the pace, and a prefill, where
// arithmetic does: weights are widened in registers, and those needed next are fetched meanwhile.
#include <math.h>

#include "internal.h"

enum { PANEL_WIDTH = PANEL_VECTORS * LANES };
enum { BLOCK_BYTES = 384 << 10, MIN_BLOCK_TILES = 4 };  // A block of input rows stays in L2 while the panels pass.
enum { STREAM_AHEAD_BYTES = 8192 };

typedef Vector Sums[TILE_ROWS][PANEL_VECTORS];

typedef struct {
    Product product;
    int64_t depth;  // The padded number of inputs.
    int64_t tiles, blocks, panels, output_width;
} Job;

// A tile's operands. `ahead` is prefetched, `ahead_step` bytes further for each input.
typedef struct {
    const float *input;
    const char *weights, *ahead;
    int64_t depth, ahead_step;
} Operands;

int64_t vector_lanes(void) { return LANES; }
int64_t panel_width(void) { return PANEL_WIDTH; }

INLINE int64_t line_bytes(int64_t format) { return PANEL_WIDTH * (format == FLOAT32 ? 4 : 2); }
INLINE int64_t panels_of(const Matrix *matrix) { return divide_up(matrix->outputs, PANEL_WIDTH); }
INLINE int64_t first_row(const Job *job, int64_t tile) { return tile * job->product.rows / job->tiles; }

INLINE Vector load_weights(const char *line, int vector, int format) {
    if (format == FLOAT32) return load(line + vector * sizeof(Vector));
    if (format == FLOAT16) return load_float16(line + vector * sizeof(Vector) / 2);
    Bits pair = (Bits)load(line + vector / 2 * sizeof(Vector));
    return (Vector)(vector % 2 ? pair & 0xffff0000u : pair << 16);
}

INLINE void multiply_tile(int rows, int format, Operands at, Sums result) {
    Sums sums;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] = splat(0);
    for (int64_t group = 0; group < at.depth; group += INPUT_GROUP, at.input += (rows - 1) * INPUT_GROUP) {
        _Pragma("GCC unroll 2") for (int k = 0; k < INPUT_GROUP; k++) {
            Vector weights[PANEL_VECTORS];
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) weights[v] = load_weights(at.weights, v, format);
            __builtin_prefetch(at.ahead, 0, 2);
            UNROLLED for (int row = 0; row < rows; row++) {
                Vector input = splat(at.input[row * INPUT_GROUP]);
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
                    sums[row][v] = multiply_add(input, weights[v], sums[row][v]);
            }
            at.input++, at.weights += line_bytes(format), at.ahead += at.ahead_step;
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) result[row][v] = sums[row][v];
}

static void multiply_any_tile(int64_t rows, int64_t format, Operands at, Sums result) {
#define TILE(ROWS)                                                              \
    case ROWS:                                                                  \
        if (format == BFLOAT16) multiply_tile(ROWS, BFLOAT16, at, result);      \
        else if (format == FLOAT16) multiply_tile(ROWS, FLOAT16, at, result);   \
        else multiply_tile(ROWS, FLOAT32, at, result);                          \
        break;
    switch (rows) {
        TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6)
#if TILE_ROWS == 12
        TILE(7) TILE(8) TILE(9) TILE(10) TILE(11) TILE(12)
#endif
    }
}

// `tile` is the `turn`th of `turns` that use this panel in a row. Together they prefetch the next panel.
static void compute(const Job *job, const Matrix *matrix, int64_t panel, int64_t tile, int64_t turn, int64_t turns,
                    Sums sums) {
    int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
    int64_t line = line_bytes(matrix->format), panel_bytes = job->depth * line;
    const char *weights = (const char *)matrix->panels + panel * panel_bytes;
    Operands at = {
        .input = job->product.scratch + first * job->depth,
        .weights = weights,
        .ahead = weights + (turns == 1 ? STREAM_AHEAD_BYTES : panel_bytes + panel_bytes * turn / turns),
        .depth = job->depth,
        .ahead_step = divide_up(line, turns),
    };
    multiply_any_tile(rows, matrix->format, at, sums);
    if (!matrix->bias) return;
    for (int64_t row = 0; row < rows; row++)
        for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] += load(matrix->bias + panel * PANEL_WIDTH + v * LANES);
}

static void write_row(float *output, const Vector *sums, int64_t columns, bool added) {
    if (columns == PANEL_WIDTH) {
        for (int v = 0; v < PANEL_VECTORS; v++, output += LANES)
            store(output, added ? load(output) + sums[v] : sums[v]);
        return;
    }
    for (int64_t column = 0; column < columns; column++)
        output[column] = (added ? output[column] : 0) + sums[column / LANES][column % LANES];
}

// One panel of outputs for one block of rows.
static void multiply_panel(const void *argument, int64_t index) {
    const Job *job = argument;
    const Product *product = &job->product;
    const Matrix *matrix = product->matrices;
    int64_t block = index / job->panels, panel = index % job->panels, column = 0, columns = PANEL_WIDTH;
    if (product->chosen_panels) {
        column = panel * PANEL_WIDTH;
        panel = product->chosen_panels[panel];
    } else {
        for (; panel >= panels_of(matrix); matrix++) panel -= panels_of(matrix), column += matrix->outputs;
        column += panel * PANEL_WIDTH;
        columns = smaller(PANEL_WIDTH, matrix->outputs - panel * PANEL_WIDTH);
    }
    int64_t first_tile = block * job->tiles / job->blocks, turns = (block + 1) * job->tiles / job->blocks - first_tile;
    for (int64_t turn = 0; turn < turns; turn++) {
        int64_t tile = first_tile + turn, first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
        Sums sums, up;
        compute(job, matrix, panel, tile, turn, turns, sums);
        if (product->gated) {
            compute(job, matrix + 1, panel, tile, turn, turns, up);
            for (int64_t row = 0; row < rows; row++)
                for (int v = 0; v < PANEL_VECTORS; v++)
                    sums[row][v] = sums[row][v] / (1.0f + exponential(-sums[row][v])) * up[row][v];
        }
        for (int64_t row = 0; row < rows; row++)
            write_row(product->output + (first + row) * job->output_width + column, sums[row], columns, product->added);
    }
}

float norm_factor(Norm norm, const float *values, int64_t count) {
    Vector squares = splat(0);
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) squares = multiply_add(load(values + at), load(values + at), squares);
    float sum = sum_of_lanes(squares);
    for (; at < count; at++) sum += values[at] * values[at];
    return 1 / sqrtf(sum / count + norm.epsilon);
}

// Normalizes a tile's rows into [group][row][INPUT_GROUP], so that the tile reads them through one pointer.
static void arrange_tile(const void *argument, int64_t tile) {
    const Job *job = argument;
    const Norm norm = job->product.norm;
    int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
    int64_t width = job->product.matrices->inputs;
    for (int64_t row = 0; row < rows; row++) {
        const float *input = job->product.input + (first + row) * width;
        float *arranged = job->product.scratch + first * job->depth + row * INPUT_GROUP;
        float factor = norm.weight ? norm_factor(norm, input, width) : 1;
        for (int64_t at = 0; at < job->depth; at += LANES) {
            float *to = arranged + at / INPUT_GROUP * rows * INPUT_GROUP + at % INPUT_GROUP;
            if (at + LANES <= width) {
                store(to, norm.weight ? load(input + at) * factor * load(norm.weight + at) : load(input + at));
                continue;
            }
            store(to, splat(0));
            for (int64_t k = at; k < width; k++) to[k - at] = input[k] * factor * (norm.weight ? norm.weight[k] : 1);
        }
    }
}

void multiply(Product product) {
    Job job = {.product = product, .tiles = divide_up(product.rows, TILE_ROWS)};
    job.depth = divide_up(product.matrices->inputs, INPUT_GROUP) * INPUT_GROUP;
    job.blocks = divide_up(job.tiles, larger(MIN_BLOCK_TILES, BLOCK_BYTES / (TILE_ROWS * job.depth * sizeof(float))));
    if (product.chosen_panels) {
        job.panels = product.chosen_count;
        job.output_width = job.panels * PANEL_WIDTH;
    } else {
        for (int64_t index = 0; index < (product.gated ? 1 : product.matrix_count); index++) {
            job.panels += panels_of(&product.matrices[index]);
            job.output_width += product.matrices[index].outputs;
        }
    }
    run_tasks(arrange_tile, &job, job.tiles);
    run_tasks(multiply_panel, &job, job.blocks * job.panels);
}

void linear(const Matrix *matrix, const float *input, int64_t rows, const int64_t *panels, int64_t panel_count,
            float *scratch, float *output) {
    multiply((Product){.matrices = matrix, .matrix_count = 1, .chosen_panels = panels, .chosen_count = panel_count,
                       .input = input, .rows = rows, .scratch = scratch, .output = output});
}
