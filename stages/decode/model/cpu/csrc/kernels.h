// What the kernels offer. bindings.py mirrors these structures field for field.
//
// Integer sums are exact, and each float sum is taken in an order that depends on its own token alone. So a token's
// results are the same to the bit whatever shares its batch, and however many threads run. Nothing here allocates.
#pragma once

#include <stdint.h>

enum { PAGE_TOKENS = 16, BLOCK_PAGES = 4, INPUT_GROUP = 16 };

// The numbers are GGUF's.
enum { FLOAT32 = 0, FLOAT16 = 1, Q4_0 = 2, Q5_0 = 6, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BFLOAT16 = 30 };
// These two are ours, and formats.py describes them.
enum { FP4 = 100, FP8 = 101 };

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
    int64_t shares;  // Another layer stores the keys and values.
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

enum { NO_ACTIVATION, SILU, GELU_TANH, SIGMOID, SQUARED_RELU, CLAMPED_SILU };

// CLAMPED_SILU is GPT-OSS's. It caps the gate at `limit` and steepens its sigmoid, and clamps and raises what it gates.
typedef struct {
    int64_t kind;
    float steepness, limit;
} Activation;

enum { CONVOLUTION, GATED_DELTA, MAMBA2 };

// A recurrent layer, as recurrent/layer.py describes it. A slot holds its heads' states, and then its latest inputs.
typedef struct {
    float *slots;
    const float *taps;  // The convolution's weights, [tap_count][convolved], the oldest input's first.
    const float *bias;  // Or null.
    const float *rates, *step_biases, *skips;  // One a head.
    int64_t rule, slot_size, tap_count, convolved, channels, activates;
    int64_t heads, key_heads, key_size, value_size;
    float least_step, greatest_step;
} Recurrence;

typedef struct {
    int64_t slot, after;  // The state is saved after so many of its row's replayed and new tokens.
} Save;

// A row of a step, as recurrent layers see it. It first replays tokens whose inputs are in its source.
typedef struct {
    int64_t first, count;  // Its new tokens in the step.
    int64_t source;        // A slot, or -1 for zeros.
    int64_t replayed;
    int64_t work;  // The sum of `replayed` and `count` over the rows before it.
    int64_t save_count;
    const Save *saves;
} StateRow;

enum { MAX_EXPERTS = 1024 };

// Chooses experts by their scores plus `bias`, and weighs each by its score, times its `scales`.
typedef struct {
    const float *bias, *scales;  // Either may be null.
    int64_t by_sigmoid;          // Otherwise the scores are a softmax.
    int64_t normalizes;          // The chosen scores are divided by their sum plus `epsilon`.
    float epsilon;
} Router;

typedef struct {
    const Matrix *matrices;  // For each expert: its gate if there is one, then up, then down.
    int64_t count, has_gate;
} Experts;

// Some columns of a buffer that has a row for each token. The buffer begins `start` floats a token into a step's room.
typedef struct {
    int64_t start, stride, column, width;
} View;

// What each kind does. Those before PRODUCT work on each token alone. A view of no width is absent.
enum {
    NORMALIZE,       // output = norm(input), in groups of `count`. The norm has a weight for every column.
    ACTIVATE,        // output = activation(input) * other. An input of one column serves them all.
    SUM,             // output = input * scale + other
    GATHER,          // output[i] = input[operand[i]]
    FIND_ROTATIONS,  // output = the cosines, and then the sines, of the Rotary `operand` at the token's position
    ROTATE,          // Turns the start of each head of `count` columns in output by the rotations in input.
    GROW,            // output = input * (1 + scale * log(1 + floor(position / count)))
    STORE,           // Caches the keys and values in input, for the Attention `operand`.
    ROUTE,           // output = the numbers of the experts that the Router `operand` chooses, then their weights
    PRODUCT,         // As `Product` in internal.h, with the `count` matrices `operand`. `scale` is its `added_scale`.
    ATTEND,          // output = the Attention `operand` of the queries in input
    RECUR,           // output = the Recurrence `operand` of input
    MIX_EXPERTS,     // output = the Experts `operand` of input, as ROUTE chose them in other
    KEEP_OUTPUTS,    // Drops the tokens that have no output, from the step and from the `count` views `operand`.
};

typedef struct {
    int64_t kind;
    View output, input, other;
    const void *operand;
    int64_t count;
    Norm norm;
    Activation activation;
    float scale;
} Operation;

typedef struct {
    int64_t count, output_count, row_count;
    int64_t fast;                   // As for `linear`.
    Token *tokens, *window_tokens;  // The second are null unless sliding layers have pages of their own.
    const int64_t *outputs;         // Ascending indexes of the tokens whose hidden states are wanted.
    const StateRow *rows;
    float *room;
    void *scratch;
    volatile int64_t *layers_run;  // Another thread reads it, to tell a slow step from a hung one.
} Step;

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

// `work` has room for the layer's channels, for each replayed and new token of the rows.
void recur(const Recurrence *layer, const StateRow *rows, int64_t row_count, const float *input, int64_t input_stride,
           float *work, float *output);

// The bytes of scratch memory that the operation needs for each token, replayed ones included.
int64_t scratch_bytes(const Operation *operation);

void run_program(const Operation *operations, int64_t count, const Step *step);
