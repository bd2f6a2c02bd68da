/* Runs a batch in two halves. The first launches each step's kernels, or replays the graph of an earlier
 * batch of the same shape. The second samples and fetches the results, and is put off until the next batch
 * comes or they are asked for, so that the host makes the batch's requests while the first runs. */
#include <string.h>

#include "backend/cuda/module/pass.h"

enum {
    MOST_RECORDED_ROWS = 256, /* a larger batch takes far longer than its launches */
    RECENT_BATCHES = 16,
};

static void forget_graph(recorded_batch *known) {
    if (known->graph)
        cudaGraphExecDestroy(known->graph);
    *known = (recorded_batch){0};
}

/* The host takes part in an offloaded layer, and looks up the rows of n-grams by their tokens. */
void load_queue(cuda_backend *self) {
    bool needs_host = self->offload;
    for (const op *o = self->prog->ops; o < self->prog->ops + self->prog->op_count; o++)
        needs_host = needs_host || (o->kind == OP_EMBED && o->embed.ngrams);
    self->base.depth = needs_host ? 1 : OVERLAP_DEPTH;
    self->queue.spare_tables = host_buffer(self, self->table_capacity);
    note(self, cudaEventCreateWithFlags(&self->queue.fetched, cudaEventDisableTiming));
}

void unload_queue(cuda_backend *self) {
    if (self->queue.fetched)
        cudaEventDestroy(self->queue.fetched);
    while (self->graph_count)
        forget_graph(&self->graphs[--self->graph_count]);
}

/* NULL if it is in host memory. */
static packed_matrix *output_matrix(cuda_backend *self) {
    step *s = self->steps + self->prog->op_count - 1;
    while (s->source->kind != OP_MATMUL)
        s--;
    return s->offloaded ? NULL : &s->projections[PROJECT_IN].work.parts[0];
}

static void launch_batch(cuda_backend *self, const batch *work, const batch_shape *shape) {
    if (work->carries_tokens)
        launch_carry(&self->device, self->host_sampled, tables_at(self->tables, shape).rows, shape->rows);
    /* The matrix's tiles start with those of its first outputs, so fewer outputs make a shorter product. */
    packed_matrix *head = work->short_vocabulary ? output_matrix(self) : NULL;
    if (head)
        head->outputs = work->short_vocabulary;
    launch_steps(self, work, shape);
    if (head)
        head->outputs = self->prog->vocabulary;
}

static cudaGraphExec_t record_graph(cuda_backend *self, const batch *work, const batch_shape *shape) {
    if (!note(self, cudaStreamBeginCapture(self->device.stream, cudaStreamCaptureModeThreadLocal)))
        return NULL;
    self->recording = true;
    launch_batch(self, work, shape);
    self->recording = false;
    cudaGraph_t recording = NULL;
    cudaGraphExec_t graph = NULL;
    if (note(self, cudaStreamEndCapture(self->device.stream, &recording)))
        note(self, cudaGraphInstantiate(&graph, recording, 0));
    if (recording)
        cudaGraphDestroy(recording);
    return graph;
}

/* Recording takes about as long as a step, and most shapes are rare. So a shape gets NULL until it comes
 * again: within a few batches, unless it has just a row for each sequence. A new shape takes the place of the
 * one that was used least recently. */
static cudaGraphExec_t graph_for(cuda_backend *self, const batch *work, const batch_shape *shape) {
    recorded_batch *stalest = self->graphs;
    for (recorded_batch *known = self->graphs; known < self->graphs + self->graph_count; known++) {
        if (known->carries_tokens == work->carries_tokens &&
            known->short_vocabulary == work->short_vocabulary &&
            memcmp(&known->shape, shape, sizeof *shape) == 0) {
            if (!known->graph &&
                (shape->rows == shape->segments || self->batches - known->used <= RECENT_BATCHES))
                known->graph = record_graph(self, work, shape);
            known->used = self->batches;
            return known->graph;
        }
        stalest = known->used < stalest->used ? known : stalest;
    }
    recorded_batch *place = self->graph_count < MAX_GRAPHS ? &self->graphs[self->graph_count++] : stalest;
    forget_graph(place);
    *place = (recorded_batch){*shape, work->carries_tokens, work->short_vocabulary, .used = self->batches};
    return NULL;
}

