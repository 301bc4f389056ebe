// Runs a whole step of a decoder, as a list of operations on buffers that have a row for each token.
#include <math.h>

#include "internal.h"

enum { TOKENS_PER_TASK = 4 };

// Consecutive operations that work on each token alone, and so run one after another while it is in the cache.
typedef struct {
    const Operation *first, *end;
    const Step *step;
    int64_t tokens;
} Job;

INLINE float *row_of(const Step *step, View view, int64_t token) {
    return step->room + view.start * step->count + token * view.stride + view.column;
}

INLINE const Token *tokens_for(const Step *step, const Attention *layer) {
    return layer->window && step->window_tokens ? step->window_tokens : step->tokens;
}

static void normalize(Norm norm, int64_t group, const float *input, int64_t width, float *output) {
    for (int64_t start = 0; start < width; start += group) {
        float factor = norm_factor(norm, input + start, group);
        for (int64_t at = start; at < start + group; at++) output[at] = input[at] * factor * norm.weight[at];
    }
}

static void activate_row(const Operation *operation, const float *input, const float *other, float *output) {
    const int64_t width = operation->output.width;
    const InputRow inputs = {input, NULL, 1, width}, others = {other, NULL, 1, width};
    for (int64_t at = 0; at < width; at += LANES) {
        Vector x = operation->input.width == 1 ? splat(*input) : input_vector(inputs, at);
        Vector result = activate(operation->activation, x, other ? input_vector(others, at) : splat(1));
        if (at + LANES <= width) store(output + at, result);
        else memcpy(output + at, &result, (width - at) * sizeof(float));
    }
}

static void find_rotations(const Rotary *rotary, int64_t position, int64_t half, float *cosines) {
    for (int64_t at = 0; at < half; at++) {
        float angle = position * rotary->frequencies[at];
        cosines[at] = cosf(angle) * rotary->scale;
        cosines[half + at] = sinf(angle) * rotary->scale;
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

static void apply_to_token(const Operation *operation, const Step *step, int64_t token) {
    const float *input = row_of(step, operation->input, token);
    const float *other = operation->other.width ? row_of(step, operation->other, token) : NULL;
    float *output = row_of(step, operation->output, token);
    const int64_t width = operation->output.width;
    const float scale = operation->scale;
    switch (operation->kind) {
        case NORMALIZE: normalize(operation->norm, operation->count, input, width, output); break;
        case ACTIVATE: activate_row(operation, input, other, output); break;
        case SUM:
            for (int64_t at = 0; at < width; at++)
                output[at] = other ? input[at] * scale + other[at] : input[at] * scale;
            break;
        case GATHER:
            for (int64_t at = 0; at < width; at++) output[at] = input[((const int64_t *)operation->operand)[at]];
            break;
        case FIND_ROTATIONS: find_rotations(operation->operand, step->tokens[token].position, width / 2, output); break;
        case ROTATE:
            for (int64_t at = 0; at < width; at += operation->count)
                rotate(output + at, operation->input.width / 2, input);
            break;
        case GROW: {
            const float factor = 1 + scale * logf(1 + step->tokens[token].position / operation->count);
            for (int64_t at = 0; at < width; at++) output[at] = input[at] * factor;
            break;
        }
        case STORE: store_token(operation->operand, tokens_for(step, operation->operand)[token], input); break;
        case ROUTE: route(operation->operand, input, operation->input.width, width / 2, output); break;
    }
}

static void apply_to_tokens(const void *argument, int64_t index) {
    const Job *job = argument;
    for (int64_t token = index * TOKENS_PER_TASK; token < smaller(job->tokens, (index + 1) * TOKENS_PER_TASK); token++)
        for (const Operation *each = job->first; each < job->end; each++) apply_to_token(each, job->step, token);
}

static void keep_outputs(const Step *step, void *rows, int64_t row_bytes) {
    for (int64_t at = 0; rows && at < step->output_count && step->output_count < step->count; at++)
        memmove((char *)rows + at * row_bytes, (char *)rows + step->outputs[at] * row_bytes, row_bytes);
}

static void apply_to_batch(const Operation *operation, const Step *step, int64_t tokens) {
    const float *input = row_of(step, operation->input, 0);
    const int64_t stride = operation->input.stride;
    float *output = row_of(step, operation->output, 0);
    switch (operation->kind) {
        case PRODUCT:
            multiply(&(Product){.matrices = operation->operand, .matrix_count = operation->count,
                                .activation = operation->activation, .added_scale = operation->scale,
                                .fast = step->fast, .norm = operation->norm, .input = input, .input_stride = stride,
                                .rows = tokens, .scratch = step->scratch, .output = output},
                     1);
            break;
        case ATTEND:
            *step->layers_run += 1;
            attend(operation->operand, tokens_for(step, operation->operand), tokens, input, stride, output);
            break;
        case RECUR:
            *step->layers_run += 1;
            recur(operation->operand, step->rows, step->row_count, input, stride, step->scratch, output);
            break;
        case MIX_EXPERTS:
            mix_experts((Mixture){.experts = operation->operand, .activation = operation->activation,
                                  .fast = step->fast, .input = input, .choices = row_of(step, operation->other, 0),
                                  .input_stride = stride, .tokens = tokens, .chosen = operation->other.width / 2,
                                  .scratch = step->scratch, .output = output});
            break;
        case KEEP_OUTPUTS:
            keep_outputs(step, step->tokens, sizeof(Token));
            keep_outputs(step, step->window_tokens, sizeof(Token));
            for (const View *view = operation->operand; view < (View *)operation->operand + operation->count; view++)
                keep_outputs(step, row_of(step, *view, 0), view->stride * sizeof(float));
            break;
    }
}

int64_t scratch_bytes(const Operation *operation) {
    switch (operation->kind) {
        case PRODUCT: return depth_of(operation->operand) * SCRATCH_BYTES;
        case RECUR: return operation->input.width * sizeof(float);
        case MIX_EXPERTS: return operation->other.width / 2 * bytes_per_choice(operation->operand);
        default: return 0;
    }
}

void run_program(const Operation *operations, int64_t count, const Step *step) {
    const Operation *end = operations + count;
    for (int64_t tokens = step->count; operations < end && tokens;) {
        Job job = {operations, operations, step, tokens};
        while (job.end < end && job.end->kind < PRODUCT) job.end++;
        if (job.end > job.first) run_tasks(apply_to_tokens, &job, divide_up(tokens, TOKENS_PER_TASK));
        else apply_to_batch(job.end++, step, tokens);
        if (job.first->kind == KEEP_OUTPUTS) tokens = step->output_count;
        operations = job.end;
    }
}
