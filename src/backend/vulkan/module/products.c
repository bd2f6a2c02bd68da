/* The steps that multiply: which shader takes a product, and how its work is divided. */
#include "backend/vulkan/module/state.h"

enum {
    LEAST_PANEL_ROWS = 32,
    PLAIN_PANEL_ROWS = 64,
    MOST_PANEL_ROWS = 128,
    PANEL_LINE_BYTES = 2 * 80, /* of shared memory, for each of a panel's outputs and rows */
    LEAST_SPLIT_GROUPS = 8,
    VECTOR_GROUPS = 2, /* that a thread takes at least, to be worth its share of the final sum */
};

_Static_assert(sizeof(product_job) <= PUSH_BYTES, "a job is push constants");

void load_matrices(vulkan_backend *self, step *s) {
    const op *o = s->source;
    const experts_op *e = &o->experts;
    linear parts[MATMUL_MAX_PARTS];
    int count = 0;
    if (o->kind == OP_MATMUL) {
        count = o->matmul.part_count;
        memcpy(parts, o->matmul.parts, sizeof parts);
    } else {
        bool routed = o->kind == OP_EXPERTS;
        parts[0] = routed ? (linear){e->gate, e->gate_bias} : o->ffn.gate;
        count = parts[0].weight != NULL;
        parts[count++] = routed ? (linear){e->up, e->up_bias} : o->ffn.up;
        parts[count++] = routed ? (linear){e->down, e->down_bias} : o->ffn.down;
    }
    bool is_fused = o->kind != OP_MATMUL && count == 3 && parts[0].weight == parts[1].weight;
    s->matrices.count = count;
    for (int i = 0; i < count; i++) {
        matrix *m = &s->matrices.parts[i];
        *m = describe_matrix(self, parts[i], is_fused && i == 1, is_fused && i < 2 ? 2 : 1);
        if (i && o->kind == OP_MATMUL && parts[i].weight == parts[i - 1].weight)
            m->weights = m[-1].weights;
        else if (!s->is_offloaded)
            load_weights(self, m);
    }
}

static bool has_mixed_gate(const matrix_set *mlp) {
    return mlp->count == 3 && mlp->parts[0].source->type != mlp->parts[1].source->type;
}

static size_t partial_row_bytes(int outputs) {
    return sizeof(float) * (size_t)ROUND_UP(outputs, GROUP_VALUES);
}

void load_product_buffers(vulkan_backend *self) {
    size_t hidden = 0,
           partial_sums = (size_t)BUSY_WORKGROUPS * MOST_PANEL_ROWS * partial_row_bytes(PANEL_OUTPUTS);
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const op *o = s->source;
        if (o->kind != OP_FFN && o->kind != OP_EXPERTS && !is_latent(o))
            continue;
        size_t rows = (size_t)self->base.max_rows * routes_a_row(o);
        int width = MAX(s->matrices.parts[0].outputs, is_latent(o) ? s->matrices.parts[0].inputs : 0);
        hidden = MAX(hidden, rows * operand_row_bytes(width));
        partial_sums =
            MAX(partial_sums, has_mixed_gate(&s->matrices) ? 2 * rows * partial_row_bytes(width) : 0);
    }
    self->hidden = device_buffer(&self->queue, hidden);
    self->partial_sums = device_buffer(&self->queue, partial_sums);
}

int panel_rows_for(const vulkan_backend *self, int rows) {
    const vulkan_device *on = self->queue.on;
    bool takes_most = on->matrices.lanes >= 32 && on->properties.limits.maxComputeSharedMemorySize >=
                                                      (PANEL_OUTPUTS + MOST_PANEL_ROWS) * PANEL_LINE_BYTES;
    int most = takes_most ? MOST_PANEL_ROWS : PLAIN_PANEL_ROWS, size = LEAST_PANEL_ROWS;
    while (size < MIN(rows, most))
        size *= 2;
    return size;
}

static kernel kernel_for(shader code, const matrix *m, int first, int second) {
    return (kernel){
        code,
        {m->source->type, m->cut.values / GROUP_VALUES, m->cut.body_bytes, m->cut.head_bytes, first, second}};
}

/* Under --exact one pipeline takes any number of rows, so that their bits cannot depend on it. */
static void multiply_vectors(const pass *p, const matrix *m, row_source from, product_job job) {
    int subgroup = p->queue->on->subgroup_size,
        threads = MIN(MAX(subgroup, GROUP_VALUES), MOST_VECTOR_THREADS);
    while (threads * VECTOR_GROUPS * GROUP_VALUES < m->inputs &&
           threads < MIN(4 * subgroup, MOST_VECTOR_THREADS))
        threads *= 2;
    int rows = !from.used && (job.rows > 1 || p->self->exact) ? VECTOR_ROWS : 1,
        quads = CEIL_DIV(m->outputs, 4);
    int layers = CEIL_DIV(quads, MOST_WORKGROUPS);
    DISPATCH(p->queue, kernel_for(SHADER_VECTORS, m, threads, rows),
             ((grid){CEIL_DIV(job.rows, rows), CEIL_DIV(quads, layers), layers}), job);
}

static bool takes_panels(const pass *p, row_source from) {
    return from.used ? from.list_rows != 0 : p->rows > FEW_ROWS && !p->self->exact;
}

