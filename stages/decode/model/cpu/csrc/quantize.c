// Quantizes float weights straight into panels. A lane is one row, so every CPU gives the same weights.
//
// Each run of weights tries several ranges, some of which clip its outliers, fits the scale to the integers that the
// range gives, and keeps the one with the least squared error.
#include <math.h>

#include "internal.h"

enum { CANDIDATES = 6 };  // Ranges on either side of the one that just holds the run.

// The weights that share a scale.
typedef struct {
    const Vector *values;
    int count;
    float lowest, highest;  // Of the integers.
} Run;

// Weights are `scale * integer - minimum`.
typedef struct {
    Vector scale, minimum, error;
} Fit;

INLINE Vector integer_for(Run run, int at, Vector factor, Vector minimum) {
    return nearest(clamp((run.values[at] + minimum) * factor, run.lowest, run.highest));
}

INLINE Fit better(Fit a, Fit b) {
    Integers second = b.error < a.error;
    return (Fit){choose(second, b.scale, a.scale), choose(second, b.minimum, a.minimum), minimum(a.error, b.error)};
}

static Fit measure(Run run, Vector scale, Vector minimum) {
    Vector factor = inverse(scale), error = splat(0);
    for (int at = 0; at < run.count; at++) {
        Vector miss = integer_for(run, at, factor, minimum) * scale - minimum - run.values[at];
        error += miss * miss;
    }
    return (Fit){scale, minimum, error};
}

// Least squares for the integers that `scale` and `minimum` give. The formats cannot hold a negative minimum.
static Fit refit(Run run, Vector scale, Vector minimum, bool has_minimum) {
    Vector factor = inverse(scale), q = splat(0), qq = q, qx = q, x = q, xx = q;
    const float total = run.count;
    for (int at = 0; at < run.count; at++) {
        Vector whole = integer_for(run, at, factor, minimum), value = run.values[at];
        q += whole, qq += whole * whole, qx += whole * value, x += value, xx += value * value;
    }
    Vector spread = total * qq - q * q;  // Where all the integers are alike, they do not determine the minimum.
    if (has_minimum) minimum = maximum(choose(spread > 0, (q * qx - qq * x) * inverse(spread), minimum), splat(0));
    scale = (qx + minimum * q) * inverse(qq);
    return (Fit){scale, minimum, xx + minimum * (2 * x + minimum * total) - scale * (qx + minimum * q)};
}

INLINE Vector of_larger_magnitude(Vector a, Vector b) { return choose(magnitude(b) > magnitude(a), b, a); }

// The weight of largest magnitude goes to the negative end, which has one integer more.
static Fit fit_symmetric(Run run) {
    Vector peak = splat(0);
    for (int at = 0; at < run.count; at++) peak = of_larger_magnitude(peak, run.values[at]);
    Fit best = {.error = splat(INFINITY)};
    for (int candidate = -2 * CANDIDATES; candidate <= CANDIDATES; candidate++)
        best = better(best, refit(run, peak / (run.lowest * (1 + 0.012f * candidate)), splat(0), false));
    return best;
}

static Fit fit_with_minimum(Run run) {
    Vector low = splat(0), high = splat(0);
    for (int at = 0; at < run.count; at++) low = minimum(low, run.values[at]), high = maximum(high, run.values[at]);
    Vector step = (high - low) / run.highest;
    Fit best = {.error = splat(INFINITY)};
    for (int below = -2; below <= 2; below++)
        for (int above = -2; above <= 2; above++)
            best = better(best, refit(run, step * (1 - 0.3f * (below + above) / run.highest),
                                      -low - step * (0.3f * below), true));
    return better(best, refit(run, best.scale, best.minimum, true));
}

// Stores a float16 field, and returns what it now holds.
INLINE Vector put_half(char *block, int index, int v, Vector value) {
    store_float16(block + half_place(index, v), value);
    return load_float16(block + half_place(index, v));
}

// Sets bits of byte `index` in the block's words.
INLINE void put_bits(Bits *words, int index, Bits bits) { words[index / 4] |= bits << index % 4 * 8; }

INLINE Bits stored_integer(Run run, int at, Fit fit) {
    return (Bits)to_integers(integer_for(run, at, inverse(fit.scale), fit.minimum) - run.lowest);
}

static void quantize_q8_0(Run run, char *block, int v, Bits *words) {
    Vector peak = splat(0);
    for (int at = 0; at < run.count; at++) peak = maximum(peak, magnitude(run.values[at]));
    // The scale is rounded to float16 first, and of a few such scales the one that suits the run best is kept.
    Fit best = {.error = splat(INFINITY)};
    for (int candidate = 0; candidate < CANDIDATES; candidate++)
        best = better(best, measure(run, put_half(block, 0, v, peak / (run.highest - 0.5f * candidate)), splat(0)));
    put_half(block, 0, v, best.scale);
    for (int at = 0; at < run.count; at++) put_bits(words, at, (stored_integer(run, at, best) - 127) & 0xff);
}

static void quantize_q5_0(Run run, char *block, int v, Bits *words) {
    Fit fit = {.scale = put_half(block, 0, v, fit_symmetric(run).scale)};
    for (int at = 0; at < run.count; at++) {
        Bits whole = stored_integer(run, at, fit);
        words[0] |= whole >> 4 << at;
        put_bits(words, 4 + at % 16, (whole & 0x0f) << at / 16 * 4);
    }
}

INLINE Run nth_run(Run first, int index) {
    first.values += index * first.count;
    return first;
}

