/* N-gram embeddings: the rows that hashes of the last tokens pick from a table on disk, and the gate that
 * adds them to the residual streams. See ngram_hash and GATE_NGRAMS. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"
#include "backend/table_rows.h"

bool pass_embed_ngrams(const pass *p, error *err) {
    const ngram_hash *hash = p->op->embed.ngrams;
    const size_t heads = (size_t)ngram_heads(hash);
    for (int row = 0; row < p->rows; row++)
        ngram_hash_token(hash, p->work->tokens[row], pass_state(p, p->self->row_segments[row]),
                         p->self->ngram_rows + row * heads);
    return read_ngram_rows(p->self->cpu.workers, &p->op->embed, p->self->ngram_rows, (size_t)p->rows * heads,
                           p->self->spare, p->self->slots[p->op->out], err);
}

static float gate_of(const float *key, const float *query, int size) {
    float match = dot(key, query, size) / sqrtf((float)size);
    float root = match == 0 ? 0 : copysignf(sqrtf(fabsf(match) < 1e-6f ? 1e-6f : fabsf(match)), match);
    return sigmoid(root);
}

/* Adds x to the residual, and leaves y in place of the queries. */
static void gate_value(const pass *p, size_t row) {
    const op *o = p->op;
    const int width = o->out_width, size = width / o->gate.streams;
    const float *in = p->self->slots[o->in] + row * o->in_width;
    float *queries = p->self->slots[SLOT_MIXED] + row * width, *x = p->self->spare + row * width;
    normalize_streams(p->self->cpu.tier, in, x, width, size, &o->gate.ngrams.key_norm);
    for (int at = 0; at < width; at += size) {
        float gate = gate_of(x + at, queries + at, size);
        memcpy(x + at, in + width, size * sizeof *x);
        scale_values(x + at, (size_t)size, gate);
    }
    add_scaled(p->self->slots[o->out] + row * width, x, (size_t)width, 1);
    normalize_streams(p->self->cpu.tier, x, queries, width, size, &o->gate.ngrams.value_norm);
}

static int kept_rows(const pass *p) {
    return (p->op->gate.ngrams.taps - 1) * p->op->gate.ngrams.dilation;
}

/* The state is a ring, which is still zero where it would hold positions before the start. */
static float *kept_row(const pass *p, const segment *part, int position) {
    return (float *)pass_state(p, part) +
           (size_t)((position + kept_rows(p)) % kept_rows(p)) * p->op->out_width;
}

static void convolve(const pass *p, size_t row) {
    const op *o = p->op;
    const ngram_gate *spec = &o->gate.ngrams;
    const segment *part = p->self->row_segments[row];
    const size_t width = (size_t)o->out_width;
    float *sums = p->self->spare + row * width, *term = p->self->slots[o->in] + row * o->in_width;
    memset(sums, 0, width * sizeof *sums);
    for (int j = 0; j < spec->taps; j++) {
        int back = (spec->taps - 1 - j) * spec->dilation, position = p->self->positions[row] - back;
        memcpy(term,
               position < part->position ? kept_row(p, part, position)
                                         : p->self->slots[SLOT_MIXED] + (row - back) * width,
               width * sizeof *term);
        multiply_values(term, spec->filter + j * width, width);
        add_scaled(sums, term, width, 1);
    }
    memcpy(term, sums, width * sizeof *term);
    sigmoid_values(p->self->cpu.tier, term, (int)width);
    multiply_values(term, sums, width);
    add_scaled(p->self->slots[o->out] + row * width, term, width, 1);
}

static void keep_row(const pass *p, size_t row) {
    const segment *part = p->self->row_segments[row];
    const int position = p->self->positions[row];
    if (part->position + part->rows - position <= kept_rows(p))
        memcpy(kept_row(p, part, position), p->self->slots[SLOT_MIXED] + row * p->op->out_width,
               p->op->out_width * sizeof(float));
}

void pass_gate_ngrams(const pass *p) {
    pass_each_row(p, gate_value);
    pass_each_row(p, convolve);
    pass_each_row(p, keep_row);
}
