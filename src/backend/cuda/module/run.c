/* Runs one batch: launches each step's kernels, or replays the graph of an earlier batch of the same shape.
 */
#include <string.h>

#include "backend/cuda/module/state.h"

/* cuBLAS reads several times the bytes, so it wins only with more rows than these. */
enum {
    PACKED_ROWS = 64,         /* against f16 weights that were kept */
    PACKED_ROWS_UNKEPT = 128, /* against unpacking them first */
};

/* One trip through the steps. */
typedef struct pass {
    cuda_backend *self;
    batch_shape shape;
    batch_tables tables;
    const batch *tapped; /* the batch, if it has a tap */
    int rows;            /* 0 ends the pass */
    int cpu_ops;         /* of the experts on the CPU, those that have run */
    float *stream;
} pass;

void unpack_projection(cuda_backend *self, const projection *weights, half_bits *out) {
    const product *work = &weights->work;
    for (const packed_matrix *part = work->parts; part < work->parts + work->part_count; part++) {
        launch_unpack(&self->device, part, out);
        out += (size_t)part->outputs * operand_stride(part->inputs);
    }
}

static void multiply_unpacked(cuda_backend *self, const projection *weights, const product *work) {
    if (!weights->unpacked)
        unpack_projection(self, weights, self->unpacked);
    bool activates = work->end == END_ACTIVATE;
    int inputs = operand_stride(work->parts[0].inputs);
    float kept = work->end == END_ADD ? 1 : 0;
    cublasStatus_t status = cublasGemmEx(
        self->blas, CUBLAS_OP_T, CUBLAS_OP_N, weights->outputs, work->rows, inputs, &work->scale,
        weights->unpacked ? weights->unpacked : self->unpacked, CUDA_R_16F, inputs, work->operand, CUDA_R_16F,
        inputs, &kept, activates ? self->gate_and_up : work->out, activates ? CUDA_R_16F : CUDA_R_32F,
        weights->outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS)
        note(self, status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorLaunchFailure);
    if (activates) {
        launch_activate(&self->device, work, self->gate_and_up);
        return;
    }
    float *out = work->out;
    for (const packed_matrix *part = work->parts; part < work->parts + work->part_count; part++) {
        if (part->bias)
            launch_add_bias(&self->device, part->bias, part->outputs, out, work->rows, work->out_stride);
        out += part->outputs;
    }
}

static void project(pass *p, const projection *weights, const linear *parts, const half_bits *operand,
                    void *out) {
    product work = weights->work;
    work.rows = p->rows;
    work.operand = operand;
    work.out = out;
    if (p->tapped && !tap_product(p->self, p->tapped, &work, parts))
        p->rows = 0;
    else if (weights->may_unpack && p->rows > (weights->unpacked ? PACKED_ROWS : PACKED_ROWS_UNKEPT))
        multiply_unpacked(p->self, weights, &work);
    else
        launch_product(&p->self->device, &work);
}

static const half_bits *input_of(const pass *p, const op *o) {
    return o->in == SLOT_NORMED ? p->self->normed : p->self->mixed;
}

static float *output_of(const pass *p, const op *o) {
    return o->out == SLOT_STREAM ? p->stream : o->out == SLOT_QKV ? p->self->qkv : p->self->logits;
}

static void run_ffn(pass *p, const step *s) {
    const ffn_op *ffn = &s->source->ffn;
    const linear parts[] = {ffn->gate, ffn->up};
    project(p, &s->projections[0], ffn->gate.weight ? parts : parts + 1, input_of(p, s->source),
            p->self->hidden);
    if (p->rows)
        project(p, &s->projections[1], &ffn->down, p->self->hidden, output_of(p, s->source));
}

static void project_routed(pass *p, const projection *weights, const routing *routed,
                           const half_bits *operand, void *out) {
    product work = weights->work;
    work.routed = *routed;
    work.operand = operand;
    work.out = out;
    launch_product(&p->self->device, &work);
}

