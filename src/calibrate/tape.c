#include "calibrate/tape.h"

#include <stdlib.h>

struct tape_step {
    void (*back)(tape *t, const tape_step *step);
    variable out, a, b;
    size_t span;
    union {
        float factor;
        struct {
            const tensor *weight;
            size_t matrix;
            bool precise;
        } linear;
        matrix_product product;
        normalize_job normalize;
        pointwise function;
        rotate_job rotate;
        const int32_t *rows;
        const tuned_norm *tuned;
    };
};

static void record(tape *t, tape_step step) {
    if (t->records)
        compute_note(t->mem.on, array_push(&t->steps, step), NULL);
}

void tape_clear(tape *t) {
    device_arena_free(&t->mem);
    t->steps.count = t->uses.count = 0;
    t->halted = false;
    t->narrowed_from = NO_MATRIX;
}

void tape_close(tape *t) {
    tape_clear(t);
    free(t->steps.items);
    free(t->uses.items);
    *t = (tape){0};
}

void tape_backward(tape *t) {
    for (size_t i = t->steps.count; !t->mem.on->failed && i-- > 0;)
        t->steps.items[i].back(t, &t->steps.items[i]);
}

void tape_rewind(tape *t, size_t mark) {
    t->narrowed_from = NO_MATRIX;
    if (!t->records)
        device_arena_rewind(&t->mem, mark);
}

variable tape_new(tape *t, size_t rows, size_t columns) {
    return (variable){matrix_new(&t->mem, rows, columns),
                      t->records ? matrix_zeros(&t->mem, rows, columns).values : NULL};
}

static variable new_like(tape *t, variable v) {
    return tape_new(t, v.value.rows, v.value.columns);
}

static void combine_back(tape *t, const tape_step *s) {
    if (s->a.gradient)
        algebra_add(t->mem.on, gradient_of(s->a), s->factor, gradient_of(s->out), s->b.value);
    if (s->b.gradient)
        algebra_add_sums(t->mem.on, gradient_of(s->b), s->factor, gradient_of(s->out), s->a.value);
}

void tape_set(tape *t, variable out, float factor, variable a, variable b) {
    algebra_set(t->mem.on, out.value, factor, a.value, b.value);
    record(t, (tape_step){combine_back, out, a, b, .factor = factor});
}

void tape_add(tape *t, variable out, float factor, variable a, variable b) {
    algebra_add(t->mem.on, out.value, factor, a.value, b.value);
    record(t, (tape_step){combine_back, out, a, b, .factor = factor});
}

variable tape_times(tape *t, float factor, variable a, variable b) {
    variable out = new_like(t, a);
    tape_set(t, out, factor, a, b);
    return out;
}

static void scale_back(tape *t, const tape_step *s) {
    algebra_set(t->mem.on, gradient_of(s->out), s->factor, gradient_of(s->out), NO_MATRIX);
}

void tape_scale(tape *t, variable v, float factor) {
    algebra_set(t->mem.on, v.value, factor, v.value, NO_MATRIX);
    record(t, (tape_step){scale_back, v, .factor = factor});
}

void tape_add_bias(tape *t, variable out, const float *bias) {
    if (bias)
        algebra_add(t->mem.on, out.value, 1, matrix_upload_row(&t->mem, bias, out.value.columns), NO_MATRIX);
}

variable tape_filled(tape *t, size_t rows, size_t columns, float value) {
    matrix_view filled = matrix_new(&t->mem, rows, columns);
    algebra_set(t->mem.on, filled, value, NO_MATRIX, NO_MATRIX);
    return constant(filled);
}

static void dot_back(tape *t, const tape_step *s) {
    algebra_add(t->mem.on, gradient_of(s->a), s->factor, s->b.value, gradient_of(s->out));
    if (s->b.gradient)
        algebra_add(t->mem.on, gradient_of(s->b), s->factor, s->a.value, gradient_of(s->out));
}

variable tape_dot(tape *t, float factor, variable a, variable b, size_t span) {
    variable out = tape_new(t, a.value.rows, a.value.columns / span);
    ALGEBRA_MAP(t->mem.on, dot, a.value, span, out.value, a.value, b.value, .factor = factor);
    record(t, (tape_step){dot_back, out, a, b, .factor = factor});
    return out;
}

