// What the kernels offer. bindings.py mirrors these structures field for field.
//
// Integer sums are exact, and each float sum is taken in an order that depends on its own token alone. So a token's
// results are the same to the bit whatever shares its batch, and however many threads run. Nothing here allocates.
#pragma once

#include <stdint.h>

enum { PAGE_TOKENS = 16, BLOCK_PAGES = 4, INPUT_GROUP = 16 };

// The numbers are GGUF's.
enum { FLOAT32 = 0, FLOAT16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BFLOAT16 = 30 };

// Scratch memory for a product, for each row and padded input: room for its float32, bfloat16 and int8 forms.
enum { SCRATCH_BYTES = 8 };

// Weights in panels of `panel_width()` outputs, as blocks.h describes. They are padded with zeros to whole panels and
// to a multiple of INPUT_GROUP inputs.
typedef struct {
    void *panels;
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
    void *cache;
    const float *sinks;  // One a head, or null.
    int64_t format;      // Of the cache: FLOAT32 or FLOAT16.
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
    const float *frequencies;  // One for each pair of a head's values.
    float scale;
} Rotary;

enum { NO_GATE, SILU, GELU_TANH };

typedef struct {
    Norm attention_norm, query_norm, key_norm, attention_output_norm, mlp_norm, mlp_output_norm;
    Matrix query_key_value[3], output, gate_up[2], down;
    const Attention *attention;
    int64_t rotary;  // An index into the decoder's, or -1 for none.
    int64_t gate;
    float residual_scale;  // Of what attention and the MLP add to the hidden state.
} DenseLayer;

typedef struct {
    const DenseLayer *layers;
    const Rotary *rotaries;
    int64_t layer_count, rotary_count;
    Norm final_norm;
    volatile int64_t *layers_run;  // Another thread reads it, to tell a slow step from a hung one.
} DenseDecoder;

// A step's tokens and the room to work on them. Each array has a row a token.
typedef struct {
    int64_t count, output_count;
    int64_t fast;  // As for `linear`.
    Token *tokens;
    const int64_t *outputs;  // Ascending indexes of the tokens whose hidden states are wanted.
    float *hidden;     // In: the embeddings. Out: the outputs' final states, in the first rows.
    float *rotations;  // For each rotary embedding, as wide as a head: cosines, then sines.
    float *projected;  // As wide as the widest result of a layer's products.
    float *attended;   // As wide as the queries or the hidden state, whichever is wider.
    void *scratch;     // For the widest input of a layer's products.
} DenseStep;

void set_threads(int64_t count);
int64_t vector_lanes(void);
int64_t panel_width(void);
int64_t multiplies_bfloat16(void);

// Fills the matrix's panels from rows in its format, as a file holds them, padded to a multiple of INPUT_GROUP inputs.
void pack(const Matrix *matrix, const void *rows);

// Fills the panels of a matrix in Q8_0, Q5_0, Q4_K or Q6_K from rows in a float format.
void quantize(const Matrix *matrix, const void *rows, int64_t row_format);

// Reads rows of the matrix back as float32, which makes it an embedding table too.
void expand_rows(const Matrix *matrix, const int64_t *rows, int64_t count, float *output);

// With `fast`, inputs are rounded to 8 bits for quantized weights, and to bfloat16 for bfloat16 weights where the CPU
// multiplies those. Otherwise all is float32. With `panels`, computes those panels alone and lays them side by side.
void linear(const Matrix *matrix, int64_t fast, const float *input, int64_t rows, const int64_t *panels,
            int64_t panel_count, void *scratch, float *output);

// A row of `projected` holds a token's queries, keys and values.
void paged_attention(const Attention *layer, const Token *tokens, int64_t count, const float *projected, float *output);

void dense_step(const DenseDecoder *decoder, const DenseStep *step);
