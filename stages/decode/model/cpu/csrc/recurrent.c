// Recurrent layers: a causal convolution, and then for each head a state that every token updates in turn.
//
// A prefill takes the same steps as decoding, so results do not depend on where a sequence was cut into rows.
#include <math.h>

#include "internal.h"

// A head's state is [strip][key][STRIP_VECTORS vectors of values], so that a strip stays in the first cache.
enum { STRIP_VECTORS = 4, CHANNELS_PER_TASK = 512 };

typedef struct {
    const Recurrence *layer;
    const StateRow *rows;
    const float *input;
    int64_t input_stride;
    float *work, *output;
    int64_t task_channels, parts;  // The convolution's tasks for each row. The last one takes the gates.
} Job;

INLINE float *history_in(const Recurrence *layer, int64_t slot) {
    return layer->slots + slot * layer->slot_size + layer->heads * layer->key_size * layer->value_size;
}

// The inputs of a row's token, counted from its first replayed one. Null stands for zeros.
INLINE const float *inputs_of(const Job *job, const StateRow *row, int64_t token) {
    if (token >= row->replayed) return job->input + (row->first + token - row->replayed) * job->input_stride;
    if (row->source < 0) return NULL;
    return history_in(job->layer, row->source) + (token + job->layer->tap_count - 1) * job->layer->channels;
}

static void convolve(const Job *job, const StateRow *row, int64_t token, Span channels, float *output) {
    const Recurrence *layer = job->layer;
    const float *inputs[layer->tap_count];
    for (int64_t tap = 0; tap < layer->tap_count; tap++)
        inputs[tap] = inputs_of(job, row, token + 1 + tap - layer->tap_count);
    for (int64_t at = channels.first; at < channels.first + channels.rows; at += LANES) {
        Vector sum = layer->bias ? load(layer->bias + at) : splat(0);
        for (int64_t tap = 0; tap < layer->tap_count; tap++) {
            Vector x = inputs[tap] ? load(inputs[tap] + at) : splat(0);
            sum = multiply_add(x, load(layer->taps + tap * layer->convolved + at), sum);
        }
        store(output + at, layer->activates ? activate((Activation){SILU}, sum, splat(1)) : sum);
    }
}

// The delta rule takes keys of length 1, and queries of length 1 / sqrt(key size).
static void scale_queries_and_keys(const Recurrence *layer, Span channels, float *values) {
    const int64_t size = layer->key_size, queries = layer->key_heads * size;
    for (int64_t start = channels.first; start < smaller(channels.first + channels.rows, 2 * queries); start += size) {
        float factor = norm_factor((Norm){NULL, 1e-6f / size}, values + start, size);
        factor /= start < queries ? size : sqrtf(size);
        for (int64_t at = start; at < start + size; at++) values[at] *= factor;
    }
}

// A token's inputs only ever move towards the start of a slot, so the source may be the slot that is saved to.
static void save_inputs(const Job *job, const StateRow *row, Span channels) {
    const Recurrence *layer = job->layer;
    for (const Save *save = row->saves; save < row->saves + row->save_count; save++) {
        const int64_t end = save == row->saves + row->save_count - 1 ? row->replayed + row->count : save->after;
        float *to = history_in(layer, save->slot) + channels.first;
        for (int64_t token = save->after + 1 - layer->tap_count; token < end; token++, to += layer->channels) {
            const float *from = inputs_of(job, row, token);
            if (from) memmove(to, from + channels.first, channels.rows * sizeof(float));
            else memset(to, 0, channels.rows * sizeof(float));
        }
    }
}

static void convolve_part(const void *argument, int64_t index) {
    const Job *job = argument;
    const Recurrence *layer = job->layer;
    const StateRow *row = job->rows + index / job->parts;
    const bool are_gates = index % job->parts == job->parts - 1, has_state = layer->rule != CONVOLUTION;
    const int64_t first = are_gates ? layer->convolved : index % job->parts * job->task_channels;
    const int64_t end = are_gates ? layer->channels : smaller(layer->convolved, first + job->task_channels);
    const Span channels = {first, end - first};
    for (int64_t token = has_state ? 0 : row->replayed; token < row->replayed + row->count; token++) {
        float *output = has_state ? job->work + (row->work + token) * layer->channels
                                  : job->output + (row->first + token - row->replayed) * layer->channels;
        if (are_gates) memcpy(output + first, inputs_of(job, row, token) + first, channels.rows * sizeof(float));
        else convolve(job, row, token, channels, output);
        if (layer->rule == GATED_DELTA) scale_queries_and_keys(layer, channels, output);
    }
    save_inputs(job, row, channels);
}

// What one token brings to one head.
typedef struct {
    const float *query, *key, *value;
    float decay, gain, skip;
} Update;

