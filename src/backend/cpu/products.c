/* The ops that multiply by weights: matmul, FFN and experts. */
#include "backend/cpu/pass.h"

#include "backend/cpu/scalar.h"

/* Whether an earlier part is made of the same tensor, so that the tap has seen its input. */
static bool repeats(const step *s, int part) {
    for (int i = 0; i < part; i++)
        if (s->stored[i] == s->stored[part])
            return true;
    return false;
}

static void show_tap(const pass *p, int first, int count, const float *input) {
    const tap *watcher = p->work->tap;
    for (int i = first; watcher && i < first + count; i++)
        if (!repeats(p->step, i))
            watcher->see(watcher->context, p->step->stored[i], input, p->rows);
}

/* Quantizes the input of the step's first `count` parts. With a norm, `normed` also receives the normed rows.
 */
static void prepare_rows(pass *p, int count, const float *in, const norm *how, float *normed) {
    cpu_backend *self = p->self;
    self->dense = (row_plan){.strips = self->dense.strips};
    row_plan_add(&self->dense, p->rows, 0);
    operand_begin(&self->input, &self->dense, p->step->parts, count);
    operand_fill(&self->cpu, &self->input, in, p->op->in_width, how, normed);
    show_tap(p, 0, count, normed);
    lora_reduce(&self->cpu, p->step->parts, p->op->kind == OP_MATMUL ? p->step->part_count : count, normed,
                p->rows, p->op->in_width);
}

static void prepare_input(pass *p, int count) {
    const op *n = p->deferred;
    float *const *slots = p->self->slots;
    p->deferred = NULL;
    prepare_rows(p, count, slots[n ? n->in : p->op->in], n ? &n->norm : NULL, slots[p->op->in]);
}

/* How many parts from `first` on can share an input, because all or none of them are rotated. */
static int count_alike(const step *s, int first) {
    int end = first + 1;
    while (end < s->part_count && !s->stored[end]->hadamard == !s->stored[first]->hadamard)
        end++;
    return end - first;
}

void pass_multiply_heads(const pass *p, int part, int heads, head_rows in, head_rows out) {
    cpu_backend *self = p->self;
    const tap *watcher = p->work->tap;
    for (int i = 0; watcher && watcher->see_expert && i < p->rows * heads; i++)
        watcher->see_expert(watcher->context, p->step->stored[part], i % heads,
                            in.values + (size_t)(i / heads) * in.width + i % heads * in.step);
    self->by_head = (row_plan){
        .strips = self->by_head.strips, .head_rows = p->rows, .in_step = in.step, .out_step = out.step};
    for (int head = 0; head < heads; head++)
        row_plan_add(&self->by_head, p->rows, head);
    operand_begin(&self->input, &self->by_head, &p->step->parts[part], 1);
    operand_fill(&self->cpu, &self->input, in.values, in.width, NULL, NULL);
    matmul_run(&self->cpu, &self->input, &p->step->parts[part], 1, out.values, out.width, false);
}

void pass_multiply_untapped(const pass *p, int rows, const float *in, const norm *how, float *out, bool add) {
    cpu_backend *self = p->self;
    const projection *part = p->step->parts;
    self->dense = (row_plan){.strips = self->dense.strips};
    row_plan_add(&self->dense, rows, 0);
    operand_begin(&self->input, &self->dense, part, 1);
    operand_fill(&self->cpu, &self->input, in, self->input.columns, how, self->spare);
    matmul_run(&self->cpu, &self->input, part, 1, out, part->weights->rows, add);
}

static void multiply_groups(const pass *p) {
    const op *o = p->op;
    const int groups = o->matmul.groups;
    float *in = p->self->slots[o->in], *out = p->self->slots[o->out];
    if (p->step->stored[0]->dims[2] == 1)
        pass_multiply_untapped(p, p->rows * groups, in, NULL, out, o->add);
    else
        pass_multiply_heads(p, 0, groups, (head_rows){in, o->in_width, o->in_width / groups},
                            (head_rows){out, o->out_width, o->out_width / groups});
}

