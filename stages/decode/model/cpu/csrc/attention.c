// Attention that reads pages in place, one block of BLOCK_PAGES at a time, with a running softmax.
//
// A task takes a run of queries that use one kv head through the blocks together. Neighbours whose block lies on the
// same pages share a tile, be they heads of one group, tokens of one chunk or sequences with a common prefix.
#include <float.h>
#include <math.h>

#include "internal.h"

enum { BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS, BLOCK_VECTORS = BLOCK_TOKENS / LANES };
enum { TILE_QUERIES = 6, TASK_QUERIES = 96, TASKS_PER_THREAD = 3 };

typedef struct {
    const Attention *layer;
    const Token *tokens;
    const float *vectors;
    int64_t stride;
    float *output;
    int64_t queries, runs;  // For each kv head.
} Job;

typedef struct {
    Vector total;  // Of the softmax weights so far, lane by lane.
    float peak;    // The largest score so far.
    const float *vector;
    float *output;
    const int64_t *pages;
    int64_t first, end;  // The positions that it sees.
} Query;

// sums[row][v] += factors[row][k] * column v's kth vector, for k below depth. A column's vectors lie `stride` bytes
// apart, in stretches of `stretch` that may each be on another page.
typedef struct {
    float *sums[TILE_QUERIES];
    const float *factors[TILE_QUERIES];
    const char *columns[BLOCK_PAGES][ATTENTION_VECTORS];
    int64_t ahead[BLOCK_PAGES];  // How far beyond each stretch to prefetch.
    int64_t depth, stretch, stride;
} Tile;

INLINE int64_t value_bytes(int64_t format) { return format == FLOAT32 ? 4 : 2; }

INLINE char *keys_on(const Attention *layer, int64_t page, int64_t kv_head) {
    int64_t head_bytes = 2 * PAGE_TOKENS * layer->head_size * value_bytes(layer->format);
    return (char *)layer->cache + (page * layer->kv_heads + kv_head) * head_bytes;
}

INLINE void store_head(int format, char *keys, int64_t size, int64_t slot, const float *key, const float *value) {
    const int64_t bytes = value_bytes(format);
    for (int64_t at = 0; at < size; at += LANES) {
        char narrowed[sizeof(Vector)], *values = keys + ((PAGE_TOKENS + slot) * size + at) * bytes;
        if (format == FLOAT16) store_float16(narrowed, load(key + at)), store_float16(values, load(value + at));
        else memcpy(narrowed, key + at, sizeof(Vector)), memcpy(values, value + at, sizeof(Vector));
        for (int k = 0; k < LANES; k++)
            memcpy(keys + ((at + k) * PAGE_TOKENS + slot) * bytes, narrowed + k * bytes, bytes);
    }
}

void store_token(const Attention *layer, Token token, const float *keys_and_values) {
    int64_t size = layer->head_size, slot = token.position % PAGE_TOKENS;
    for (int64_t head = 0; head < layer->kv_heads; head++) {
        const float *key = keys_and_values + head * size, *value = key + layer->kv_heads * size;
        char *keys = keys_on(layer, token.pages[token.position / PAGE_TOKENS], head);
        if (layer->format == FLOAT16) store_head(FLOAT16, keys, size, slot, key, value);
        else store_head(FLOAT32, keys, size, slot, key, value);
    }
}

