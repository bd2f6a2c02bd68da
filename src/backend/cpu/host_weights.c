/* The CPU's side of offloading: a CPU backend that holds only the offloaded ops, and runs one at a time. */
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/pack.h"
#include "backend/cpu/pass.h"
#include "base/system.h"

enum {
    MOST_ROWS = 1024, /* past these, every bus is faster than the CPU */
    TIMED_ROWS = 32,
    TIMED_OPS = 6,
};

typedef struct cpu_host {
    host_weights base;
    program prog; /* the GPU's, with an op that does nothing in place of each that is not offloaded */
    cpu_backend *cpu;
    band_code *codes[TYPE_LIMIT];
} cpu_host;

/* An expert op's router runs on the GPU. */
static int first_part(const op *o) {
    return o->kind == OP_EXPERTS;
}

static void group_rows(cpu_backend *cpu, const experts_op *spec, const host_job *job) {
    for (int i = 0; i < job->rows * spec->used; i++) {
        host_route r = job->routes[i];
        cpu->routes.choices[i] = (route){job->places[r.expert] < 0 ? r.expert : ROUTE_ELSEWHERE, 0, r.weight};
    }
    routing_group(&cpu->routes, spec, job->rows);
}

static void multiply_experts(cpu_backend *cpu, const host_job *job) {
    const op *o = &cpu->prog->ops[job->op];
    const projection *gate_and_up = cpu->steps[job->op].parts + first_part(o), *down = gate_and_up + 2;
    row_plan *plan = &cpu->routes.plan;
    group_rows(cpu, &o->experts, job);
    operand_begin(&cpu->input, plan, gate_and_up, 2);
    operand_fill(&cpu->cpu, &cpu->input, job->in, o->in_width, NULL, NULL);
    if (plan->rows) {
        operand_begin(&cpu->hidden, plan, down, 1);
        matmul_activate(&cpu->cpu, &cpu->input, gate_and_up, 2, o->experts.function, &cpu->hidden,
                        cpu->hidden.hadamard ? cpu->hidden_copy : NULL);
        matmul_run(&cpu->cpu, &cpu->hidden, down, 1, cpu->expert_outputs, o->out_width, false);
    }
    routing_combine(&cpu->routes, cpu->cpu.workers, &o->experts, cpu->expert_outputs, job->out, job->rows,
                    false);
}

/* Runs the op as a batch would, with the job's rows in the place of two slots. */
static void multiply_dense(cpu_backend *cpu, const host_job *job) {
    op o = cpu->prog->ops[job->op];
    o.in = SLOT_NORMED, o.out = SLOT_BRANCH, o.add = false;
    if (o.kind == OP_MATMUL)
        o.matmul.column = 0;
    float *own_in = cpu->slots[o.in], *own_out = cpu->slots[o.out];
    cpu->slots[o.in] = (float *)job->in, cpu->slots[o.out] = job->out;
    cpu->lora.active = job->adapters != NULL;
    if (job->adapters)
        memcpy(cpu->lora.row_adapters, job->adapters, (size_t)job->rows * sizeof *job->adapters);
    pass p = {.self = cpu, .work = &(batch){0}, .op = &o, .step = &cpu->steps[job->op], .rows = job->rows};
    (o.kind == OP_MATMUL ? pass_matmul : pass_ffn)(&p);
    cpu->slots[o.in] = own_in, cpu->slots[o.out] = own_out;
}

static void multiply(host_weights *base, const host_job *job) {
    cpu_backend *cpu = ((cpu_host *)base)->cpu;
    (cpu->prog->ops[job->op].kind == OP_EXPERTS ? multiply_experts : multiply_dense)(cpu, job);
}

static host_matrix matrix_of(const host_weights *base, int index, int part, int expert) {
    const cpu_host *self = (const cpu_host *)base;
    const step *s = &self->cpu->steps[index];
    const matrix *m = s->parts[first_part(&self->prog.ops[index]) + part].weights + expert;
    const tensor *t = m->source;
    if (m->packed && self->codes[t->type])
        return (host_matrix){m->packed, self->codes[t->type], t->type, m->band_bytes / BAND};
    return (host_matrix){t->data, NULL, t->type, type_row_bytes(t->type, t->dims[0])};
}

