// Matrix products over packed weights: prepares the inputs, shares the panels among the threads, and writes results.
#include <math.h>

#include "internal.h"

enum { MIN_BLOCK_ROWS = 4 * TILE_ROWS, ARRANGED_PER_TASK = 4 };

// How inputs meet weights. Each kind has its own part of the scratch memory, as one product may need several.
typedef struct {
    void (*arrange)(RowBlock block, int64_t row, InputRow input);
    void (*multiply)(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums);
    int64_t scratch_start, input_bytes;  // For each input.
    int64_t block_bytes;                 // So much of the inputs stays in the CPU's caches while the panels pass.
} Arithmetic;

enum { IN_INT8, IN_BFLOAT16, IN_FLOAT32, ARITHMETIC_COUNT };
static const Arithmetic ARITHMETICS[] = {
    [IN_INT8] = {arrange_int8, multiply_int8, 0, 2, 1 << 20},
    [IN_BFLOAT16] = {arrange_bfloat16, multiply_bfloat16, 2, 2, 384 << 10},
    [IN_FLOAT32] = {arrange_float32, multiply_float32, 4, 4, 384 << 10},
};

typedef struct {
    Product product;
    bool uses[ARITHMETIC_COUNT];
    int64_t depth;  // The padded number of inputs.
    int64_t block_rows, blocks, panels, output_width;
} Job;

int64_t vector_lanes(void) { return LANES; }
int64_t panel_width(void) { return PANEL_WIDTH; }
int64_t multiplies_bfloat16(void) { return HAS_BFLOAT16_DOT; }

// It depends on the matrix and never on the batch, so that a row's results do not either.
INLINE int arithmetic_of(const Product *product, const Matrix *matrix) {
    if (product->fast && is_quantized(matrix->format) && matrix->format != FP8) return IN_INT8;
    return product->fast && HAS_BFLOAT16_DOT && matrix->format == BFLOAT16 ? IN_BFLOAT16 : IN_FLOAT32;
}

INLINE Span rows_of_block(const Job *job, int64_t block) {
    return (Span){block * job->block_rows, smaller(job->block_rows, job->product.rows - block * job->block_rows)};
}

INLINE RowBlock row_block(const Job *job, const Arithmetic *arithmetic, Span span) {
    int64_t start = arithmetic->scratch_start * job->product.rows + arithmetic->input_bytes * span.first;
    return (RowBlock){(char *)job->product.scratch + start * job->depth, span.rows, job->depth};
}

static void compute(const Job *job, const Matrix *matrix, int64_t panel, Span span, RowSums *sums) {
    const Arithmetic *arithmetic = &ARITHMETICS[arithmetic_of(&job->product, matrix)];
    memset(sums, 0, span.rows * sizeof *sums);
    arithmetic->multiply(row_block(job, arithmetic, span), matrix, panel, sums);
    if (!matrix->bias) return;
    for (int64_t row = 0; row < span.rows; row++)
        for (int v = 0; v < PANEL_VECTORS; v++) sums[row][v] += load(matrix->bias + panel * PANEL_WIDTH + v * LANES);
}

static void write_row(float *output, const Vector *sums, int64_t columns, float added_scale) {
    if (columns == PANEL_WIDTH) {
        for (int v = 0; v < PANEL_VECTORS; v++, output += LANES)
            store(output, added_scale ? load(output) + sums[v] * added_scale : sums[v]);
        return;
    }
    for (int64_t column = 0; column < columns; column++) {
        float sum = sums[column / LANES][column % LANES];
        output[column] = added_scale ? output[column] + sum * added_scale : sum;
    }
}

