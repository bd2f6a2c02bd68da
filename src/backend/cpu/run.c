/* One batch through the program. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/sample.h"

/* A recurrent layer starts a sequence from zeros. */
static void clear_new_state(void *context, size_t index, int worker) {
    (void)worker;
    const pass *p = context;
    const segment *part = &p->work->segments[index];
    if (part->position == 0)
        memset(pass_state(p, part), 0, p->step->state_bytes);
}

static void clear_new_states(pass *p) {
    for (int i = 0; i < p->work->segment_count; i++) {
        if (p->work->segments[i].position == 0) {
            pool_run(p->self->cpu.workers, (size_t)p->work->segment_count, clear_new_state, p);
            return;
        }
    }
}

static void fill_rope_table(void *context, size_t row, int worker) {
    (void)worker;
    const pass *p = context;
    const int32_t *mrope_positions = p->work->mrope_positions;
    rope_fill(p->table_rope, p->self->positions[row], p->self->lengths[row],
              mrope_positions ? mrope_positions + row * ROPE_AXES : NULL,
              p->self->rope_table + row * 2 * p->table_rope->pairs);
}

static void attention(pass *p) {
    cpu_backend *self = p->self;
    const op *o = p->op;
    const step *owner = p->step - o->attention.shared_kv;
    if (o->attention.rope && o->attention.rope != p->table_rope) {
        p->table_rope = o->attention.rope;
        pool_run(self->cpu.workers, (size_t)p->rows, fill_rope_table, p);
    }
    const attention_op spec = attention_as_run(&o->attention);
    const bool is_latent = o->attention.latent.rank, is_compressed = spec.compressed.enabled;
    const key_lists lists = is_compressed ? pass_compress(p) : (key_lists){0};
    if (is_latent)
        pass_absorb_queries(p);
    if (spec.indexer.heads)
        pass_select_positions(p);
    if (spec.norms_span_heads)
        pass_norm_across_heads(p);
    attention_job job = {
        .spec = &spec,
        .bidirectional = self->prog->bidirectional,
        .cache = &owner->cache,
        .space = &self->attention,
        .in = is_latent ? self->latent_queries : self->slots[o->in],
        .in_width = is_latent ? spec.heads * spec.head_size : o->in_width,
        .out = is_latent ? self->latent_results : self->slots[o->out],
        .rope_table = self->rope_table,
        .selected = self->selected,
        .lists = lists,
    };
    attention_run(&self->cpu, &job, p->work);
    if (&self->steps[owner->last_reader] == p->step)
        attention_commit(&job, p->work);
    if (is_compressed)
        pass_finish_compressed(p);
    if (is_latent)
        pass_expand_latents(p);
}

static void delta(const pass *p) {
    const cpu_backend *self = p->self;
    delta_job job = {
        .spec = &p->op->delta,
        .constants = p->step->constants,
        .states = self->states + p->step->offset,
        .state_stride = self->base.state_bytes,
        .in = self->slots[p->op->in],
        .in_width = p->op->in_width,
        .out = self->slots[p->op->out],
        .scratch = self->delta_scratch,
    };
    delta_run(&self->cpu, &job, p->work);
}

static void gate(const pass *p) {
    if (p->op->gate.form == GATE_BY_SIDE)
        pass_gate(p);
    else if (p->op->gate.form == GATE_NGRAMS)
        pass_gate_ngrams(p);
    else
        pass_gate_streams(p);
}

static void pick_rows(float *rows, size_t width, const batch *work) {
    for (int i = 0; i < work->output_count; i++)
        memmove(rows + i * width, rows + work->outputs[i] * width, width * sizeof *rows);
}

static void pick(pass *p) {
    pick_rows(p->self->slots[SLOT_RESIDUAL], (size_t)p->op->in_width, p->work);
    pick_rows(p->self->slots[SLOT_SIDE], (size_t)p->self->prog->slot_widths[SLOT_SIDE], p->work);
    for (int i = 0; i < p->work->output_count; i++)
        p->self->lora.row_adapters[i] = p->self->lora.row_adapters[p->work->outputs[i]];
    p->rows = p->work->output_count;
}