static void run_experts(pass *p, const step *s) {
    cuda_backend *self = p->self;
    const experts_op *e = &s->source->experts;
    project(p, &s->projections[2], &(linear){e->router, NULL}, self->normed, self->scores);
    if (!p->rows)
        return;
    routing routed = {p->rows,       s->projections[2].outputs,
                      e->used,       e->among_used,
                      self->scores,  self->routes,
                      self->sources, self->groups};
    launch_route(&self->device, &routed);
    project_routed(p, &s->projections[0], &routed, self->normed, self->hidden);
    if (p->tapped && p->tapped->tap->see_expert)
        tap_experts(self, p->tapped->tap, s, self->normed, p->rows);
    project_routed(p, &s->projections[1], &routed, self->hidden, self->expert_results);
    launch_combine(&self->device, &routed, self->expert_results, self->prog->width, p->stream);
}

/* The stream goes to the host and back. There it is one segment, whose pages no op reads. */
static void run_experts_on_cpu(pass *p) {
    static const int32_t pages[MOST_ROWS / PAGE_TOKENS];
    cuda_backend *self = p->self;
    size_t bytes = (size_t)p->rows * self->prog->width * sizeof(float);
    batch work = {
        .segments = &(segment){p->rows, 0, pages, 0},
        .segment_count = 1,
        .rows = p->rows,
        .stream = self->host_rows,
        .tap = p->tapped ? p->tapped->tap : NULL,
        .first_op = p->cpu_ops,
        .op_count = 2,
    };
    p->cpu_ops += work.op_count;
    batch_result result;
    device_copy(self, self->host_rows, p->stream, bytes);
    if (device_finish(self, NULL) && self->cpu_experts->calls->run(self->cpu_experts, &work, &result, NULL))
        device_copy(self, p->stream, result.stream, bytes);
    else
        note(self, cudaErrorUnknown);
}

static void run_norm(pass *p, const step *s) {
    cuda_backend *self = p->self;
    const program *prog = self->prog;
    bool is_wanted = p->shape.wants_hidden && prog->has_head && s->source == &prog->ops[prog->op_count - 2];
    launch_norm(&self->device, s->norm, p->stream, p->rows, prog->width, self->normed,
                is_wanted ? self->final_norm : NULL);
}

/* Enough to give every processor two blocks. */
static int splits_for(const pass *p, const attention *work) {
    if (p->self->exact)
        return EXACT_SPLITS;
    int blocks = MAX(p->shape.lone_rows, 1) * work->kv_heads;
    int splits = 2 * p->self->device.processors / blocks;
    return MAX(1, MIN(splits, MAX_SPLITS));
}

static void run_attention(pass *p, const step *s) {
    cuda_backend *self = p->self;
    attention work = s->attend;
    work.page_bytes = self->base.page_bytes;
    work.qkv = self->qkv;
    work.queries = self->queries;
    work.partials = self->partials;
    work.arrivals = self->arrivals;
    work.operand = self->mixed;
    work.rows = p->tables.rows;
    work.pages = p->tables.pages;
    work.lone_rows = p->tables.lone_rows;
    work.tiles = p->tables.tiles;
    work.row_count = p->rows;
    work.lone_count = p->shape.lone_rows;
    work.tile_count = p->shape.tiles;
    work.splits = splits_for(p, &work);
    work.independent = p->shape.independent;
    launch_attention(&self->device, &work);
}

static void run_pick(pass *p) {
    cuda_backend *self = p->self;
    if (p->shape.outputs && p->shape.outputs < p->rows) {
        launch_pick(&self->device, p->stream, p->tables.outputs, p->shape.outputs, self->prog->width,
                    self->picked);
        p->stream = self->picked;
    }
    p->rows = p->shape.outputs;
}

static void run_step(pass *p, const step *s) {
    const op *o = s->source;
    switch (o->kind) {
    case OP_EMBED:
        launch_embed(&p->self->device, s->tokens, s->positions, p->tables.rows, p->rows, o->out_width,
                     p->stream);
        break;
    case OP_NORM:
        if (!s->on_cpu)
            run_norm(p, s);
        break;
    case OP_MATMUL:
        project(p, &s->projections[0], o->matmul.parts, input_of(p, o), output_of(p, o));
        break;
    case OP_ATTENTION:
        run_attention(p, s);
        break;
    case OP_FFN:
        run_ffn(p, s);
        break;
    case OP_EXPERTS:
        if (s->on_cpu)
            run_experts_on_cpu(p);
        else
            run_experts(p, s);
        break;
    case OP_PICK:
        run_pick(p);
        break;
    }
}

