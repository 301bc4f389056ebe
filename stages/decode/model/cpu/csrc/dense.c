// A whole step of a Llama-shaped decoder: RMS norms, rotary attention and a SiLU-gated MLP.
#include <math.h>

#include "internal.h"

enum { ROTATED_PER_TASK = 8 };

typedef struct {
    const DenseLayer *layer;
    const DenseStep *step;
} Job;

static void normalize(Norm norm, float *values, int64_t count) {
    if (!norm.weight) return;
    float factor = norm_factor(norm, values, count);
    for (int64_t at = 0; at < count; at++) values[at] = values[at] * factor * norm.weight[at];
}

static void find_rotations(const DenseDecoder *decoder, const DenseStep *step) {
    int64_t half = decoder->layers->attention.head_size / 2;
    for (int64_t token = 0; token < step->count; token++) {
        float *cosines = step->rotations + token * 2 * half, *sines = cosines + half;
        for (int64_t at = 0; at < half; at++) {
            float angle = step->tokens[token].position * decoder->frequencies[at];
            cosines[at] = cosf(angle) * decoder->rotary_scale;
            sines[at] = sinf(angle) * decoder->rotary_scale;
        }
    }
}

static void rotate(float *restrict head, int64_t half, const float *cosines) {
    const float *sines = cosines + half;
    for (int64_t at = 0; at < half; at++) {
        float low = head[at], high = head[half + at];
        head[at] = low * cosines[at] - high * sines[at];
        head[half + at] = high * cosines[at] + low * sines[at];
    }
}

static void rotate_and_store(const void *argument, int64_t index) {
    const DenseLayer *layer = ((const Job *)argument)->layer;
    const DenseStep *step = ((const Job *)argument)->step;
    const Attention *attention = &layer->attention;
    int64_t size = attention->head_size, end = smaller(step->count, (index + 1) * ROTATED_PER_TASK);
    for (int64_t token = index * ROTATED_PER_TASK; token < end; token++) {
        float *projected = step->projected + token * projected_width(attention);
        for (int64_t head = 0; head < attention->heads + attention->kv_heads; head++) {
            normalize(head < attention->heads ? layer->query_norm : layer->key_norm, projected + head * size, size);
            rotate(projected + head * size, size / 2, step->rotations + token * size);
        }
        store_token(attention, step->tokens[token], projected);
    }
}

static void keep_outputs(const DenseStep *step, void *rows, int64_t row_bytes) {
    for (int64_t at = 0; at < step->output_count; at++)
        memmove((char *)rows + at * row_bytes, (char *)rows + step->outputs[at] * row_bytes, row_bytes);
}

void dense_step(const DenseDecoder *decoder, const DenseStep *step) {
    const DenseLayer *last = decoder->layers + decoder->layer_count - 1;
    int64_t rows = step->count, width = last->output.outputs;
    find_rotations(decoder, step);
    for (const DenseLayer *layer = decoder->layers; layer <= last; layer++) {
        multiply((Product){.matrices = layer->query_key_value, .matrix_count = 3, .norm = layer->attention_norm,
                           .input = step->hidden, .rows = rows, .scratch = step->scratch, .output = step->projected});
        run_tasks(rotate_and_store, &(Job){layer, step}, divide_up(rows, ROTATED_PER_TASK));
        if (layer == last) {  // Once the last keys are stored, only the outputs matter.
            keep_outputs(step, step->tokens, sizeof(Token));
            keep_outputs(step, step->hidden, width * sizeof(float));
            keep_outputs(step, step->projected, projected_width(&layer->attention) * sizeof(float));
            rows = step->output_count;
        }
        attend(&layer->attention, step->tokens, rows, step->projected, step->attended);
        multiply((Product){.matrices = &layer->output, .matrix_count = 1, .added = true,
                           .input = step->attended, .rows = rows, .scratch = step->scratch, .output = step->hidden});
        multiply((Product){.matrices = layer->gate_up, .matrix_count = 2, .gated = true, .norm = layer->mlp_norm,
                           .input = step->hidden, .rows = rows, .scratch = step->scratch, .output = step->projected});
        multiply((Product){.matrices = &layer->down, .matrix_count = 1, .added = true,
                           .input = step->projected, .rows = rows, .scratch = step->scratch, .output = step->hidden});
    }
    for (int64_t row = 0; row < rows; row++) normalize(decoder->final_norm, step->hidden + row * width, width);
}
