/* The ops of forward.h that mix a sequence's rows. Each goes a head at a time, through products of whole
 * sequences. */
#include <math.h>

#include "calibrate/forward.h"

static void rotate(tape *t, variable v, size_t span, size_t offset, const rope_spec *rope,
                   matrix_view table) {
    if (rope)
        tape_rotate(t, v, span, (rotate_job){.table = table, .offset = (int)offset, .halves = rope->halves});
}

static matrix_view rope_table(tape *t, const rope_spec *rope) {
    size_t pairs = rope ? (size_t)rope->pairs : 0;
    float *table = HOST_NEW(&t->mem, float, t->length * 2 * pairs);
    if (!rope || !table)
        return NO_MATRIX;
    bool is_long = rope->long_frequencies && t->length > (size_t)rope->short_context;
    for (size_t position = 0; position < t->length; position++) {
        for (size_t i = 0; i < pairs; i++) {
            float angle = (float)position * (is_long ? rope->long_frequencies : rope->frequencies)[i];
            table[2 * position * pairs + i] = cosf(angle) * rope->scale;
            table[(2 * position + 1) * pairs + i] = sinf(angle) * rope->scale;
        }
    }
    return matrix_upload(&t->mem, table, t->length, 2 * pairs);
}

static variable grow_queries(forward_pass *p, const attention_op *spec, variable queries) {
    float *factors = HOST_NEW(&p->tape.mem, float, p->rows);
    for (size_t row = 0; factors && row < p->rows; row++) {
        int steps = (int)(row % p->tape.length) / spec->growth_step;
        factors[row] = 1 + spec->growth * logf(1 + (float)steps);
    }
    return tape_times(&p->tape, 1, queries, constant(matrix_upload(&p->tape.mem, factors, p->rows, 1)));
}

/* Keys can have a large part in common, whose rounding would drown the differences, so this is in f32. */
static void score(tape *t, variable scores, variable queries, variable keys, float factor, bool adds) {
    tape_product(t, scores, queries, keys,
                 (matrix_product){.b_transposed = true, .factor = factor, .adds = adds, .precise = true});
}

static void attend(tape *t, const attention_op *spec, size_t head, variable scores, variable values,
                   variable out) {
    tape_softmax(t, scores,
                 (softmax_job){.causal = true,
                               .window = spec->window,
                               .sink = spec->sinks ? spec->sinks[head] : -INFINITY});
    tape_product(t, out, scores, values, (matrix_product){.factor = 1});
}

static variable latent_attention(forward_pass *p, const attention_op *spec, variable in) {
    tape *t = &p->tape;
    const latent_spec *up = &spec->latent;
    size_t heads = (size_t)spec->heads, rank = (size_t)up->rank, rotated = (size_t)spec->head_size - rank;
    size_t plain = up->key_up->dims[0], size = plain + rotated, value_size = up->value_up->dims[1];
    size_t key_at = heads * size + (size_t)spec->indexer.heads * (size_t)spec->indexer.head_size;
    variable latents = tape_norm(t, slice(in, key_at, rank), &spec->key_norm, rank);
    variable key_ends = slice(in, key_at + rank, rotated), out = tape_new(t, p->rows, heads * value_size);
    matrix_view table = rope_table(t, spec->rope);
    rotate(t, slice(in, 0, heads * size), size, plain, spec->rope, table);
    rotate(t, key_ends, rotated, 0, spec->rope, table);
    for (size_t head = 0, mark = tape_mark(t); head < heads; head++, tape_rewind(t, mark)) {
        variable queries = tape_new(t, p->rows, rank), mixed = tape_new(t, p->rows, rank);
        variable scores = tape_new(t, p->rows, t->length);
        tape_linear(t, queries, slice(in, head * size, plain), up->key_up, head);
        score(t, scores, queries, latents, spec->scale, false);
        score(t, scores, slice(in, head * size + plain, rotated), key_ends, spec->scale, true);
        attend(t, spec, head, scores, latents, mixed);
        tape_linear(t, slice(out, head * value_size, value_size), mixed, up->value_up, head);
    }
    return out;
}

/* A constant, from one sequence's rows on the host. */
static variable for_each_sequence(forward_pass *p, const float *values, size_t columns) {
    size_t length = p->tape.length;
    matrix_view all = matrix_new(&p->tape.mem, p->rows, columns);
    for (size_t first = 0; first < p->rows; first += length)
        compute_copy(p->tape.mem.on, rows_of(all, first, length).values, first ? all.values : values,
                     length * columns * sizeof *values);
    return constant(all);
}

