/* Runs one batch: records its commands, or replays those of an earlier batch with the same plan. */
#include <stdlib.h>

#include "backend/sample.h"
#include "backend/vulkan/module/state.h"

enum {
    MOST_RECORDED_ROWS = 64, /* too few to spill a page */
    MOST_RECORDED_WORK = 4,  /* times a submission's */
};

_Static_assert(sizeof(sample_params) == 24 && sizeof(row_tile) == 8, "as the shaders read them");

static void fetch_results(const pass *p) {
    const vulkan_backend *self = p->self;
    const program *prog = self->prog;
    const batch *work = p->work;
    size_t outputs = (size_t)p->plan.shape.outputs, rows = (size_t)work->rows;
    if (!prog->has_head) {
        int width = work->op_count ? prog->ops[work->first_op + work->op_count - 1].out_width : prog->width;
        queue_copy(p->queue, self->host_rows.on_device, self->values[SLOT_RESIDUAL],
                   rows * width * sizeof(float));
        return;
    }
    if (!p->plan.samples)
        queue_copy(p->queue, self->host_logits.on_device, self->values[SLOT_LOGITS],
                   outputs * prog->vocabulary * sizeof(float));
    if (p->plan.wants_hidden)
        queue_copy(p->queue, self->host_rows.on_device,
                   self->values[prog->keeps_hidden ? SLOT_BRANCH : SLOT_NORMED],
                   (prog->keeps_hidden ? rows : outputs) * prog->width * sizeof(float));
}

static void record(pass *p) {
    send_inputs(p);
    run_steps(p);
    fetch_results(p);
}

static VkCommandBuffer recording_for(pass *p) {
    vulkan_backend *self = p->self;
    for (int i = 0; i < self->recording_count; i++)
        if (memcmp(&self->recordings[i].plan, &p->plan, sizeof p->plan) == 0)
            return self->recordings[i].commands;
    self->recording_count %= MAX_RECORDINGS;
    recording *added = &self->recordings[self->recording_count++];
    added->plan = p->plan;
    queue_begin_recording(p->queue, &added->commands);
    record(p);
    queue_end_recording(p->queue);
    return added->commands;
}

/* A recording is one submission, however deep the sequences have grown since it was made. */
static bool suits_a_recording(const pass *p) {
    const vulkan_backend *self = p->self;
    return !self->offload && p->work->rows <= MOST_RECORDED_ROWS &&
           shape_repeats(self->prog, p->work, &p->plan.shape) &&
           batch_work(p) <= MOST_RECORDED_WORK * self->submission_work;
}

/* No command is made, so zeros serve for the tokens, the pages and the outputs. */
static bool compile_for_rows(vulkan_backend *self, int rows, const int32_t *zeros, error *err) {
    batch work = {.segments = &(segment){.rows = rows, .pages = zeros},
                  .segment_count = 1,
                  .rows = rows,
                  .tokens = zeros,
                  .outputs = zeros,
                  .output_count = MIN(rows, self->base.max_outputs)};
    pass p = {self, &self->queue, .work = &work, .plan = {.splits = 1, .samples = true}};
    if (!tables_fill(&self->rules, &work, self->tables.host.at, &p.plan.shape, err))
        return false;
    p.tables = tables_at(self->tables.host.at, &p.plan.shape);
    run_steps(&p);
    return queue_check(p.queue, err);
}

/* A shader's constants change only as the rows double. Whether a batch needs the two that are named here
 * depends on more than that. */
bool compile_program(vulkan_backend *self, error *err) {
    device_queue *q = &self->queue;
    int most = self->base.max_rows;
    int32_t *zeros = calloc((size_t)most, sizeof *zeros);
    if (!zeros)
        return fail_memory(err);
    q->only_compiles = true;
    queue_dispatch(q, (kernel){.code = SHADER_MAP}, (grid){0}, NULL, 0);
    queue_dispatch(q, (kernel){.code = SHADER_FINISH}, (grid){0}, NULL, 0);
    bool ok = true;
    for (int rows = 1; ok && rows < 2 * most; rows *= 2)
        ok = compile_for_rows(self, MIN(rows, most), zeros, err);
    q->only_compiles = false;
    free(zeros);
    pipelines_save(q->on);
    return ok;
}

static bool needs_logits(const sample_request *request) {
    return request->edit_count || request->mask || request->has_token || request->scores ||
           request->wants_logits;
}

/* The device has sampled every row plainly. The host does again those whose requests ask for more. */
static void serve_requests(const pass *p) {
    vulkan_backend *self = p->self;
    const sample_request *requests = p->work->make_requests(p->work->requests_context);
    int outputs = p->plan.shape.outputs, vocabulary = self->prog->vocabulary;
    size_t bytes = (size_t)vocabulary * sizeof(float);
    for (int i = 0, copied = 0; i < outputs; i++) {
        if (!needs_logits(&requests[i]))
            continue;
        if (copied++)
            queue_beside(p->queue);
        queue_copy(p->queue, self->host_logits.on_device + i * bytes, self->values[SLOT_LOGITS] + i * bytes,
                   bytes);
    }
    if (!queue_finish(p->queue, NULL))
        return;
    int32_t *sampled = self->host_sampled.at;
    for (int i = 0; i < outputs; i++)
        if (needs_logits(&requests[i]) && !requests[i].wants_logits)
            sampled[i] = sample_as_requested(&p->work->sampling_params[i], &requests[i],
                                             (float *)self->host_logits.at + (size_t)i * vocabulary,
                                             vocabulary, self->sampling_scratch, &self->token_scores[i]);
}

bool vulkan_run(backend *base, const batch *work, batch_result *result, error *err) {
    vulkan_backend *self = (vulkan_backend *)base;
    const program *prog = self->prog;
    pass p = {self, &self->queue, .work = work};
    if (!is_live(p.queue))
        return queue_check(p.queue, err);
    if (!batch_check(base, prog, work, err) || !prepare_inputs(&p, err))
        return false;
    if (suits_a_recording(&p)) {
        queue_replay(p.queue, recording_for(&p));
    } else {
        record(&p);
        queue_submit(p.queue);
    }
    if (work->make_requests)
        serve_requests(&p);
    pipelines_save(p.queue->on);
    *result = !prog->has_head ? (batch_result){.residual = self->host_rows.at}
                              : (batch_result){.logits = self->host_logits.at,
                                               .sampled = p.plan.samples ? self->host_sampled.at : NULL,
                                               .scores = self->token_scores,
                                               .hidden = work->wants_hidden ? self->host_rows.at : NULL};
    return queue_finish(p.queue, err);
}