static bool may_record(const cuda_backend *self, const batch *work) {
    return work->rows <= MOST_RECORDED_ROWS && !work->tap && !work->op_count && !self->prog->bidirectional;
}

static const float *fetch_rows(cuda_backend *self, slot from, int rows, int width) {
    device_copy(self, self->host_rows, self->values[from], (size_t)rows * width * sizeof(float));
    return self->host_rows;
}

static void fetch_results(cuda_backend *self, const batch *work, const batch_shape *shape,
                          batch_result *result) {
    const program *prog = self->prog;
    *result = (batch_result){0};
    if (!prog->has_head) {
        int width = work->op_count ? prog->ops[work->first_op + work->op_count - 1].out_width : prog->width;
        result->residual = fetch_rows(self, SLOT_RESIDUAL, work->rows, width);
        return;
    }
    if (work->sampling_params) {
        sample_outputs(self, work, shape, result);
    } else {
        device_copy(self, self->host_logits, self->values[SLOT_LOGITS],
                    (size_t)work->output_count * prog->vocabulary * sizeof(float));
        result->logits = self->host_logits;
    }
    if (work->wants_hidden)
        result->hidden = prog->keeps_hidden ? fetch_rows(self, SLOT_BRANCH, work->rows, prog->width)
                                            : fetch_rows(self, SLOT_NORMED, work->output_count, prog->width);
}

static void send_residual(cuda_backend *self, const batch *work) {
    const op *first = &self->prog->ops[work->first_op];
    int width = work->op_count && first->in == SLOT_RESIDUAL ? first->in_width : self->prog->width;
    device_copy(self, self->values[SLOT_RESIDUAL], work->residual,
                (size_t)work->rows * width * sizeof(float));
}

static void launch_second_half(cuda_backend *self) {
    batch_queue *queue = &self->queue;
    fetch_results(self, &queue->newest, &queue->shape, &queue->result);
    note(self, cudaEventRecord(queue->fetched, self->device.stream));
    if (self->offload)
        offload_end(self);
}

bool cuda_submit(backend *base, const batch *work, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    batch_queue *queue = &self->queue;
    if (self->status != cudaSuccess)
        return device_finish(self, err);
    if (!batch_check(base, self->prog, work, err))
        return false;
    if (queue->in_flight)
        launch_second_half(self);
    /* The batch before may not have read its tables yet. */
    uint8_t *tables = queue->spare_tables;
    queue->spare_tables = self->host_tables;
    self->host_tables = tables;
    const batch_shape *shape = &queue->shape;
    if (!tables_send(self, work, &queue->shape, err))
        return false;
    if (!self->prog->has_embedding)
        send_residual(self, work);
    queue->newest = *work;
    queue->in_flight++;
    self->batches++;
    bool repeats = !self->offload || offload_begin(self, work, shape);
    cudaGraphExec_t graph = repeats && may_record(self, work) ? graph_for(self, work, shape) : NULL;
    if (graph && self->offload)
        offload_submit_all(self);
    if (graph)
        note(self, cudaGraphLaunch(graph, self->device.stream));
    else
        launch_batch(self, work, shape);
    return true;
}

bool cuda_collect(backend *base, batch_result *result, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    batch_queue *queue = &self->queue;
    if (queue->in_flight-- == 1)
        launch_second_half(self);
    *result = queue->result;
    return (note(self, cudaGetLastError()) && note(self, cudaEventSynchronize(queue->fetched))) ||
           device_finish(self, err);
}

bool cuda_run(backend *base, const batch *work, batch_result *result, error *err) {
    return cuda_submit(base, work, err) && cuda_collect(base, result, err);
}