variable tape_reciprocal(tape *t, variable sums, float epsilon) {
    algebra_add(t->mem.on, sums.value, epsilon, NO_MATRIX, NO_MATRIX);
    return tape_activate(t, POINTWISE_RECIPROCAL, sums, NO_VARIABLE);
}

variable tape_shares(tape *t, variable in, size_t span, float epsilon) {
    variable ones = tape_filled(t, in.value.rows, in.value.columns, 1);
    return tape_times(t, 1, in, tape_reciprocal(t, tape_dot(t, 1, in, ones, span), epsilon));
}

int tape_find_weight(const tape *t, const tensor *weight) {
    int found = t->weights->count - 1;
    while (found >= 0 && weight != &t->weights->tensors[found])
        found--;
    return found;
}

matrix_view tape_decode(const tape *t, device_arena *mem, const tensor *weight, size_t first, size_t count) {
    int index = tape_find_weight(t, weight);
    const uint8_t *resident = index < 0 ? NULL : t->weights->resident[index];
    matrix_view out = matrix_new(mem, count, weight->dims[0]);
    algebra_decode(mem->on, out, weight->type,
                   (resident ? resident : (const uint8_t *)weight->data) +
                       first * type_row_bytes(weight->type, out.columns),
                   resident != NULL);
    return out;
}

size_t tape_band_rows(const tape *t, const tensor *weight) {
    return ROUND_UP(CEIL_DIV(t->mem.on->device->band_values, weight->dims[0]), 256);
}

static void linear_back(tape *t, const tape_step *s) {
    compute *c = t->mem.on;
    const tensor *weight = s->linear.weight;
    int index = tape_find_weight(t, weight);
    float *gains = index < 0 ? NULL : t->weights->gain_gradients[index];
    size_t rows = weight->dims[1], band = tape_band_rows(t, weight), start = s->linear.matrix * rows;
    size_t blocks = weight->dims[0] / (size_t)type_layout_of(weight->type)->block_values;
    for (size_t first = 0; first < rows; first += band) {
        device_arena mem = {.on = c};
        matrix_view g = columns_of(gradient_of(s->out), first, band);
        matrix_view w = tape_decode(t, &mem, weight, start + first, g.columns);
        if (s->a.gradient)
            algebra_multiply(c, (matrix_product){gradient_of(s->a), g, w, .factor = 1, .adds = true,
                                                 .precise = s->linear.precise});
        if (gains) {
            matrix_view of_weights = matrix_new(&mem, w.rows, w.columns);
            algebra_multiply(c, (matrix_product){of_weights, g, s->a.value, .a_transposed = true, .factor = 1,
                                                 .precise = s->linear.precise});
            algebra_add_sums(c, dense(gains + (start + first) * blocks, w.rows, blocks), 1, of_weights, w);
        }
        device_arena_free(&mem);
    }
}

/* The gradient passes straight through the rounding. */
static matrix_view narrow_input(tape *t, matrix_view in) {
    if (t->narrowed_from.values != in.values || t->narrowed_from.columns != in.columns) {
        t->narrowed_from = in;
        t->narrowed = matrix_new(&t->mem, in.rows, in.columns);
        ALGEBRA_MAP(t->mem.on, narrow, in, SMALL_BLOCK, t->narrowed, in);
    }
    return t->narrowed;
}

void tape_linear(tape *t, variable out, variable in, const tensor *weight, size_t matrix) {
    compute *c = t->mem.on;
    weight_use use = {tape_find_weight(t, weight), matrix, in.value, out, false};
    if (t->halted)
        return;
    if (use.weight >= 0 && compute_note(c, array_push(&t->uses, use), NULL) && t->watch)
        t->watch(t->context, &use);
    t->halted = weight == t->until;
    if (t->halted)
        return;
    record(t, (tape_step){linear_back, out, in, .linear = {weight, matrix, t->precise}});
    if (weight == t->unread) {
        algebra_set(c, out.value, 0, NO_MATRIX, NO_MATRIX);
        return;
    }
    bool narrows = type_layout_of(weight->type)->block_values > 1;
    matrix_view x = narrows ? narrow_input(t, in.value) : in.value;
    for (size_t rows = weight->dims[1], band = tape_band_rows(t, weight), first = 0; first < rows;
         first += band) {
        device_arena mem = {.on = c};
        matrix_view part = columns_of(out.value, first, band);
        algebra_multiply(
            c, (matrix_product){part, x, tape_decode(t, &mem, weight, matrix * rows + first, part.columns),
                                .b_transposed = true, .factor = 1, .precise = t->precise});
        device_arena_free(&mem);
    }
}