static Update update_of(const Recurrence *layer, const float *channels, int64_t head) {
    const int64_t keys = layer->key_heads * layer->key_size, values = layer->heads * layer->value_size;
    const float *own = channels + head / (layer->heads / layer->key_heads) * layer->key_size;
    const float *value = channels + head * layer->value_size, *gates = channels + layer->convolved + head;
    float step = gates[0] + layer->step_biases[head];
    step = fminf(fmaxf(step > 20 ? step : log1pf(expf(step)), layer->least_step), layer->greatest_step);
    // A smaller decay leaves nothing that a float could show, and would make slow subnormal products.
    const float exponent = step * layer->rates[head], decay = exponent < -40 ? 0 : expf(exponent);
    if (layer->rule == MAMBA2)
        return (Update){own + values + keys, own + values, value, decay, step, layer->skips[head]};
    return (Update){own, own + keys, value + 2 * keys, decay, 1 / (1 + expf(-gates[layer->heads])), 0};
}

// state = decay * state + key x change. In the delta rule, the change leaves out what the state recalls for the key.
INLINE void advance(int vectors, const Recurrence *layer, Update update, const float *from, float *to, float *output) {
    const int64_t size = layer->key_size;
    Vector changes[STRIP_VECTORS], sums[STRIP_VECTORS], odd[STRIP_VECTORS];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = odd[v] = splat(0);
    for (int64_t k = 0; layer->rule == GATED_DELTA && k < size; k += 2) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[v] = multiply_add(load(from + (k * vectors + v) * LANES), splat(update.key[k]), sums[v]);
            odd[v] = multiply_add(load(from + ((k + 1) * vectors + v) * LANES), splat(update.key[k + 1]), odd[v]);
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) {
        const Vector value = load(update.value + v * LANES);
        changes[v] = (value - (sums[v] + odd[v]) * update.decay) * update.gain;
        sums[v] = value * update.skip;
    }
    for (int64_t k = 0; k < size; k++, from += vectors * LANES, to += vectors * LANES) {
        const Vector key = splat(update.key[k]), query = splat(update.query[k]);
        UNROLLED for (int v = 0; v < vectors; v++) {
            const Vector state = multiply_add(key, changes[v], load(from + v * LANES) * update.decay);
            store(to + v * LANES, state);
            sums[v] = multiply_add(state, query, sums[v]);
        }
    }
    UNROLLED for (int v = 0; output && v < vectors; v++) store(output + v * LANES, sums[v]);
}

// Tokens update a copy in the cache, except where the state is to be saved: there they write straight to the slot.
INLINE void scan_strip(int vectors, const Job *job, const StateRow *row, int64_t head, int64_t column) {
    const Recurrence *layer = job->layer;
    const int64_t size = layer->key_size * vectors * LANES, total = row->replayed + row->count;
    float *strips = layer->slots + (head * layer->value_size + column) * layer->key_size;
    _Alignas(Vector) float copy[size];
    const float *from = row->source < 0 ? memset(copy, 0, sizeof copy) : strips + row->source * layer->slot_size;
    const Save *save = row->saves, *last = save + row->save_count - 1;
    for (int64_t token = 0;; token++) {
        for (; save <= last && save->after == token; save++)
            if (from != strips + save->slot * layer->slot_size)
                memcpy(strips + save->slot * layer->slot_size, from, sizeof copy);
        if (token == total) return;
        Update update = update_of(layer, job->work + (row->work + token) * layer->channels, head);
        update.value += column;
        float *to = save <= last && save->after == token + 1 ? strips + save->slot * layer->slot_size : copy;
        const int64_t place = ((row->first + token - row->replayed) * layer->heads + head) * layer->value_size + column;
        // While the last token works in the cache, the next strip of the source is fetched.
        for (int64_t at = 0; token == total - 1 && row->source >= 0 && at < size; at += CACHE_LINE / sizeof(float))
            __builtin_prefetch(strips + row->source * layer->slot_size + size + at, 0, 2);
        advance(vectors, layer, update, from, to, token < row->replayed ? NULL : job->output + place);
        from = to;
    }
}

static void scan_head(const void *argument, int64_t index) {
    const Job *job = argument;
    const int64_t head = index % job->layer->heads, size = job->layer->value_size;
    const StateRow *row = job->rows + index / job->layer->heads;
    int64_t column = 0;
    for (; column + STRIP_VECTORS * LANES <= size; column += STRIP_VECTORS * LANES)
        scan_strip(STRIP_VECTORS, job, row, head, column);
    for (; column < size; column += LANES) scan_strip(1, job, row, head, column);
}

void recur(const Recurrence *layer, const StateRow *rows, int64_t row_count, const float *input, int64_t input_stride,
           float *work, float *output) {
    const int64_t unit = layer->rule == GATED_DELTA ? layer->key_size : LANES;  // A task scales whole keys.
    Job job = {layer, rows, input, input_stride, work, output, divide_up(CHANNELS_PER_TASK, unit) * unit};
    job.parts = divide_up(layer->convolved, job.task_channels) + 1;
    run_tasks(convolve_part, &job, row_count * job.parts);
    run_tasks(scan_head, &job, row_count * layer->heads);
}
