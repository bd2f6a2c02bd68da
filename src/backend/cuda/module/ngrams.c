/* The steps of n-gram embeddings. The host hashes the tokens and reads the table's rows before a batch is
 * launched, so that a recorded graph needs nothing of it. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/cuda/module/pass.h"
#include "backend/table_rows.h"

static segment_states load_states(cuda_backend *self, const op *o) {
    op_place place = cache_layout_add(&self->layout, o);
    return (segment_states){.first = address_of(self, place),
                            .words = (int)(place.state_bytes / sizeof(int32_t))};
}

static segment_states of_batch(const cuda_backend *self, segment_states states, const batch_tables *tables,
                               int segments) {
    states.stride = self->base.state_bytes;
    states.rows = tables->rows;
    states.first_rows = tables->first_rows;
    states.count = segments;
    return states;
}

static void forgo_readahead(const tensor *table) {
    size_t within = (uintptr_t)table->data % (size_t)sysconf(_SC_PAGESIZE);
    posix_madvise((uint8_t *)table->data - within, table->size + within, POSIX_MADV_RANDOM);
}

void load_ngram_lookup(cuda_backend *self, step *s) {
    const op *o = s->source;
    size_t rows = (size_t)self->base.max_rows, bytes = rows * o->out_width * sizeof(float);
    s->last_tokens = load_states(self, o);
    if (o->embed.tokens->file)
        forgo_readahead(o->embed.tokens);
    self->ngrams = (ngram_lookup){
        .embedding = s,
        .readers = self->counting ? NULL : pool_create(0, NULL),
        .states = host_buffer(self, rows * s->last_tokens.words * sizeof(int32_t)),
        .table_rows = host_buffer(self, rows * ngram_heads(o->embed.ngrams) * sizeof(int32_t)),
        .found = host_buffer(self, bytes),
        .scratch = host_buffer(self, bytes),
        .sent = device_buffer(self, bytes),
    };
    note(self, self->counting || self->ngrams.readers ? cudaSuccess : cudaErrorMemoryAllocation);
}

static void hash_batch(const ngram_lookup *lookup, const batch *work) {
    const ngram_hash *hash = lookup->embedding->source->embed.ngrams;
    size_t words = (size_t)lookup->embedding->last_tokens.words, row = 0;
    for (int i = 0; i < work->segment_count; i++) {
        int32_t *earlier = lookup->states + i * words;
        if (work->segments[i].position == 0)
            memset(earlier, 0, words * sizeof *earlier);
        for (size_t end = row + work->segments[i].rows; row < end; row++)
            ngram_hash_token(hash, work->tokens[row], earlier, lookup->table_rows + row * ngram_heads(hash));
    }
}

bool send_ngrams(cuda_backend *self, const batch *work, const batch_shape *shape, error *err) {
    const ngram_lookup *lookup = &self->ngrams;
    if (!lookup->embedding)
        return true;
    const op *o = lookup->embedding->source;
    int index = (int)(o - self->prog->ops);
    if (work->op_count && (index < work->first_op || index >= work->first_op + work->op_count))
        return true;
    batch_tables tables = tables_at(self->tables, shape);
    segment_states states = of_batch(self, lookup->embedding->last_tokens, &tables, shape->segments);
    launch_move_states(&self->device, &states, lookup->states, true);
    if (!device_finish(self, err))
        return false;
    hash_batch(lookup, work);
    /* A system call for each row would take as long as the GPU's work, so they come through the mapping. */
    tensor mapped = *o->embed.tokens;
    embed_op spec = o->embed;
    mapped.file = NULL;
    spec.tokens = &mapped;
    if (!read_ngram_rows(lookup->readers, &spec, lookup->table_rows,
                         (size_t)work->rows * ngram_heads(o->embed.ngrams), lookup->scratch, lookup->found,
                         err))
        return false;
    launch_move_states(&self->device, &states, lookup->states, false);
    device_copy(self, lookup->sent, lookup->found, (size_t)work->rows * o->out_width * sizeof(float));
    return true;
}

void run_ngram_lookup(pass *p, const step *s) {
    const op *o = s->source;
    p->has_operand[o->out] = s->read_as_operand;
    if (s->read_as_operand)
        launch_round(&p->self->device, p->self->ngrams.sent, p->rows, o->out_width,
                     p->self->operands[o->out]);
    if (s->read_as_values || !s->read_as_operand)
        device_copy(p->self, p->values[o->out], p->self->ngrams.sent,
                    (size_t)p->rows * o->out_width * sizeof(float));
}

void load_ngram_gate(cuda_backend *self, step *s) {
    const op *o = s->source;
    const ngram_gate *spec = &o->gate.ngrams;
    s->gating = (ngram_gating){.key_norm = load_norm(self, &spec->key_norm, o->out_width),
                               .value_norm = load_norm(self, &spec->value_norm, o->out_width),
                               .filter = load_floats(self, spec->filter, spec->taps * o->out_width),
                               .taps = spec->taps,
                               .dilation = spec->dilation,
                               .states = load_states(self, o)};
}

void run_ngram_gate(const pass *p, const step *s, stream_rows at) {
    ngram_gating work = s->gating;
    work.at = at;
    work.in = p->values[s->source->in];
    work.queries = p->values[SLOT_MIXED];
    work.states = of_batch(p->self, work.states, &p->tables, p->shape.segments);
    launch_gate_ngrams(&p->self->device, &work);
}
