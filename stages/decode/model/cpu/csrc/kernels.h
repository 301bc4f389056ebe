// What the kernels offer. bindings.py mirrors these structures field for field.
//
// All arithmetic is float32, and each sum is taken in an order that depends on its own token alone. So a token's
// results are the same to the bit whatever shares its batch, and however many threads run. Nothing here allocates.
#pragma once

#include <stdint.h>

enum { PAGE_TOKENS = 16, BLOCK_PAGES = 4, INPUT_GROUP = 16 };
enum { FLOAT32, FLOAT16, BFLOAT16 };

// Weights in panels of `panel_width()` outputs: [panel][input][output within the panel], padded with zeros to whole
// panels and to a multiple of INPUT_GROUP inputs. In bfloat16, each two vectors of outputs are interleaved.
typedef struct {
    const void *panels;
    const float *bias;  // Padded likewise, or null.
    int64_t inputs, outputs, format;
} Matrix;

// An RMS norm. With a null weight, none.
typedef struct {
    const float *weight;
    float epsilon;
} Norm;

// One layer's cache is [page][kv head], each of keys [head_size][PAGE_TOKENS] and then values [PAGE_TOKENS][head_size].
typedef struct {
    float *cache;
    const float *sinks;  // One a head, or null.
    int64_t heads, kv_heads, head_size;
    int64_t window;  // 0 for none.
    float scale;
    float soft_cap;  // 0 for none.
} Attention;

typedef struct {
    int64_t position;
    const int64_t *pages;  // Its sequence's page table, padded with valid pages to a multiple of BLOCK_PAGES.
} Token;

typedef struct {
    Norm attention_norm, query_norm, key_norm, mlp_norm;
    Matrix query_key_value[3], output, gate_up[2], down;
    Attention attention;
} DenseLayer;

typedef struct {
    const DenseLayer *layers;
    int64_t layer_count;
    const float *frequencies;  // Of the rotary embedding: one for each pair of a head's values.
    float rotary_scale;
    Norm final_norm;
} DenseDecoder;

// A step's tokens and the room to work on them. Each array has a row a token.
typedef struct {
    int64_t count, output_count;
    Token *tokens;
    const int64_t *outputs;  // Ascending indexes of the tokens whose hidden states are wanted.
    float *hidden;     // In: the embeddings. Out: the outputs' final states, in the first rows.
    float *rotations;  // As wide as a head: cosines, then sines.
    float *projected;  // As wide as the widest result of a layer's products.
    float *attended;   // As wide as the queries.
    float *scratch;    // As wide as the widest padded input of a layer's products.
} DenseStep;

void set_threads(int64_t count);
int64_t vector_lanes(void);
int64_t panel_width(void);

// With `panels`, computes those panels alone and lays them side by side. `scratch` holds the padded inputs.
void linear(const Matrix *matrix, const float *input, int64_t rows, const int64_t *panels, int64_t panel_count,
            float *scratch, float *output);

// A row of `projected` holds a token's queries, keys and values.
void paged_attention(const Attention *layer, const Token *tokens, int64_t count, const float *projected, float *output);

void dense_step(const DenseDecoder *decoder, const DenseStep *step);