void pass_matmul(pass *p) {
    cpu_backend *self = p->self;
    const op *o = p->op;
    if (o->matmul.groups) {
        multiply_groups(p);
        return;
    }
    float *out = self->slots[o->out] + o->matmul.column;
    prepare_input(p, count_alike(p->step, 0));
    for (int first = 0; first < p->step->part_count;) {
        const projection *parts = p->step->parts + first;
        int count = count_alike(p->step, first);
        if (first > 0) {
            operand_begin(&self->input, &self->dense, parts, count);
            operand_fill(&self->cpu, &self->input, self->slots[o->in], o->in_width, NULL, NULL);
        }
        matmul_run(&self->cpu, &self->input, parts, count, out, o->out_width, o->add);
        for (int i = 0; i < count; i++, first++)
            out += parts[i].weights->rows;
    }
}

/* Moves a shared expert's result out of the spare rows, times the row's sigmoid gate. */
static void gate_shared_expert(const pass *p, size_t row) {
    const op *o = p->op;
    float gate = sigmoid(dot(o->ffn.share, p->self->slots[o->in] + row * o->in_width, o->in_width));
    float *out = p->self->slots[o->out] + row * o->out_width;
    for (int i = 0; !o->add && i < o->out_width; i++)
        out[i] = 0;
    add_scaled(out, p->self->spare + row * o->out_width, (size_t)o->out_width, gate);
}

void pass_ffn(pass *p) {
    cpu_backend *self = p->self;
    const op *o = p->op;
    const int readers = p->step->part_count - 1;
    const projection *down = &p->step->parts[readers];
    prepare_input(p, readers);
    operand_begin(&self->hidden, &self->dense, down, 1);
    matmul_activate(&self->cpu, &self->input, p->step->parts, readers, o->ffn.function, &self->hidden,
                    p->work->tap || lora_applies(down) || self->hidden.hadamard ? self->hidden_copy : NULL);
    show_tap(p, readers, 1, self->hidden_copy);
    lora_reduce(&self->cpu, down, 1, self->hidden_copy, p->rows, self->hidden.columns);
    matmul_run(&self->cpu, &self->hidden, down, 1, o->ffn.share ? self->spare : self->slots[o->out],
               o->out_width, o->add && !o->ffn.share);
    if (o->ffn.share)
        pass_each_row(p, gate_shared_expert);
}

static void show_routes(const pass *p) {
    const cpu_backend *self = p->self;
    const tap *watcher = p->work->tap;
    const experts_op *e = &p->op->experts;
    for (int i = 0; i < p->rows * e->used; i++) {
        const route *r = &self->routes.choices[i];
        const float *input = self->slots[p->op->in] + (size_t)(i / e->used) * p->op->in_width;
        watcher->see_expert(watcher->context, e->gate, r->expert, input);
        if (e->up != e->gate)
            watcher->see_expert(watcher->context, e->up, r->expert, input);
        watcher->see_expert(watcher->context, e->down, r->expert,
                            self->hidden_copy + r->place * e->down->dims[0]);
    }
}

/* Rows are grouped by expert, so each chosen expert is read once and the others not at all. */
void pass_experts(pass *p) {
    cpu_backend *self = p->self;
    const op *o = p->op;
    const projection *router = &p->step->parts[0], *gate_and_up = router + 1, *down = router + 3;
    const row_plan *plan = &self->routes.plan;
    if (o->experts.router_norm.weight)
        prepare_rows(p, 1, self->slots[SLOT_RESIDUAL], &o->experts.router_norm, self->spare);
    else
        prepare_input(p, 1);
    matmul_run(&self->cpu, &self->input, router, 1, self->expert_outputs, router->weights->rows, false);
    routing_choose(&self->routes, self->cpu.workers, &o->experts, self->expert_outputs, p->work->tokens,
                   p->rows);
    operand_begin(&self->input, plan, gate_and_up, 2);
    operand_fill(&self->cpu, &self->input, self->slots[o->in], o->in_width, NULL, NULL);
    operand_begin(&self->hidden, plan, down, 1);
    matmul_activate(&self->cpu, &self->input, gate_and_up, 2, o->experts.function, &self->hidden,
                    p->work->tap || self->hidden.hadamard ? self->hidden_copy : NULL);
    if (p->work->tap && p->work->tap->see_expert)
        show_routes(p);
    matmul_run(&self->cpu, &self->hidden, down, 1, self->expert_outputs, o->out_width, false);
    routing_combine(&self->routes, self->cpu.workers, &o->experts, self->expert_outputs, self->slots[o->out],
                    p->rows, o->add);
}