// One panel of outputs for one block of rows.
static void multiply_panel(const void *argument, int64_t index) {
    const Job *job = argument;
    const Product *product = &job->product;
    const Matrix *matrix = product->matrices;
    int64_t panel = index % job->panels, column = 0, columns = PANEL_WIDTH;
    if (product->chosen_panels) {
        column = panel * PANEL_WIDTH;
        panel = product->chosen_panels[panel];
    } else {
        for (; panel >= panels_of(matrix); matrix++) panel -= panels_of(matrix), column += matrix->outputs;
        column += panel * PANEL_WIDTH;
        columns = smaller(PANEL_WIDTH, matrix->outputs - panel * PANEL_WIDTH);
    }
    Span span = rows_of_block(job, index / job->panels);
    RowSums sums[MAX_BLOCK_ROWS], up[MAX_BLOCK_ROWS];
    compute(job, matrix, panel, span, sums);
    const bool is_gated = product->activation.kind && product->matrix_count == 2;
    if (is_gated) compute(job, matrix + 1, panel, span, up);
    for (int64_t row = 0; row < span.rows; row++) {
        for (int v = 0; product->activation.kind && v < PANEL_VECTORS; v++)
            sums[row][v] = activate(product->activation, sums[row][v], is_gated ? up[row][v] : splat(1));
        float *output = product->output + (span.first + row) * job->output_width + column;
        write_row(output, sums[row], columns, product->added_scale);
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

static void arrange_rows(const void *argument, int64_t index) {
    const Job *job = argument;
    const Norm norm = job->product.norm;
    int64_t width = job->product.matrices->inputs, end = smaller(job->product.rows, (index + 1) * ARRANGED_PER_TASK);
    for (int64_t row = index * ARRANGED_PER_TASK; row < end; row++) {
        const int64_t from = job->product.input_rows ? job->product.input_rows[row] : row;
        const float *values = job->product.input + from * job->product.input_stride;
        InputRow input = {values, norm.weight, norm.weight ? norm_factor(norm, values, width) : 1, width};
        Span span = rows_of_block(job, row / job->block_rows);
        for (const Arithmetic *each = ARITHMETICS; each < ARITHMETICS + ARITHMETIC_COUNT; each++)
            if (job->uses[each - ARITHMETICS]) each->arrange(row_block(job, each, span), row - span.first, input);
    }
}

static Job plan(Product product) {
    Job job = {.product = product, .depth = depth_of(product.matrices)};
    int64_t most_rows = MAX_BLOCK_ROWS;
    for (int64_t index = 0; index < product.matrix_count; index++) {
        const Matrix *matrix = &product.matrices[index];
        const Arithmetic *arithmetic = &ARITHMETICS[arithmetic_of(&product, matrix)];
        job.uses[arithmetic - ARITHMETICS] = true;
        most_rows = smaller(most_rows, arithmetic->block_bytes / (job.depth * arithmetic->input_bytes));
        if (product.activation.kind && index) continue;
        job.panels += panels_of(matrix);
        job.output_width += matrix->outputs;
    }
    if (product.chosen_panels) {
        job.panels = product.chosen_count;
        job.output_width = job.panels * PANEL_WIDTH;
    }
    // Twelve rows are whole tiles of every height, and MAX_BLOCK_ROWS is a multiple of twelve.
    job.blocks = divide_up(product.rows, larger(MIN_BLOCK_ROWS, most_rows));
    job.block_rows = divide_up(product.rows, 12 * job.blocks) * 12;
    job.blocks = divide_up(product.rows, job.block_rows);
    return job;
}

// The tasks of several jobs, numbered in one row. Job `n` has those from `starts[n]` on.
typedef struct {
    Task *task;
    const Job *jobs;
    const int64_t *starts;
    int64_t count;
} Jobs;

static void run_one_of(const void *argument, int64_t index) {
    const Jobs *all = argument;
    int64_t low = 0, high = all->count;
    while (high - low > 1) *(index < all->starts[(low + high) / 2] ? &high : &low) = (low + high) / 2;
    all->task(all->jobs + low, index - all->starts[low]);
}

void multiply(const Product *products, int64_t product_count) {
    Job jobs[product_count + 1];
    int64_t arrangements[product_count + 1], panels[product_count + 1], count = 0;
    arrangements[0] = panels[0] = 0;
    for (const Product *product = products; product < products + product_count; product++) {
        if (!product->rows) continue;
        jobs[count] = plan(*product);
        arrangements[count + 1] = arrangements[count] + divide_up(product->rows, ARRANGED_PER_TASK);
        panels[count + 1] = panels[count] + jobs[count].blocks * jobs[count].panels;
        count++;
    }
    run_tasks(run_one_of, &(Jobs){arrange_rows, jobs, arrangements, count}, arrangements[count]);
    run_tasks(run_one_of, &(Jobs){multiply_panel, jobs, panels, count}, panels[count]);
}

void linear(const Matrix *matrix, int64_t fast, const float *input, int64_t rows, const int64_t *panels,
            int64_t panel_count, void *scratch, float *output) {
    multiply(&(Product){.matrices = matrix, .matrix_count = 1, .fast = fast, .chosen_panels = panels,
                        .chosen_count = panel_count, .input = input, .input_stride = matrix->inputs, .rows = rows,
                        .scratch = scratch, .output = output},
             1);
}
