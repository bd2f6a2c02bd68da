/* Launches each step's kernels. */
#include <limits.h>
#include <string.h>

#include "backend/cuda/module/pass.h"

static input_embed_rows input_embeds_at(const cuda_backend *self, int index) {
    const program *prog = self->prog;
    if (!prog->input_embed_count)
        return (input_embed_rows){0};
    return (input_embed_rows){self->input_embeds + (size_t)index * prog->width,
                              prog->input_embed_count * prog->width};
}

static void run_embed(const pass *p, const step *s) {
    const op *o = s->source;
    embedding tables = s->embed;
    if (o->out == SLOT_RESIDUAL)
        tables.input_embeds = input_embeds_at(p->self, 0);
    if (s->table_rotation.block)
        embed_rotated(p, s, tables);
    else
        launch_embed(&p->self->device, &tables, p->tables.rows, p->rows, o->out_width, p->values[o->out]);
}

norm_job norm_job_of(const pass *p, const step *s) {
    const op *o = s->source;
    bool makes_operand = s->read_as_operand && o->norm.group % TILE_INPUTS == 0;
    return (norm_job){
        .how = s->norm,
        .in = p->values[o->in],
        .width = o->norm.group ? o->norm.group : o->in_width,
        .operand = makes_operand ? p->self->operands[o->out] : NULL,
        .out = s->read_as_values || !makes_operand ? p->values[o->out] : NULL,
        .adds = o->add,
    };
}

const step *take_norm(pass *p, slot in, int group) {
    const op *o = p->next < p->end ? p->next->source : NULL;
    bool fits = o && o->kind == OP_NORM && o->in == in && o->norm.group == group &&
                o->norm.weight_spans_groups == (group != 0);
    return fits ? p->next++ : NULL;
}

static bool is_grouped(const op *o) {
    return o->kind == OP_MATMUL && o->matmul.groups;
}

/* Returns whether it makes the operand. */
static bool run_norm(pass *p, const step *s) {
    const op *o = s->source, *next = p->next < p->end ? p->next->source : NULL;
    norm_job job = norm_job_of(p, s);
    int runs = o->in_width / job.width;
    if (o->norm.weight_spans_groups)
        launch_write_streams(&p->self->device, &(stream_rows){NULL, p->rows, runs, job.width},
                             &(stream_write){0}, &job);
    else if (!job.out && runs == 1 && next && reads_operand(next) && next->in == o->out && !is_grouped(next))
        p->deferred = job;
    else
        launch_norm(&p->self->device, &job, p->rows * runs);
    return job.operand != NULL;
}

static bool may_join(const pass *p, const step *s) {
    const op *o = s->source;
    return o->kind == OP_MATMUL && !is_grouped(o) && !o->add && o->out != o->in && !s->offloaded &&
           !s->projections[PROJECT_IN].rotation.block && !p->self->prog->adapter_count && !p->tap;
}

/* With one row, a result can lie anywhere in memory, as a far column. So the matmuls that follow with the
 * same input join this one's launch. */
static void run_joined(pass *p, const step *s) {
    const op *o = s->source;
    projection all = s->projections[PROJECT_IN];
    float *out = p->values[o->out];
    for (const step *next; (next = p->next) < p->end && may_join(p, next) && next->source->in == o->in;
         p->next++) {
        const product *more = &next->projections[PROJECT_IN].work;
        intptr_t bytes = (intptr_t)p->values[next->source->out] - (intptr_t)out;
        if (all.work.part_count + more->part_count > MATMUL_MAX_PARTS || bytes < INT_MIN || bytes > INT_MAX)
            break;
        for (int i = 0; i < more->part_count; i++) {
            packed_matrix *part = &all.work.parts[all.work.part_count++];
            *part = more->parts[i];
            part->column +=
                (int)(bytes / (intptr_t)sizeof(float)) + next->source->matmul.column - o->matmul.column;
        }
        p->has_operand[next->source->out] = false;
    }
    project(p, &all, take_input(p, o), out + o->matmul.column);
}

static void run_columns(pass *p, const step *s) {
    if (p->rows == 1 && may_join(p, s)) {
        run_joined(p, s);
        return;
    }
    float **out = &p->values[s->source->out];
    *out += s->source->matmul.column;
    (s->offloaded ? run_offloaded : run_matmul)(p, s);
    *out -= s->source->matmul.column;
}

static void pick_slot(pass *p, slot which, int width) {
    float *picked = p->self->picked[which];
    if (!picked)
        return;
    launch_pick(&p->self->device, p->values[which], p->tables.outputs, p->shape.outputs, width, picked);
    p->values[which] = picked;
}

static void run_pick(pass *p) {
    const program *prog = p->self->prog;
    if (p->shape.outputs && p->shape.outputs < p->rows) {
        pick_slot(p, SLOT_RESIDUAL, prog->width);
        pick_slot(p, SLOT_SIDE, prog->slot_widths[SLOT_SIDE]);
    }
    p->rows = p->shape.outputs;
}

static void run_step(pass *p, const step *s) {
    const gpu *on = &p->self->device;
    const op *o = s->source;
    float *out = p->values[o->out];
    bool makes_operand = writes_operand(o);
    switch (o->kind) {
    case OP_EMBED:
        if (o->embed.ngrams) {
            run_ngram_lookup(p, s);
            return;
        }
        run_embed(p, s);
        break;
    case OP_NORM:
        makes_operand = run_norm(p, s);
        break;
    case OP_MATMUL:
        if (is_grouped(o)) {
            run_grouped(p, s);
            return;
        }
        run_columns(p, s);
        break;
    case OP_ATTENTION:
        (is_multi_query(o) ? run_mqa : run_attention)(p, s);
        break;
    case OP_FFN:
        (s->offloaded ? run_offloaded : run_ffn)(p, s);
        break;
    case OP_EXPERTS:
        (s->offloaded ? run_offloaded : run_experts)(p, s);
        break;
    case OP_DELTA:
        run_delta(p, s);
        break;
    case OP_GATE:
        if (o->gate.form != GATE_BY_SIDE) {
            run_streams(p, s);
            return;
        }
        launch_gate(on, o->gate.function, p->values[SLOT_SIDE] + o->gate.column,
                    p->self->prog->slot_widths[SLOT_SIDE], out, p->rows, o->out_width);
        break;
    case OP_SCALE:
        launch_scale(on, o->scale.factor, o->scale.cap, out, p->rows, o->out_width);
        break;
    case OP_INJECT:
        if (p->self->prog->input_embed_count)
            launch_inject(on, input_embeds_at(p->self, o->inject.index), p->tables.rows, p->rows,
                          o->out_width, out);
        break;
    case OP_PICK:
        run_pick(p);
        break;
    }
    p->has_operand[o->out] = makes_operand;
}

void launch_steps(cuda_backend *self, const batch *work, const batch_shape *shape) {
    pass p = {self, *shape, tables_at(self->tables, shape), work->tap, .rows = shape->rows};
    p.next = self->steps + (work->op_count ? work->first_op : 0);
    p.end = p.next + (work->op_count ? work->op_count : self->prog->op_count);
    memcpy(p.values, self->values, sizeof p.values);
    for (const device_rope *r = self->ropes; r < self->ropes + self->rope_count; r++)
        launch_rope_table(&self->device, &r->rule, p.tables.rows, p.rows, r->rope_table);
    while (p.next < p.end && p.rows)
        run_step(&p, p.next++);
}