static void product_back(tape *t, const tape_step *s) {
    matrix_product how = {.factor = s->product.factor, .adds = true, .count = s->product.count};
    matrix_view g = gradient_of(s->out);
    /* Only the queries' and keys' own product needs f32. A thin one gets it at no cost. */
    how.precise = t->precise || MIN(g.columns, s->a.value.columns) == 1;
    matrix_product to_a = how, to_b = how;
    to_a.out = gradient_of(s->a), to_a.a = g, to_a.b = s->b.value,
    to_a.b_transposed = !s->product.b_transposed;
    to_b.out = gradient_of(s->b), to_b.a_transposed = true;
    to_b.a = s->product.b_transposed ? g : s->a.value, to_b.b = s->product.b_transposed ? s->a.value : g;
    if (s->a.gradient)
        algebra_multiply(t->mem.on, to_a);
    if (s->b.gradient)
        algebra_multiply(t->mem.on, to_b);
}

void tape_product(tape *t, variable out, variable a, variable b, matrix_product how) {
    how.out = out.value, how.a = a.value, how.b = b.value;
    how.count = out.value.rows / t->length;
    how.precise |= t->precise;
    algebra_multiply(t->mem.on, how);
    record(t, (tape_step){product_back, out, a, b, .product = how});
}

static void solve_sequences(const tape *t, matrix_view x, matrix_view lower, bool transposed) {
    for (size_t first = 0; first < x.rows; first += t->length)
        algebra_solve(t->mem.on, (triangular_solve){rows_of(x, first, t->length),
                                                    rows_of(lower, first, t->length), .from_left = true,
                                                    .lower = true, .transposed = transposed, .unit = true});
}

/* The gradient of `lower` is right only below the diagonal, which is all that the mask before it lets
 * through.
 */
static void solve_back(tape *t, const tape_step *s) {
    matrix_view g = gradient_of(s->out);
    solve_sequences(t, g, s->a.value, true);
    algebra_multiply(t->mem.on,
                     (matrix_product){gradient_of(s->a), g, s->out.value, .b_transposed = true, .factor = -1,
                                      .adds = true, .precise = t->precise, .count = g.rows / t->length});
}

void tape_solve(tape *t, variable x, variable lower) {
    solve_sequences(t, x.value, lower.value, false);
    record(t, (tape_step){.back = solve_back, .out = x, .a = lower});
}

static void normalize_back(tape *t, const tape_step *s) {
    ALGEBRA_MAP(t->mem.on, normalize, s->a.value, s->span, gradient_of(s->a), s->a.value, gradient_of(s->out),
                s->normalize.epsilon, s->normalize.centered);
}

variable tape_normalize(tape *t, variable in, size_t span, float epsilon, bool centered) {
    variable out = new_like(t, in);
    normalize_job job = {out.value, in.value, .epsilon = epsilon, .centered = centered};
    algebra_map(t->mem.on, SPAN_normalize, &job, in.value, span);
    record(t, (tape_step){normalize_back, out, in, .span = span, .normalize = job});
    return out;
}

/* One row on the device, in which `period` values repeat. */
static matrix_view repeated(tape *t, const float *values, size_t period, size_t columns) {
    float *row = HOST_NEW(&t->mem, float, columns);
    for (size_t j = 0; row && j < columns; j++)
        row[j] = values[j % period];
    return matrix_upload_row(&t->mem, row, columns);
}

static void tuned_norm_back(tape *t, const tape_step *s) {
    const float *sums = matrix_read(&t->mem, gradient_of(s->a));
    for (size_t j = 0; sums && j < s->a.value.columns; j++)
        s->tuned->gradient[j % s->tuned->count] += sums[j];
}