/* For each of the `runs` of every sequence, the row at one place in it, which may lie in the run before. The
 * first run has none there, and gets zeros. */
static variable gather_place(forward_pass *p, variable in, size_t runs, int ratio, int place) {
    size_t length = p->tape.length, count = p->rows / length * runs;
    int32_t *rows = HOST_NEW(&p->tape.mem, int32_t, count);
    for (size_t i = 0; rows && i < count; i++) {
        int position = (int)(i % runs) * ratio + place;
        rows[i] = position < 0 ? -1 : (int32_t)(i / runs * length) + position;
    }
    return tape_gather(&p->tape, in, device_upload(&p->tape.mem, rows, count * sizeof *rows), count);
}

/* The softmax runs across rows, so it takes in one place after another: each gets the sigmoid of its score
 * less the log-sum-exp of those so far. */
static variable compress(forward_pass *p, const compressed_spec *spec, variable in, size_t size,
                         size_t runs) {
    tape *t = &p->tape;
    size_t width = spec->overlaps ? 2 * size : size, count = p->rows / t->length * runs;
    float *lacks_earlier = HOST_NEW(&t->mem, float, count);
    for (size_t i = 0; lacks_earlier && i < count; i += runs)
        lacks_earlier[i] = MASKED;
    variable entries = NO_VARIABLE, totals = NO_VARIABLE;
    for (int place = spec->ratio - 1; place >= (spec->overlaps ? -spec->ratio : 0); place--) {
        size_t at = place < 0 ? 0 : width - size;
        variable values = gather_place(p, slice(in, at, size), runs, spec->ratio, place);
        variable scores = gather_place(p, slice(in, width + at, size), runs, spec->ratio, place);
        tape_add_bias(t, scores,
                      spec->keys.bias + (size_t)((place + spec->ratio) % spec->ratio) * width + at);
        if (place < 0)
            algebra_add(t->mem.on, scores.value, 1, NO_MATRIX,
                        matrix_upload(&t->mem, lacks_earlier, count, 1));
        if (place < spec->ratio - 1) {
            tape_add(t, scores, -1, totals, NO_VARIABLE);
            tape_add(t, values, -1, entries, NO_VARIABLE);
            values = tape_activate(t, POINTWISE_SIGMOID, scores, values);
            scores = tape_activate(t, POINTWISE_SOFTPLUS, scores, NO_VARIABLE);
            tape_add(t, values, 1, entries, NO_VARIABLE);
            tape_add(t, scores, 1, totals, NO_VARIABLE);
        }
        entries = values, totals = scores;
    }
    return tape_norm(t, entries, &spec->keys.entry_norm, size);
}

/* Each sequence's positions, and then its entries. */
static variable compressed_mask(forward_pass *p, const attention_op *spec, size_t runs) {
    size_t length = p->tape.length, columns = length + runs;
    float *mask = HOST_NEW(&p->tape.mem, float, (length * columns));
    for (size_t i = 0; mask && i < length * columns; i++) {
        size_t query = i / columns, key = i % columns;
        bool is_seen = key < length ? key <= query && query - key < (size_t)spec->window
                                    : (key - length + 1) * (size_t)spec->compressed.ratio <= query + 1;
        mask[i] = is_seen ? 0 : MASKED;
    }
    return for_each_sequence(p, mask, columns);
}

static variable compressed_attention(forward_pass *p, const attention_op *spec, variable in) {
    tape *t = &p->tape;
    size_t size = (size_t)spec->head_size, width = (size_t)spec->heads * size, length = t->length;
    size_t ratio = (size_t)spec->compressed.ratio, runs = ratio ? length / ratio : 0,
           plain = size - 2 * (size_t)spec->rope->pairs;
    size_t key_at = width + (size_t)spec->indexer.heads * (size_t)spec->indexer.head_size;
    matrix_view table = rope_table(t, spec->rope);
    variable queries = tape_norm(t, slice(in, 0, width), &spec->query_norm, size), entries = NO_VARIABLE;
    variable keys = tape_norm(t, slice(in, key_at, size), &spec->key_norm, size);
    rotate(t, queries, size, plain, spec->rope, table);
    rotate(t, keys, size, plain, spec->rope, table);
    if (runs) {
        entries = compress(p, &spec->compressed, slice(in, key_at + size, SIZE_MAX), size, runs);
        rotate(t, entries, size, plain, spec->rope,
               (matrix_view){table.values, runs, table.columns, ratio * table.stride});
    }
    variable mask = compressed_mask(p, spec, runs), out = tape_new(t, p->rows, width);
    for (size_t head = 0, mark = tape_mark(t); head < (size_t)spec->heads; head++, tape_rewind(t, mark)) {
        variable scores = tape_new(t, p->rows, length + runs), own = slice(queries, head * size, size);
        score(t, slice(scores, 0, length), own, keys, spec->scale, false);
        if (runs)
            score(t, slice(scores, length, runs), own, entries, spec->scale, false);
        tape_add(t, scores, 1, mask, NO_VARIABLE);
        tape_softmax(t, scores, (softmax_job){.sink = spec->sinks ? spec->sinks[head] : -INFINITY});
        tape_product(t, slice(out, head * size, size), slice(scores, 0, length), keys,
                     (matrix_product){.factor = 1});
        if (runs)
            tape_product(t, slice(out, head * size, size), slice(scores, length, runs), entries,
                         (matrix_product){.factor = 1, .adds = true});
    }
    tape_rotate(
        t, out, size,
        (rotate_job){.table = table, .offset = (int)plain, .halves = spec->rope->halves, .backward = true});
    return out;
}