static void quantize_q4_k(Run first, char *block, int v, Bits *words) {
    Fit fits[8];
    Vector unit = splat(0), minimum_unit = splat(0);
    for (int index = 0; index < 8; index++) {
        fits[index] = fit_with_minimum(nth_run(first, index));
        unit = maximum(unit, fits[index].scale), minimum_unit = maximum(minimum_unit, fits[index].minimum);
    }
    unit = put_half(block, 0, v, unit / 63), minimum_unit = put_half(block, 1, v, minimum_unit / 63);
    for (int index = 0; index < 8; index++) {
        Run run = nth_run(first, index);
        Vector scale = nearest(clamp(fits[index].scale * inverse(unit), 0, 63));
        Vector low = nearest(clamp(fits[index].minimum * inverse(minimum_unit), 0, 63));
        Fit best = {.error = splat(INFINITY)};
        for (float up = -1; up <= 1; up++)
            for (float down = -1; down <= 1; down++)
                best = better(best, measure(run, clamp(scale + up, 0, 63) * unit,
                                            clamp(low + down, 0, 63) * minimum_unit));
        Bits fields[] = {(Bits)to_integers(nearest(best.scale * inverse(unit))),
                         (Bits)to_integers(nearest(best.minimum * inverse(minimum_unit)))};
        for (int field = 0; field < 2; field++) {
            put_bits(words, 4 * field + index % 4, index < 4 ? fields[field] : fields[field] >> 4 << 6);
            if (index >= 4) put_bits(words, 4 + index, (fields[field] & 0x0f) << 4 * field);
        }
        for (int at = 0; at < run.count; at++)
            put_bits(words, 12 + index / 2 * 32 + at, stored_integer(run, at, best) << index % 2 * 4);
    }
}

static void quantize_q6_k(Run first, char *block, int v, Bits *words) {
    Vector scales[16], unit = splat(0);
    for (int index = 0; index < 16; index++) {
        scales[index] = fit_symmetric(nth_run(first, index)).scale;
        unit = of_larger_magnitude(unit, scales[index]);
    }
    unit = put_half(block, 0, v, unit / -128);
    for (int index = 0; index < 16; index++) {
        Run run = nth_run(first, index);
        Vector scale = nearest(clamp(scales[index] * inverse(unit), -128, 127));
        Fit best = {.error = splat(INFINITY)};
        for (float up = -1; up <= 1; up++)
            best = better(best, measure(run, clamp(scale + up, -128, 127) * unit, splat(0)));
        put_bits(words, 192 + index, (Bits)to_integers(nearest(best.scale * inverse(unit))) & 0xff);
        for (int at = 0; at < run.count; at++) {
            int half = index / 8, quarter = index % 8 / 2, place = index % 2 * 16 + at;
            Bits whole = stored_integer(run, at, best);
            put_bits(words, 64 * half + quarter % 2 * 32 + place, (whole & 0x0f) << quarter / 2 * 4);
            put_bits(words, 128 + 32 * half + place, whole >> 4 << 2 * quarter);
        }
    }
}

typedef struct {
    const Matrix *matrix;
    const char *rows;
    int64_t row_format;
} Job;

// Reads `count` weights from `start` on, of LANES rows from `first_row` on, with a row in each lane.
static void read_rows(const Job *job, int64_t first_row, int64_t start, int count, Vector *values) {
    memset(values, 0, count * sizeof *values);
    for (int lane = 0; lane < smaller(LANES, job->matrix->outputs - first_row); lane++) {
        int64_t place = (first_row + lane) * job->matrix->inputs + start;
        for (int at = 0; at < count; at += LANES, place += LANES) {
            Vector along;
            if (job->row_format == FLOAT32) along = load(job->rows + 4 * place);
            else if (job->row_format == FLOAT16) along = load_float16(job->rows + 2 * place);
            else along = load_bfloat16(job->rows + 2 * place);
            UNROLLED for (int k = 0; k < LANES; k++) ((float *)values)[(at + k) * LANES + lane] = along[k];
        }
    }
}

static void quantize_panel(const void *argument, int64_t panel) {
    const Job *job = argument;
    const int64_t format = job->matrix->format;
    const Layout layout = layout_of(format);
    char *block = panel_at(job->matrix, panel);
    for (int64_t start = 0; start < job->matrix->inputs; start += layout.weights, block += block_size(format)) {
        for (int v = 0; v < PANEL_VECTORS; v++) {
            Vector values[MAX_BLOCK];
            Bits words[MAX_BLOCK / 4];
            memset(words, 0, layout.words * sizeof *words);
            read_rows(job, panel * PANEL_WIDTH + v * LANES, start, layout.weights, values);
            if (format == Q8_0) quantize_q8_0((Run){values, 32, -127, 127}, block, v, words);
            if (format == Q5_0) quantize_q5_0((Run){values, 32, -16, 15}, block, v, words);
            if (format == Q4_K) quantize_q4_k((Run){values, 32, 0, 15}, block, v, words);
            if (format == Q6_K) quantize_q6_k((Run){values, 16, -32, 31}, block, v, words);
            for (int at = 0; at < layout.words; at++)
                memcpy(block + word_place(format, at, v), &words[at], sizeof *words);
        }
    }
}

void quantize(const Matrix *matrix, const void *rows, int64_t row_format) {
    run_tasks(quantize_panel, &(Job){matrix, rows, row_format}, panels_of(matrix));
}
