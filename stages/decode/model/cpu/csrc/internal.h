// What the kernels' files share among themselves.
#pragma once

#include <stdbool.h>

#include "blocks.h"

#pragma GCC visibility push(hidden)

// pool.c: runs task(job, 0) to task(job, count - 1) and waits for them. A thread mostly gets consecutive indexes.
typedef void Task(const void *job, int64_t index);
void run_tasks(Task *task, const void *job, int64_t count);
int64_t thread_count(void);

// linear.c: output = norm(input) times the matrices, side by side.
typedef struct {
    const Matrix *matrices;
    int64_t matrix_count;
    Activation activation;  // With one, the result is activation(first), times the second matrix's if there is one.
    float added_scale;      // Unless it is 0, so much of the result is added to what the output holds.
    bool fast;
    const int64_t *chosen_panels;
    int64_t chosen_count;
    Norm norm;
    const float *input;
    const int64_t *input_rows;  // Null, or for each row of the product its row of the input.
    int64_t input_stride, rows;
    void *scratch;
    float *output;
} Product;
void multiply(const Product *products, int64_t count);  // At most MAX_EXPERTS, whose tasks the threads share.
float norm_factor(Norm norm, const float *values, int64_t count);

INLINE Vector sigmoid(Vector x) { return 1.0f / (1.0f + exponential(-x)); }

// GELU's tanh form is x times a sigmoid too, of 2 sqrt(2 / pi) (x + 0.044715 x^3).
INLINE Vector activate(Activation activation, Vector x, Vector gated) {
    switch (activation.kind) {
        case SILU: return x / (1.0f + exponential(-x)) * gated;
        case GELU_TANH: return x / (1.0f + exponential(-1.5957691216f * (x + 0.044715f * x * x * x))) * gated;
        case SIGMOID: return sigmoid(x) * gated;
        case SQUARED_RELU: return maximum(splat(0), x) * x * gated;
        case CLAMPED_SILU:
            x = minimum(splat(activation.limit), x);
            return x * sigmoid(x * activation.steepness) * (clamp(gated, -activation.limit, activation.limit) + 1.0f);
        default: return x * gated;
    }
}

// A product's rows are cut into blocks, which a panel serves while it is in the cache, and those into tiles, whose
// sums fit the registers. `inputs` holds the block's rows in the form and order that its kernel reads.
enum { MAX_BLOCK_ROWS = 144 };
typedef struct {
    void *inputs;
    int64_t rows, depth;
} RowBlock;
typedef Vector RowSums[PANEL_VECTORS];

// Some rows of a block. Tiles are as even as they can be.
typedef struct {
    int64_t first, rows;
} Span;
INLINE Span even_part(int64_t total, int64_t parts, int64_t index) {
    uint32_t first = (uint32_t)(index * total) / (uint32_t)parts;
    return (Span){first, (uint32_t)((index + 1) * total) / (uint32_t)parts - first};
}
INLINE Span tile_of_row(int64_t rows, int64_t tile_rows, int64_t row) {
    int64_t tiles = divide_up(rows, tile_rows);
    return even_part(rows, tiles, ((row + 1) * tiles - 1) / rows);
}

// Weights are read in order, but prefetched a window ahead and from its pages in turn, a burst from each. Memory
// serves several pages at once about a fifth faster than it serves one.
#if defined(ON_AMD) && defined(WITH_AVX512)
// Zen 5 reads another fifth faster with non-temporal prefetches. On Intel those skip the second cache, and a window
// does not fit the first.
enum { BURST = 512, WINDOW_PAGES = 4, WINDOW_LOCALITY = 0 };
#elif defined(ON_AMD)
// Zen 3 is the exception: it reads an eighth faster from one page at a time.
enum { BURST = 256, WINDOW_PAGES = 1, WINDOW_LOCALITY = 2 };
#else
enum { BURST = 256, WINDOW_PAGES = 8, WINDOW_LOCALITY = 2 };
#endif
enum { CACHE_LINE = 64, MEMORY_PAGE = 4096, WINDOW = WINDOW_PAGES * MEMORY_PAGE };

// Call it for each stretch of weights in turn. Prefetching beyond their end is harmless.
INLINE void prefetch_next_window(const char *stretch, int64_t bytes) {
    uintptr_t end = ((uintptr_t)stretch + bytes) / BURST;
    for (uintptr_t burst = (uintptr_t)stretch / BURST; burst < end; burst++) {
        uintptr_t page = burst % WINDOW_PAGES, turn = burst / WINDOW_PAGES % (MEMORY_PAGE / BURST);
        const char *first = (char *)((burst * BURST / WINDOW + 1) * WINDOW + page * MEMORY_PAGE + turn * BURST);
        UNROLLED for (int line = 0; line < BURST; line += CACHE_LINE)
            __builtin_prefetch(first + line, 0, WINDOW_LOCALITY);
    }
}

// Brings the bytes that follow a stretch from the second cache into the first.
INLINE void prefetch_next_lines(const char *stretch, int bytes) {
    UNROLLED for (int line = 0; line < bytes; line += CACHE_LINE) __builtin_prefetch(stretch + 1024 + line, 0, 3);
}

// A row of inputs, with the norm that is still to be applied to it.
typedef struct {
    const float *values, *weights;
    float factor;
    int64_t width;
} InputRow;
INLINE Vector input_vector(InputRow row, int64_t at) {
    if (at + LANES <= row.width)
        return row.weights ? load(row.values + at) * row.factor * load(row.weights + at) : load(row.values + at);
    Vector tail = splat(0);
    for (int64_t k = at; k < row.width; k++)
        tail[k - at] = row.values[k] * row.factor * (row.weights ? row.weights[k] : 1);
    return tail;
}

// linear_float.c and linear_integer.c: `arrange` puts a row into its block, and `multiply` adds a panel's products.
void arrange_float32(RowBlock block, int64_t row, InputRow input);
void arrange_bfloat16(RowBlock block, int64_t row, InputRow input);
void arrange_int8(RowBlock block, int64_t row, InputRow input);
void multiply_float32(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums);
void multiply_bfloat16(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums);
void multiply_int8(RowBlock block, const Matrix *matrix, int64_t panel, RowSums *sums);

// pack.c: the float weights of one block of a panel, input by input.
void expand_block(int64_t format, const char *block, RowSums *weights);

// attention.c
void store_token(const Attention *layer, Token token, const float *keys_and_values);
void attend(const Attention *layer, const Token *tokens, int64_t count, const float *queries, int64_t stride,
            float *output);

// experts.c: a row of `choices` holds the numbers of a token's experts, as floats, and then their weights.
typedef struct {
    const Experts *experts;
    Activation activation;
    bool fast;
    const float *input, *choices;
    int64_t input_stride, tokens, chosen;
    void *scratch;
    float *output;
} Mixture;
void route(const Router *router, const float *logits, int64_t expert_count, int64_t chosen, float *choices);
int64_t bytes_per_choice(const Experts *experts);
void mix_experts(Mixture mixture);

#pragma GCC visibility pop