static void destroy(host_weights *base) {
    cpu_host *self = (cpu_host *)base;
    backend_destroy(self->cpu ? &self->cpu->base : NULL);
    for (int type = 0; type < TYPE_LIMIT; type++)
        free(self->codes[type]);
    free(self->prog.ops);
    free(self);
}

/* Bytes of weights a second, with every row sent to the same experts. */
static double time_op(cpu_host *self, int index, int rows) {
    const op *o = &self->prog.ops[index];
    const step *s = &self->cpu->steps[index];
    int used = o->kind == OP_EXPERTS ? o->experts.used : 1;
    host_route routes[TIMED_ROWS * EXPERTS_MAX_USED] = {0};
    int32_t places[EXPERTS_MAX_USED];
    memset(places, -1, sizeof places);
    for (int i = 0; i < rows * used; i++)
        routes[i] = (host_route){i % used, 1};
    double bytes = 0, start = system_seconds();
    float *const *slots = self->cpu->slots;
    multiply(&self->base,
             &(host_job){index, rows, slots[SLOT_NORMED], slots[SLOT_BRANCH], routes, places, NULL});
    for (int i = first_part(o); i < s->part_count; i++)
        bytes += (double)s->parts[i].weights->source->size * used;
    return bytes / MAX(system_seconds() - start, 1e-7);
}

/* The best of several ops, since noise only slows one down. Each is read once before it is in any cache. */
static void measure_rates(cpu_host *self) {
    offload_rates *rates = &self->base.rates;
    int rows = MIN(TIMED_ROWS, self->base.max_rows);
    for (int i = 0, timed = 0; i < self->prog.op_count && timed < TIMED_OPS; i++) {
        if (!self->cpu->steps[i].part_count)
            continue;
        double read = time_op(self, i, 1), multiplied = time_op(self, i, rows) * rows;
        rates->read = MAX(rates->read, read);
        rates->multiply = MAX(rates->multiply, multiplied);
        timed++;
    }
}

static bool load(cpu_host *self, const program *whole, const bool *offloaded, const backend_options *options,
                 error *err) {
    program *prog = &self->prog;
    *prog = (program){.ops = calloc((size_t)whole->op_count, sizeof(op)),
                      .op_count = whole->op_count,
                      .width = whole->width,
                      .adapters = whole->adapters,
                      .adapter_count = whole->adapter_count};
    if (!prog->ops)
        return fail_memory(err);
    for (int i = 0; i < whole->op_count; i++) {
        const op *o = &whole->ops[i];
        prog->ops[i] = offloaded[i] ? *o : (op){.kind = OP_SCALE, .scale.factor = 1};
        prog->slot_widths[SLOT_NORMED] = MAX(prog->slot_widths[SLOT_NORMED], prog->ops[i].in_width);
        prog->slot_widths[SLOT_BRANCH] = MAX(prog->slot_widths[SLOT_BRANCH], prog->ops[i].out_width);
    }
    backend_options own = {.threads = options->threads,
                           .context = PAGE_TOKENS,
                           .cache_tokens = PAGE_TOKENS,
                           .max_rows = options->max_rows ? MIN(options->max_rows, MOST_ROWS) : MOST_ROWS,
                           .weight_memory = options->weight_memory};
    self->cpu = (cpu_backend *)cpu_backend_create(prog, &own, err);
    return self->cpu != NULL;
}

host_weights *cpu_host_weights_create(const program *prog, const bool *offloaded,
                                      const backend_options *options, error *err) {
    cpu_host *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    if (!load(self, prog, offloaded, options, err)) {
        destroy(&self->base);
        return NULL;
    }
    const cpu_backend *cpu = self->cpu;
    bool tried[TYPE_LIMIT] = {0};
    for (const matrix *m = cpu->matrices; m < cpu->matrices + cpu->matrix_count; m++) {
        tensor_type type = m->source->type;
        if (m->packed && !tried[type])
            self->codes[type] = band_code_create(type, cpu->cpu.tier);
        tried[type] = tried[type] || m->packed;
    }
    self->base = (host_weights){.multiply = multiply,
                                .matrix = matrix_of,
                                .destroy = destroy,
                                .memory = cpu->weights,
                                .memory_bytes = cpu->packed_bytes,
                                .weight_bytes = cpu->base.weight_bytes,
                                .max_rows = cpu->base.max_rows,
                                .threads = pool_size(cpu->cpu.workers)};
    measure_rates(self);
    return &self->base;
}
