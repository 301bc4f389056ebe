// A mixture of experts. Tokens are grouped by expert, so that a step reads each chosen expert's weights once.
#include <math.h>

#include "internal.h"

void route(const Router *router, const float *logits, int64_t expert_count, int64_t chosen, float *choices) {
    float scores[MAX_EXPERTS], ranks[MAX_EXPERTS], peak = -INFINITY, total = 0, chosen_total = 0;
    for (int64_t at = 0; at < expert_count; at++) peak = logits[at] > peak ? logits[at] : peak;
    for (int64_t at = 0; at < expert_count; at += LANES) {
        Vector x = input_vector((InputRow){logits, NULL, 1, expert_count}, at);
        store(scores + at, router->by_sigmoid ? sigmoid(x) : exponential(x - peak));
    }
    for (int64_t at = 0; at < expert_count; at++) total += scores[at];
    for (int64_t at = 0; at < expert_count; at++) {
        if (!router->by_sigmoid) scores[at] /= total;
        ranks[at] = router->bias ? scores[at] + router->bias[at] : logits[at];
    }
    float *weights = choices + chosen;
    for (int64_t turn = 0; turn < chosen; turn++) {
        int64_t best = 0;  // Logits that are no numbers still choose an expert that exists.
        for (int64_t at = 1; at < expert_count; at++) best = ranks[at] > ranks[best] ? at : best;
        ranks[best] = -INFINITY;
        choices[turn] = best;
        chosen_total += weights[turn] = scores[best];
    }
    for (int64_t turn = 0; turn < chosen; turn++) {
        if (router->normalizes) weights[turn] /= chosen_total + router->epsilon;
        if (router->scales) weights[turn] *= router->scales[(int64_t)choices[turn]];
    }
}

INLINE const Matrix *down_of(const Experts *experts, int64_t expert) {
    return experts->matrices + (expert + 1) * (experts->has_gate + 2) - 1;
}

INLINE int64_t product_bytes(const Experts *experts) {
    return larger(depth_of(experts->matrices), depth_of(down_of(experts, 0))) * SCRATCH_BYTES;
}

int64_t bytes_per_choice(const Experts *experts) {
    const Matrix *down = down_of(experts, 0);
    return product_bytes(experts) + 2 * sizeof(int64_t) + (down->inputs + down->outputs) * sizeof(float);
}

typedef struct {
    const Mixture *mixture;
    const int64_t *places;  // For each choice of each token, its row of `results`.
    const float *results;
} Sums;

// The sum is taken in the order of the token's choices, which no other token changes.
static void sum_results(const void *argument, int64_t token) {
    const Sums *job = argument;
    const int64_t chosen = job->mixture->chosen, width = down_of(job->mixture->experts, 0)->outputs;
    float *restrict output = job->mixture->output + token * width;
    memset(output, 0, width * sizeof(float));
    for (int64_t turn = 0; turn < chosen; turn++) {
        const float *result = job->results + job->places[token * chosen + turn] * width;
        const float weight = job->mixture->choices[(2 * token + 1) * chosen + turn];
        for (int64_t at = 0; at < width; at++) output[at] += result[at] * weight;
    }
}

void mix_experts(Mixture mixture) {
    const Experts *experts = mixture.experts;
    const int64_t chosen = mixture.chosen, total = mixture.tokens * chosen;
    const int64_t inner = down_of(experts, 0)->inputs, width = down_of(experts, 0)->outputs;
    int64_t *tokens = (int64_t *)((char *)mixture.scratch + total * product_bytes(experts)), *places = tokens + total;
    float *activations = (float *)(places + total), *results = activations + total * inner;

    // A counting sort gives each expert consecutive rows.
    int64_t starts[MAX_EXPERTS + 1] = {0}, next[MAX_EXPERTS], used = 0;
#define EXPERT_OF(choice) ((int64_t)mixture.choices[(choice) / chosen * 2 * chosen + (choice) % chosen])
    for (int64_t choice = 0; choice < total; choice++) starts[EXPERT_OF(choice) + 1]++;
    for (int64_t expert = 0; expert < experts->count; expert++) starts[expert + 1] += next[expert] = starts[expert];
    for (int64_t choice = 0; choice < total; choice++)
        tokens[places[choice] = next[EXPERT_OF(choice)]++] = choice / chosen;

    Product ups[experts->count], downs[experts->count];
    for (int64_t expert = 0; expert < experts->count; expert++) {
        const int64_t first = starts[expert], rows = starts[expert + 1] - first;
        if (!rows) continue;
        char *scratch = (char *)mixture.scratch + first * product_bytes(experts);
        ups[used] = (Product){.matrices = down_of(experts, expert) - experts->has_gate - 1,
                              .matrix_count = experts->has_gate + 1, .activation = mixture.activation,
                              .fast = mixture.fast, .input = mixture.input, .input_rows = tokens + first,
                              .input_stride = mixture.input_stride, .rows = rows, .scratch = scratch,
                              .output = activations + first * inner};
        downs[used++] = (Product){.matrices = down_of(experts, expert), .matrix_count = 1, .fast = mixture.fast,
                                  .input = activations + first * inner, .input_stride = inner, .rows = rows,
                                  .scratch = scratch, .output = results + first * width};
    }
    multiply(ups, used);
    multiply(downs, used);
    run_tasks(sum_results, &(Sums){&mixture, places, results}, mixture.tokens);
}