static grid panel_grid(const pass *p, row_source from, const product_job *job) {
    int across = from.used ? from.list_count : CEIL_DIV(job->rows, panel_rows_for(p->self, job->rows));
    return (grid){across, CEIL_DIV(job->outputs, job->weights[1] ? PANEL_OUTPUTS / 2 : PANEL_OUTPUTS), 1};
}

static void dispatch_product(pass *p, const matrix *m, row_source from, product_job job, int splits) {
    job.codebook = m->codebook;
    job.heads_at = (int)(uint32_t)matrix_heads_at(m);
    expect_work(p, (double)job.rows * m->inputs * m->outputs * (job.weights[1] ? 2 : 1));
    if (!takes_panels(p, from)) {
        multiply_vectors(p, m, from, job);
        return;
    }
    grid size = panel_grid(p, from, &job);
    size.z = splits;
    job.routes = from.used ? p->self->lists : 0;
    shader code = p->queue->on->matrices.m ? SHADER_COOPERATIVE_PANELS : SHADER_PANELS;
    DISPATCH(p->queue, kernel_for(code, m, from.used ? from.list_rows : panel_rows_for(p->self, job.rows), 0),
             size, job);
}

/* Few panels divide their inputs too. Short ones mostly wait for memory, so it takes more of them to fill a
 * GPU. */
static int splits_for(const pass *p, row_source from, const product_job *job) {
    if (from.used || !takes_panels(p, from))
        return 1;
    grid size = panel_grid(p, from, job);
    int busy = BUSY_WORKGROUPS * MOST_PANEL_ROWS / panel_rows_for(p->self, job->rows);
    return MAX(MIN(busy / (size.x * size.y), job->inputs / GROUP_VALUES / LEAST_SPLIT_GROUPS), 1);
}

/* `job` has the operand and what becomes of the sums. Two matrices are a gate and up. `beside` says that no
 * command since the last barrier writes what this reads or writes. */
static void multiply(pass *p, const matrix *m, int count, row_source from, product_job job, bool beside) {
    for (int i = 0; i < count; i++) {
        job.weights[i] = m[i].weights;
        job.biases[i] = m[i].bias;
        job.scales[i] = m[i].scales;
    }
    job.inputs = m->inputs;
    job.outputs = m->outputs;
    job.rows = p->rows * MAX(from.used, 1);
    job.routes = from.used ? p->self->routes : 0;
    job.places = from.places;
    bool is_mixed = count == 2 && m[0].source->type != m[1].source->type;
    int splits = is_mixed ? 1 : splits_for(p, from, &job);
    if (!is_mixed && splits == 1) {
        if (beside)
            queue_beside(p->queue);
        dispatch_product(p, m, from, job, 1);
        return;
    }
    product_job part = job;
    part.end = END_PARTIAL;
    part.to = p->self->partial_sums;
    for (int i = 0; i < (is_mixed ? 2 : 1); i++, part.to += job.rows * partial_row_bytes(job.outputs)) {
        part.weights[0] = m[i].weights;
        part.weights[1] = is_mixed ? 0 : job.weights[1];
        dispatch_product(p, &m[i], from, part, splits);
    }
    job.operand = p->self->partial_sums;
    job.inputs = splits;
    DISPATCH(p->queue, (kernel){.code = SHADER_FINISH},
             ((grid){CEIL_DIV(job.outputs, 4 * ROW_THREADS), job.rows, 1}), job);
}

static product_job plain_job(address operand, address to, int to_stride, bool adds) {
    return (product_job){.operand = operand,
                         .to = to,
                         .to_stride = to_stride,
                         .routes_a_row = 1,
                         .factor = 1,
                         .end = adds ? END_ADD : END_STORE};
}

void project(pass *p, const matrix *m, row_source rows, address operand, address to) {
    multiply(p, m, 1, rows, plain_job(operand, to, m->outputs, false), false);
}

void run_matmul(pass *p, const step *s, const matrix_set *weights) {
    const op *o = s->source;
    product_job job = plain_job(take_operand(p, o), p->values[o->out] + o->matmul.column * sizeof(float),
                                o->out_width, o->add);
    tap_product(p, weights->parts, weights->count, job.operand, 1);
    for (int i = 0; i < weights->count; i++) {
        multiply(p, &weights->parts[i], 1, (row_source){0}, job, i > 0);
        job.to += (size_t)weights->parts[i].outputs * sizeof(float);
    }
}

void run_mlp(pass *p, const step *s, const matrix_set *weights, row_source rows, address to, bool adds) {
    const op *o = s->source;
    const matrix *down = &weights->parts[weights->count - 1];
    product_job in =
        plain_job(take_operand(p, o), p->self->hidden, ROUND_UP(down->inputs, GROUP_VALUES), false);
    in.routes_a_row = MAX(rows.used, 1);
    in.end = END_ACTIVATE;
    in.function = rows.used ? o->experts.function : o->ffn.function;
    if (!rows.used)
        tap_product(p, weights->parts, weights->count - 1, in.operand, 1);
    multiply(p, weights->parts, weights->count - 1, rows, in, false);
    product_job out = plain_job(p->self->hidden, to, o->out_width, adds);
    out.factor = HIDDEN_SCALE;
    if (!rows.used)
        tap_product(p, down, 1, out.operand, out.factor);
    multiply(p, down, 1, rows, out, false);
}