/* The first or the second of each pair of runs of `size` columns. */
static variable unzip(tape *t, variable in, size_t size, size_t pairs, size_t which) {
    variable out = tape_new(t, in.value.rows, pairs * size);
    for (size_t i = 0; i < pairs; i++)
        tape_set(t, slice(out, i * size, size), 1, slice(in, (2 * i + which) * size, size), NO_VARIABLE);
    return out;
}

variable forward_attention(forward_pass *p, const attention_op *spec, variable in) {
    if (spec->compressed.enabled)
        return compressed_attention(p, spec, in);
    if (spec->latent.rank)
        return latent_attention(p, spec, in);
    tape *t = &p->tape;
    size_t size = (size_t)spec->head_size, heads = (size_t)spec->heads,
           served = heads / (size_t)spec->kv_heads;
    size_t width = heads * size, kv_width = width / served, keys_at = spec->gated ? 2 * width : width;
    matrix_view table = rope_table(t, spec->rope);
    variable queries = spec->gated ? unzip(t, in, size, heads, 0) : slice(in, 0, width), keys, values;
    queries = tape_norm(t, queries, &spec->query_norm, spec->norms_span_heads ? width : size);
    rotate(t, queries, size, 0, spec->rope, table);
    if (spec->growth != 0)
        queries = grow_queries(p, spec, queries);
    if (spec->shared_kv) {
        keys = slice(p->kv, 0, kv_width);
        values = slice(p->kv, kv_width, kv_width);
    } else {
        keys = tape_norm(t, slice(in, keys_at, kv_width), &spec->key_norm,
                         spec->norms_span_heads ? kv_width : size);
        rotate(t, keys, size, 0, spec->rope, table);
        values = tape_norm(t, slice(in, keys_at + kv_width, kv_width), &spec->value_norm, size);
    }
    if (!spec->shared_kv && p->kv.value.columns) {
        tape_set(t, slice(p->kv, 0, kv_width), 1, keys, NO_VARIABLE);
        tape_set(t, slice(p->kv, kv_width, kv_width), 1, values, NO_VARIABLE);
    }
    variable out = tape_new(t, p->rows, width);
    for (size_t head = 0, mark = tape_mark(t); head < heads; head++, tape_rewind(t, mark)) {
        variable scores = tape_new(t, p->rows, t->length);
        size_t at = head / served * size;
        score(t, scores, slice(queries, head * size, size), slice(keys, at, size), spec->scale, false);
        attend(t, spec, head, scores, slice(values, at, size), slice(out, head * size, size));
    }
    if (!spec->gated && !spec->gates_last)
        return out;
    variable gates = spec->gated ? unzip(t, in, size, heads, 1) : slice(in, keys_at + 2 * kv_width, width);
    return tape_activate(t, POINTWISE_SIGMOID, gates, out);
}

variable forward_convolution(forward_pass *p, variable in, const float *filter, int taps, int dilation,
                             size_t tap_step, size_t channel_step) {
    tape *t = &p->tape;
    size_t channels = in.value.columns;
    variable out = tape_new(t, p->rows, channels);
    int32_t *earlier = HOST_NEW(&t->mem, int32_t, p->rows);
    float *weights = HOST_NEW(&t->mem, float, channels);
    for (size_t j = 0, mark = tape_mark(t); earlier && weights && j < (size_t)taps;
         j++, tape_rewind(t, mark)) {
        size_t back = ((size_t)taps - 1 - j) * (size_t)dilation;
        for (size_t row = 0; row < p->rows; row++)
            earlier[row] = row % t->length < back ? -1 : (int32_t)(row - back);
        for (size_t c = 0; c < channels; c++)
            weights[c] = filter[j * tap_step + c * channel_step];
        variable shifted =
            tape_gather(t, in, device_upload(&t->mem, earlier, p->rows * sizeof *earlier), p->rows);
        (j ? tape_add : tape_set)(t, out, 1, shifted,
                                  constant(matrix_upload_row(&t->mem, weights, channels)));
    }
    return out;
}