INLINE void add_products(int rows, int vectors, int format, const Tile *tile) {
    Vector sums[TILE_QUERIES][ATTENTION_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = load(tile->sums[row] + v * LANES);
    for (int64_t part = 0, k = 0; k < tile->depth; part++) {
        const int64_t end = smaller(tile->depth, k + tile->stretch), ahead = tile->ahead[part];
        _Pragma("GCC unroll 2") for (int64_t offset = 0; k < end; k++, offset += tile->stride) {
            Vector columns[ATTENTION_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) {
                const char *column = tile->columns[part][v] + offset;
                columns[v] = format == FLOAT16 ? load_float16(column) : load(column);
                if (v * LANES % PAGE_TOKENS == 0) __builtin_prefetch(column + ahead, 0, 2);
            }
            UNROLLED for (int row = 0; row < rows; row++) {
                Vector factor = splat(tile->factors[row][k]);
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[row][v] = accumulate(factor, columns[v], sums[row][v]);
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) store(tile->sums[row] + v * LANES, sums[row][v]);
}

static void add_any_products(int rows, bool wide, int64_t format, const Tile *tile) {
#define TILE(ROWS)                                                                          \
    case ROWS:                                                                              \
        if (wide && format == FLOAT16) add_products(ROWS, ATTENTION_VECTORS, FLOAT16, tile); \
        else if (wide) add_products(ROWS, ATTENTION_VECTORS, FLOAT32, tile);                \
        else if (format == FLOAT16) add_products(ROWS, 1, FLOAT16, tile);                   \
        else add_products(ROWS, 1, FLOAT32, tile);                                          \
        break;
    switch (rows) { TILE(1) TILE(2) TILE(3) TILE(4) TILE(5) TILE(6) }
}

// Turns a block's scores into softmax weights, and rescales what the query has gathered if its peak rose.
static void weigh(const Attention *layer, Query *query, int64_t block_start, float *scores) {
    int32_t first = query->first - block_start, end = query->end - block_start;
    Vector block[BLOCK_VECTORS], peaks = splat(query->peak);
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        Vector score = load(scores + v * LANES) * layer->scale;
        if (layer->soft_cap) score = layer->soft_cap * hyperbolic_tangent(score / layer->soft_cap);
        Integers at = lane_indexes() + v * LANES;
        block[v] = choose((at >= first) & (at < end), score, splat(-INFINITY));
        peaks = maximum(peaks, block[v]);
    }
    if (any_lane(peaks > query->peak)) {
        float peak = largest_lane(peaks);
        Vector shrink = exponential(splat(query->peak - peak));
        for (int64_t at = 0; at < layer->head_size; at += LANES)
            store(query->output + at, load(query->output + at) * shrink);
        query->total *= shrink;
        query->peak = peak;
    }
    UNROLLED for (int v = 0; v < BLOCK_VECTORS; v++) {
        Vector weights = exponential(block[v] - query->peak);
        query->total += weights;
        store(scores + v * LANES, weights);
    }
}

static void attend_block(const Attention *layer, int64_t kv_head, Query *queries, int rows, int64_t block_start) {
    const int64_t *pages = queries->pages + block_start / PAGE_TOKENS;
    const int64_t size = layer->head_size, bytes = value_bytes(layer->format);
    const int64_t values_offset = PAGE_TOKENS * size * bytes;
    int64_t filled = 0;
    _Alignas(Vector) float scores[TILE_QUERIES][BLOCK_TOKENS];
    for (int row = 0; row < rows; row++) {
        filled = larger(filled, smaller(BLOCK_TOKENS, queries[row].end - block_start));
        for (int v = 0; v < BLOCK_VECTORS; v++) store(scores[row] + v * LANES, splat(0));
    }
    const char *keys[BLOCK_PAGES];
    for (int page = 0; page < BLOCK_PAGES; page++) keys[page] = keys_on(layer, pages[page], kv_head);

    Tile tile;
    tile.depth = tile.stretch = size, tile.stride = PAGE_TOKENS * bytes, tile.ahead[0] = values_offset;
    for (int64_t token = 0; token < filled; token += ATTENTION_VECTORS * LANES) {
        for (int v = 0, at = token; v < ATTENTION_VECTORS; v++, at += LANES)
            tile.columns[0][v] = keys[at / PAGE_TOKENS] + at % PAGE_TOKENS * bytes;
        for (int row = 0; row < rows; row++) {
            tile.sums[row] = scores[row] + token;
            tile.factors[row] = queries[row].vector;
        }
        add_any_products(rows, true, layer->format, &tile);
    }
    for (int row = 0; row < rows; row++) weigh(layer, &queries[row], block_start, scores[row]);

    // Slots beyond `filled` hold another sequence's leftovers, which even a weight of zero must not touch.
    tile.depth = filled, tile.stretch = PAGE_TOKENS, tile.stride = size * bytes;
    bool continues = queries->end > block_start + BLOCK_TOKENS;
    for (int page = 0; page < BLOCK_PAGES; page++)
        tile.ahead[page] =
            continues ? keys_on(layer, pages[BLOCK_PAGES + page], kv_head) - keys[page] - values_offset : 0;
    for (int64_t at = 0; at < size;) {
        int vectors = at + ATTENTION_VECTORS * LANES <= size ? ATTENTION_VECTORS : 1;
        for (int page = 0; page < BLOCK_PAGES; page++)
            for (int v = 0; v < ATTENTION_VECTORS; v++)
                tile.columns[page][v] = keys[page] + values_offset + (at + v * LANES) * bytes;
        for (int row = 0; row < rows; row++) {
            tile.sums[row] = queries[row].output + at;
            tile.factors[row] = scores[row];
        }
        add_any_products(rows, vectors > 1, layer->format, &tile);
        at += vectors * LANES;
    }
}

static Query begin_query(const Job *job, int64_t index, int64_t head) {
    const Attention *layer = job->layer;
    Token token = job->tokens[index];
    Query query = {
        .total = {layer->sinks ? 1 : 0},
        .peak = layer->sinks ? layer->sinks[head] : -FLT_MAX,
        .vector = job->vectors + index * job->stride + head * layer->head_size,
        .output = job->output + (index * layer->heads + head) * layer->head_size,
        .pages = token.pages,
        .first = layer->window ? larger(0, token.position + 1 - layer->window) : 0,
        .end = token.position + 1,
    };
    memset(query.output, 0, layer->head_size * sizeof(float));
    return query;
}

INLINE bool sees(const Query *query, int64_t block_start) {
    return query->first < block_start + BLOCK_TOKENS && block_start < query->end;
}

INLINE bool shares_block(const Query *a, const Query *b, int64_t block_start) {
    int64_t page = block_start / PAGE_TOKENS;
    return sees(b, block_start) && !memcmp(a->pages + page, b->pages + page, BLOCK_PAGES * sizeof *a->pages);
}

static void attend_run(const void *argument, int64_t index) {
    const Job *job = argument;
    const Attention *layer = job->layer;
    int64_t kv_head = index / job->runs, run = index % job->runs, group = layer->heads / layer->kv_heads;
    int64_t count = 0, first = INT64_MAX, end = 0;
    Query queries[TASK_QUERIES];
    for (int64_t at = run * job->queries / job->runs; at < (run + 1) * job->queries / job->runs; at++, count++) {
        queries[count] = begin_query(job, at / group, kv_head * group + at % group);
        first = smaller(first, queries[count].first);
        end = larger(end, queries[count].end);
    }
    for (int64_t block_start = first - first % BLOCK_TOKENS; block_start < end; block_start += BLOCK_TOKENS) {
        for (int at = 0, rows; at < count; at += rows) {
            rows = 1;
            if (!sees(&queries[at], block_start)) continue;
            int most = smaller(TILE_QUERIES, count - at);
            while (rows < most && shares_block(&queries[at], &queries[at + rows], block_start)) rows++;
            attend_block(layer, kv_head, &queries[at], rows, block_start);
        }
    }
    for (Query *query = queries; query < queries + count; query++) {
        float total = sum_of_lanes(query->total);
        for (int64_t at = 0; at < layer->head_size; at += LANES)
            store(query->output + at, load(query->output + at) / total);
    }
}

void attend(const Attention *layer, const Token *tokens, int64_t count, const float *queries, int64_t stride,
            float *output) {
    Job job = {layer, tokens, queries, stride, output, .queries = count * (layer->heads / layer->kv_heads)};
    // Long runs read shared pages fewer times; short ones keep every thread busy.
    int64_t for_balance = divide_up(TASKS_PER_THREAD * thread_count(), layer->kv_heads);
    job.runs = larger(divide_up(job.queries, TASK_QUERIES), smaller(for_balance, divide_up(job.queries, TILE_QUERIES)));
    run_tasks(attend_run, &job, layer->kv_heads * job.runs);
}

void paged_attention(const Attention *layer, const Token *tokens, int64_t count, const float *projected,
                     float *output) {
    int64_t queries = layer->heads * layer->head_size, stride = queries + 2 * layer->kv_heads * layer->head_size;
    for (int64_t at = 0; at < count && !layer->shares; at++)
        store_token(layer, tokens[at], projected + at * stride + queries);
    attend(layer, tokens, count, projected, stride, output);
}