static void launch_steps(cuda_backend *self, const batch_shape *shape, const batch *tapped) {
    pass p = {
        self, *shape, tables_at(self->tables, shape), tapped, .rows = shape->rows, .stream = self->stream};
    for (const device_rope *r = self->ropes; r < self->ropes + self->rope_count; r++)
        launch_turns(&self->device, r->frequencies, r->source->pairs, r->source->scale, p.tables.rows, p.rows,
                     r->turns);
    for (int i = 0; i < self->prog->op_count && p.rows; i++)
        run_step(&p, &self->steps[i]);
    if (p.rows && shape->outputs && shape->draws)
        launch_draw(&self->device, p.tables.draws, self->logits, shape->outputs, self->prog->vocabulary,
                    self->host_drawn);
}

void forget_graphs(cuda_backend *self) {
    while (self->graph_count)
        cudaGraphExecDestroy(self->graphs[--self->graph_count].graph);
}

static cudaGraphExec_t graph_for(cuda_backend *self, const batch_shape *shape) {
    for (int i = 0; i < self->graph_count; i++)
        if (memcmp(&self->graphs[i].shape, shape, sizeof *shape) == 0)
            return self->graphs[i].graph;
    if (self->graph_count == MAX_GRAPHS)
        forget_graphs(self);
    if (!note(self, cudaStreamBeginCapture(self->device.stream, cudaStreamCaptureModeThreadLocal)))
        return NULL;
    launch_steps(self, shape, NULL);
    cudaGraph_t recording = NULL;
    cudaGraphExec_t graph = NULL;
    if (note(self, cudaStreamEndCapture(self->device.stream, &recording)) &&
        note(self, cudaGraphInstantiate(&graph, recording, 0)))
        self->graphs[self->graph_count++] = (recorded_batch){*shape, graph};
    if (recording)
        cudaGraphDestroy(recording);
    return graph;
}

/* Decoding repeats a few shapes, in which every row is an output; prompts seldom repeat one. */
static bool is_worth_recording(const cuda_backend *self, const batch_shape *shape) {
    return shape->rows <= PACKED_ROWS && !shape->tiles && !self->cpu_moe &&
           (!self->prog->has_head || shape->outputs == shape->rows);
}

static void fetch_results(cuda_backend *self, const batch_shape *shape, batch_result *result) {
    size_t row_bytes = (size_t)self->prog->width * sizeof(float), outputs = (size_t)shape->outputs;
    *result = (batch_result){0};
    if (!self->prog->has_head) {
        device_copy(self, self->host_rows, self->stream, (size_t)shape->rows * row_bytes);
        result->stream = self->host_rows;
        return;
    }
    if (shape->draws) {
        result->drawn = self->host_drawn;
    } else {
        device_copy(self, self->host_logits, self->logits, outputs * self->prog->vocabulary * sizeof(float));
        result->logits = self->host_logits;
    }
    if (shape->wants_hidden) {
        device_copy(self, self->host_rows, self->final_norm, outputs * row_bytes);
        result->hidden = self->host_rows;
    }
}

bool cuda_run(backend *base, const batch *work, batch_result *result, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    batch_shape shape;
    if (self->status != cudaSuccess)
        return device_finish(self, err);
    if (!batch_check(base, self->prog, work, err) || !tables_send(self, work, &shape, err))
        return false;
    if (!self->prog->has_embedding)
        device_copy(self, self->stream, work->stream, (size_t)work->rows * self->prog->width * sizeof(float));
    if (work->tap || !is_worth_recording(self, &shape)) {
        launch_steps(self, &shape, work->tap ? work : NULL);
    } else {
        cudaGraphExec_t graph = graph_for(self, &shape);
        if (graph)
            note(self, cudaGraphLaunch(graph, self->device.stream));
    }
    fetch_results(self, &shape, result);
    return device_finish(self, err);
}
