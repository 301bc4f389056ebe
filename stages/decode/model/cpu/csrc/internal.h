// What the kernels' files share among themselves.
#pragma once

#include <stdbool.h>

#include "kernels.h"
#include "vector.h"

#pragma GCC visibility push(hidden)

// pool.c: runs task(job, 0) to task(job, count - 1) and waits for them. A thread mostly gets consecutive indexes.
typedef void Task(const void *job, int64_t index);
void run_tasks(Task *task, const void *job, int64_t count);
int64_t thread_count(void);

// linear.c: output = norm(input) times the matrices, side by side.
typedef struct {
    const Matrix *matrices;
    int64_t matrix_count;
    bool gated;  // Two matrices give one result: silu(first) * second.
    bool added;  // To what the output holds.
    const int64_t *chosen_panels;
    int64_t chosen_count;
    Norm norm;
    const float *input;
    int64_t rows;
    float *scratch, *output;
} Product;
void multiply(Product product);
float norm_factor(Norm norm, const float *values, int64_t count);

// attention.c
INLINE int64_t projected_width(const Attention *layer) {
    return (layer->heads + 2 * layer->kv_heads) * layer->head_size;
}
void store_token(const Attention *layer, Token token, const float *projected);
void attend(const Attention *layer, const Token *tokens, int64_t count, const float *projected, float *output);

#pragma GCC visibility pop