static void sample_output(void *context, size_t output, int worker) {
    const pass *p = context;
    const cpu_backend *self = p->self;
    size_t vocabulary = (size_t)self->prog->vocabulary;
    const sample_request *request = p->requests ? &p->requests[output] : &(sample_request){0};
    if (!request->wants_logits)
        self->sampled[output] = sample_as_requested(
            &p->work->sampling_params[output], request, self->slots[SLOT_LOGITS] + output * vocabulary,
            (int)vocabulary, self->sample_scratch + 2 * vocabulary * worker, &self->scores[output]);
}

/* Whether the op is a norm that the next one can apply as it reads its input. */
static bool can_defer(const op *o, const op *next) {
    bool reads = (next->kind == OP_MATMUL && !next->matmul.groups) || next->kind == OP_FFN ||
                 (next->kind == OP_EXPERTS && !next->experts.router_norm.weight);
    return o->kind == OP_NORM && !o->add && !o->norm.group && reads && next->in == o->out;
}

static bool run_op(pass *p, error *err) {
    if (p->op->kind != OP_ATTENTION && p->step->state_bytes)
        clear_new_states(p);
    switch (p->op->kind) {
    case OP_EMBED:
        return (p->op->embed.ngrams ? pass_embed_ngrams : pass_embed)(p, err);
    case OP_NORM:
        pass_norm(p);
        break;
    case OP_MATMUL:
        pass_matmul(p);
        break;
    case OP_ATTENTION:
        attention(p);
        break;
    case OP_FFN:
        pass_ffn(p);
        break;
    case OP_EXPERTS:
        pass_experts(p);
        break;
    case OP_DELTA:
        delta(p);
        break;
    case OP_GATE:
        gate(p);
        break;
    case OP_SCALE:
        pass_scale(p);
        break;
    case OP_INJECT:
        pass_inject(p);
        break;
    case OP_PICK:
        pick(p);
        break;
    }
    return true;
}

static bool run_ops(pass *p, error *err) {
    const program *prog = p->self->prog;
    int end = p->work->op_count ? p->work->first_op + p->work->op_count : prog->op_count;
    for (int i = p->work->first_op; i < end && p->rows > 0; i++) {
        p->op = &prog->ops[i];
        p->step = &p->self->steps[i];
        if (i + 1 < end && can_defer(p->op, p->op + 1))
            p->deferred = p->op;
        else if (!run_op(p, err))
            return false;
    }
    return true;
}

static size_t residual_width(const program *prog, const batch *work) {
    const op *first = work->op_count ? &prog->ops[work->first_op] : NULL;
    return (size_t)(first && first->in == SLOT_RESIDUAL && first->kind != OP_EMBED ? first->in_width
                                                                                   : prog->width);
}

bool cpu_run(backend *base, const batch *work, batch_result *result, error *err) {
    cpu_backend *self = (cpu_backend *)base;
    const program *prog = self->prog;
    if (!batch_check(base, prog, work, err))
        return false;
    self->lora.active = work->adapters != NULL;
    for (int i = 0, row = 0; i < work->segment_count; i++) {
        const lora_adapter *adapter = work->adapters ? work->adapters[i] : NULL;
        for (int k = 0; k < work->segments[i].rows; k++, row++) {
            self->positions[row] = work->segments[i].position + k;
            self->lora.row_adapters[row] = adapter ? (int32_t)(adapter - prog->adapters) : -1;
            self->row_segments[row] = &work->segments[i];
            self->lengths[row] = segment_length(&work->segments[i]);
        }
    }
    if (!prog->has_embedding)
        memcpy(self->slots[SLOT_RESIDUAL], work->residual,
               work->rows * residual_width(prog, work) * sizeof(float));
    pass p = {.self = self, .work = work, .rows = work->rows};
    if (!run_ops(&p, err))
        return false;
    if (!prog->has_head) {
        *result = (batch_result){.residual = self->slots[SLOT_RESIDUAL]};
        return true;
    }
    *result = (batch_result){
        .hidden = work->wants_hidden ? self->slots[prog->keeps_hidden ? SLOT_BRANCH : SLOT_NORMED] : NULL};
    if (work->sampling_params) {
        p.requests = work->make_requests ? work->make_requests(work->requests_context) : NULL;
        result->scores = self->scores;
        pool_run(self->cpu.workers, (size_t)work->output_count, sample_output, &p);
        result->sampled = self->sampled;
    }
    result->logits = self->slots[SLOT_LOGITS];
    return true;
}