variable tape_norm(tape *t, variable in, const norm *how, size_t span) {
    if (!how->weight)
        return in;
    const tuned_norm *tuned = NULL;
    for (size_t i = 0; i < t->norm_count; i++)
        tuned = t->norms[i].original == how->weight ? &t->norms[i] : tuned;
    size_t columns = in.value.columns, period = how->weight_spans_groups ? columns : span;
    variable weights = constant(repeated(t, tuned ? tuned->values : how->weight, period, columns));
    if (tuned && t->records) {
        weights.gradient = matrix_zeros(&t->mem, 1, columns).values;
        record(t, (tape_step){tuned_norm_back, .a = weights, .tuned = tuned});
    }
    variable out = tape_normalize(t, in, span, how->epsilon, how->centered);
    if (t->records)
        out = tape_times(t, 1, out, weights);
    else
        tape_set(t, out, 1, out, weights);
    if (how->bias)
        algebra_add(t->mem.on, out.value, 1, repeated(t, how->bias, period, columns), NO_MATRIX);
    return out;
}

static void activate_back(tape *t, const tape_step *s) {
    compute *c = t->mem.on;
    matrix_view g = gradient_of(s->out);
    if (s->a.gradient)
        ALGEBRA_MAP(c, activate, g, 0, gradient_of(s->a), s->a.value, s->b.value, g, s->function);
    if (!s->b.gradient)
        return;
    size_t mark = tape_mark(t);
    matrix_view change = matrix_new(&t->mem, g.rows, g.columns);
    ALGEBRA_MAP(c, activate, g, 0, change, s->a.value, g, .function = s->function);
    algebra_add(c, gradient_of(s->b), 1, change, NO_MATRIX);
    device_arena_rewind(&t->mem, mark);
}

variable tape_activate(tape *t, pointwise function, variable in, variable times) {
    variable out = new_like(t, in);
    ALGEBRA_MAP(t->mem.on, activate, in.value, 0, out.value, in.value, times.value, .function = function);
    record(t, (tape_step){activate_back, out, in, times, .function = function});
    return out;
}

static void rotate_back(tape *t, const tape_step *s) {
    algebra_map(t->mem.on, SPAN_rotate, &s->rotate, s->out.value, s->span);
}

void tape_rotate(tape *t, variable v, size_t span, rotate_job how) {
    how.values = v.value;
    algebra_map(t->mem.on, SPAN_rotate, &how, v.value, span);
    how.values = gradient_of(v), how.backward = !how.backward;
    record(t, (tape_step){rotate_back, v, .span = span, .rotate = how});
}

static void softmax_back(tape *t, const tape_step *s) {
    ALGEBRA_MAP(t->mem.on, softmax, s->out.value, 0, .values = s->out.value, .gradient = gradient_of(s->out));
}

void tape_softmax(tape *t, variable v, softmax_job how) {
    how.values = v.value;
    algebra_map(t->mem.on, SPAN_softmax, &how, v.value, 0);
    record(t, (tape_step){.back = softmax_back, .out = v});
}

static void gather_back(tape *t, const tape_step *s) {
    ALGEBRA_MAP(t->mem.on, scatter, s->out.value, 0, gradient_of(s->a), gradient_of(s->out), s->rows);
}

variable tape_gather(tape *t, variable in, const int32_t *rows, size_t count) {
    variable out = tape_new(t, count, in.value.columns);
    ALGEBRA_MAP(t->mem.on, gather, out.value, 0, out.value, in.value, .rows = rows);
    if (in.gradient)
        record(t, (tape_step){gather_back, out, in, .rows = rows});
    return out;
}

/* Only this step reads its input, so it may set that gradient. */
static void scatter_back(tape *t, const tape_step *s) {
    ALGEBRA_MAP(t->mem.on, gather, s->a.value, 0, gradient_of(s->a), gradient_of(s->out), .rows = s->rows);
}

void tape_scatter(tape *t, variable out, variable in, const int32_t *rows) {
    ALGEBRA_MAP(t->mem.on, scatter, in.value, 0, out.value, in.value, rows);
    record(t, (tape_step){scatter_back, out, in, .rows = rows});
}
