/* Runs one batch: launches each step's kernels, or replays the graph of an earlier batch of the same shape.
 */
#include <string.h>

#include "backend/cuda/module/pass.h"

void forget_graphs(cuda_backend *self) {
    while (self->graph_count)
        cudaGraphExecDestroy(self->graphs[--self->graph_count].graph);
}

static cudaGraphExec_t graph_for(cuda_backend *self, const batch *work, const batch_shape *shape) {
    for (int i = 0; i < self->graph_count; i++)
        if (memcmp(&self->graphs[i].shape, shape, sizeof *shape) == 0)
            return self->graphs[i].graph;
    if (self->graph_count == MAX_GRAPHS)
        forget_graphs(self);
    if (!note(self, cudaStreamBeginCapture(self->device.stream, cudaStreamCaptureModeThreadLocal)))
        return NULL;
    self->recording = true;
    launch_steps(self, work, shape);
    self->recording = false;
    cudaGraph_t recording = NULL;
    cudaGraphExec_t graph = NULL;
    if (note(self, cudaStreamEndCapture(self->device.stream, &recording)) &&
        note(self, cudaGraphInstantiate(&graph, recording, 0)))
        self->graphs[self->graph_count++] = (recorded_batch){*shape, graph};
    if (recording)
        cudaGraphDestroy(recording);
    return graph;
}

static bool is_worth_recording(const cuda_backend *self, const batch *work, const batch_shape *shape) {
    return shape->rows <= PACKED_ROWS && shape_repeats(self->prog, work, shape);
}

static const float *fetch_rows(cuda_backend *self, slot from, int rows, int width) {
    device_copy(self, self->host_rows, self->values[from], (size_t)rows * width * sizeof(float));
    return self->host_rows;
}

static void fetch_results(cuda_backend *self, const batch *work, batch_result *result) {
    const program *prog = self->prog;
    *result = (batch_result){0};
    if (!prog->has_head) {
        int width = work->op_count ? prog->ops[work->first_op + work->op_count - 1].out_width : prog->width;
        result->residual = fetch_rows(self, SLOT_RESIDUAL, work->rows, width);
        return;
    }
    if (work->sampling_params) {
        result->sampled = self->host_sampled;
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

bool cuda_run(backend *base, const batch *work, batch_result *result, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    batch_shape shape;
    if (self->status != cudaSuccess)
        return device_finish(self, err);
    if (!batch_check(base, self->prog, work, err) || !tables_send(self, work, &shape, err))
        return false;
    if (!self->prog->has_embedding)
        send_residual(self, work);
    bool repeats = !self->offload || offload_begin(self, work, &shape);
    if (!repeats || !is_worth_recording(self, work, &shape)) {
        launch_steps(self, work, &shape);
    } else {
        cudaGraphExec_t graph = graph_for(self, work, &shape);
        if (graph && self->offload)
            offload_submit_all(self);
        if (graph)
            note(self, cudaGraphLaunch(graph, self->device.stream));
    }
    fetch_results(self, work, result);
    if (work->make_requests)
        sample_requests(self, work, &shape, result);
    if (self->offload)
        offload_end(self);
    return device_finish(self, err);
}
