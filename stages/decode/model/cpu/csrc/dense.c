// A whole step of a decoder whose layers have RMS norms, attention and a gated MLP.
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

static float *rotations_of(const DenseStep *step, int64_t rotary, int64_t token, int64_t head_size) {
    return step->rotations + (rotary * step->count + token) * head_size;
}

static void find_rotations(const DenseDecoder *decoder, const DenseStep *step) {
    int64_t half = decoder->layers->attention->head_size / 2;
    for (int64_t index = 0; index < decoder->rotary_count; index++) {
        const Rotary rotary = decoder->rotaries[index];
        for (int64_t token = 0; token < step->count; token++) {
            float *cosines = rotations_of(step, index, token, 2 * half), *sines = cosines + half;
            for (int64_t at = 0; at < half; at++) {
                float angle = step->tokens[token].position * rotary.frequencies[at];
                cosines[at] = cosf(angle) * rotary.scale;
                sines[at] = sinf(angle) * rotary.scale;
            }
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
    const Attention *attention = layer->attention;
    int64_t size = attention->head_size, end = smaller(step->count, (index + 1) * ROTATED_PER_TASK);
    for (int64_t token = index * ROTATED_PER_TASK; token < end; token++) {
        float *projected = step->projected + token * projected_width(attention);
        for (int64_t head = 0; head < attention->heads + attention->kv_heads; head++) {
            normalize(head < attention->heads ? layer->query_norm : layer->key_norm, projected + head * size, size);
            if (layer->rotary >= 0)
                rotate(projected + head * size, size / 2, rotations_of(step, layer->rotary, token, size));
        }
        store_token(attention, step->tokens[token], projected);
    }
}

static void keep_outputs(const DenseStep *step, void *rows, int64_t row_bytes) {
    for (int64_t at = 0; at < step->output_count; at++)
        memmove((char *)rows + at * row_bytes, (char *)rows + step->outputs[at] * row_bytes, row_bytes);
}

// Adds the product to the hidden states. If it is to be normalized first, it passes through `spare`.
static void add_to_hidden(const DenseLayer *layer, const DenseStep *step, Product product, Norm norm, float *spare) {
    product.output = norm.weight ? spare : step->hidden;
    product.added_scale = norm.weight ? 0 : layer->residual_scale;
    multiply(product);
    int64_t width = product.matrices->outputs;
    for (int64_t row = 0; norm.weight && row < product.rows; row++) {
        float *result = spare + row * width, *hidden = step->hidden + row * width;
        normalize(norm, result, width);
        for (int64_t at = 0; at < width; at++) hidden[at] += result[at] * layer->residual_scale;
    }
}

void dense_step(const DenseDecoder *decoder, const DenseStep *step) {
    const DenseLayer *last = decoder->layers + decoder->layer_count - 1;
    int64_t rows = step->count, width = last->output.outputs;
#define PRODUCT(...) ((Product){.fast = step->fast, .rows = rows, .scratch = step->scratch, __VA_ARGS__})
    find_rotations(decoder, step);
    for (const DenseLayer *layer = decoder->layers; layer <= last; layer++) {
        *decoder->layers_run += 1;
        multiply(PRODUCT(.matrices = layer->query_key_value, .matrix_count = 3, .norm = layer->attention_norm,
                         .input = step->hidden, .output = step->projected));
        run_tasks(rotate_and_store, &(Job){layer, step}, divide_up(rows, ROTATED_PER_TASK));
        if (layer == last) {  // Once the last keys are stored, only the outputs matter.
            keep_outputs(step, step->tokens, sizeof(Token));
            keep_outputs(step, step->hidden, width * sizeof(float));
            keep_outputs(step, step->projected, projected_width(layer->attention) * sizeof(float));
            rows = step->output_count;
        }
        attend(layer->attention, step->tokens, rows, step->projected, step->attended);
        add_to_hidden(layer, step, PRODUCT(.matrices = &layer->output, .matrix_count = 1, .input = step->attended),
                      layer->attention_output_norm, step->projected);
        multiply(PRODUCT(.matrices = layer->gate_up, .matrix_count = 2, .gate = layer->gate, .norm = layer->mlp_norm,
                         .input = step->hidden, .output = step->projected));
        add_to_hidden(layer, step, PRODUCT(.matrices = &layer->down, .matrix_count = 1, .input = step->projected),
                      layer->mlp_output_norm, step->attended);
    }
    for (int64_t row = 0; row < rows; row++) normalize(decoder->final_norm, step->hidden + row * width, width);
}