/* For each row, a 1 for each position before its own, and with `inclusive` for that too. */
static variable earlier_positions(forward_pass *p, bool inclusive) {
    size_t length = p->tape.length;
    float *ones = HOST_NEW(&p->tape.mem, float, (length * length));
    for (size_t i = 0; ones && i < length * length; i++)
        ones[i] = i % length < i / length + inclusive;
    return for_each_sequence(p, ones, length);
}

typedef struct delta_masks {
    variable up_to, before, ones;
} delta_masks;

/* For each row, what is left of the state that each position so far added. */
static variable decays_of(tape *t, const delta_op *spec, size_t head, variable a, const delta_masks *masks) {
    size_t rows = a.value.rows;
    variable biased = tape_times(t, 1, a, NO_VARIABLE), totals = tape_new(t, rows, 1);
    variable exponents = tape_new(t, rows, t->length);
    tape_add_bias(t, biased, spec->decay_bias + head);
    tape_product(t, totals, masks->up_to, tape_activate(t, POINTWISE_SOFTPLUS, biased, NO_VARIABLE),
                 (matrix_product){.factor = spec->decay[head], .precise = true});
    score(t, exponents, totals, masks->ones, 1, false);
    score(t, exponents, masks->ones, totals, -1, true);
    return tape_activate(t, POINTWISE_DECAY, exponents, masks->up_to);
}

static variable decayed_scores(tape *t, variable queries, variable keys, float factor, variable decays) {
    variable scores = tape_new(t, queries.value.rows, t->length);
    tape_product(t, scores, queries, keys, (matrix_product){.b_transposed = true, .factor = factor});
    return tape_times(t, 1, scores, decays);
}

/* A row's d depends linearly on the earlier ones, so a triangular solve gives a whole sequence's (Yang et
 * al., "Gated Delta Networks", 2024). */
variable forward_delta(forward_pass *p, const delta_op *spec, variable in) {
    tape *t = &p->tape;
    size_t size = (size_t)spec->head_size, key_heads = (size_t)spec->key_heads,
           heads = (size_t)spec->value_heads;
    size_t key_width = key_heads * size, width = heads * size, channels = 2 * key_width + width;
    size_t together = spec->grouped ? heads / key_heads : heads;
    variable x =
        forward_convolution(p, slice(in, 0, channels), spec->filter, spec->taps, 1, 1, (size_t)spec->taps);
    x = tape_activate(t, POINTWISE_SILU, x, NO_VARIABLE);
    /* An RMSNorm leaves these longer than 1 by sqrt(size), which the products' factors take back. */
    variable normed = tape_normalize(t, slice(x, 0, 2 * key_width), size, 1e-6f / (float)size, false);
    variable out = tape_new(t, p->rows, width);
    delta_masks masks = {earlier_positions(p, true), earlier_positions(p, false),
                         tape_filled(t, p->rows, 1, 1)};
    for (size_t head = 0, mark = tape_mark(t); head < heads; head++, tape_rewind(t, mark)) {
        size_t key_at = (spec->grouped ? head / together : head % key_heads) * size;
        size_t b_at = channels + width + head / together * together + head;
        variable queries = slice(normed, key_at, size), keys = slice(normed, key_width + key_at, size);
        variable rates = tape_activate(t, POINTWISE_SIGMOID, slice(in, b_at, 1), NO_VARIABLE);
        variable decays = decays_of(t, spec, head, slice(in, b_at + together, 1), &masks);
        variable lower = tape_times(t, 1, decayed_scores(t, keys, keys, 1 / (float)size, decays),
                                    tape_times(t, 1, masks.before, rates));
        variable d = tape_times(t, 1, slice(x, 2 * key_width + head * size, size), rates);
        tape_solve(t, d, lower);
        tape_product(t, slice(out, head * size, size),
                     decayed_scores(t, queries, keys, powf((float)size, -1.5f), decays), d,
                     (matrix_product){.factor = 1});
    }
    return tape_activate(t, spec->sigmoid_gate ? POINTWISE_SIGMOID : POINTWISE_SILU,
                         slice(in, channels, width), tape_norm(t, out, &spec->out_norm, size));
}
