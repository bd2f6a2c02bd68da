/* Sampling, with any penalties, masks and log probabilities. It comes after the batch's graph, since the
 * requests are made while that runs. */
#include <string.h>

#include "backend/cuda/module/state.h"

enum {
    USUAL_EDITS = 1 << 20, /* that one launch has room for */
};

static size_t mask_words(const cuda_backend *self) {
    return CEIL_DIV((size_t)self->prog->vocabulary, 64);
}

static size_t edit_capacity(const cuda_backend *self) {
    size_t vocabulary = (size_t)self->prog->vocabulary;
    return MIN(MAX(USUAL_EDITS, vocabulary), self->base.max_outputs * vocabulary);
}

void load_sampling_buffers(cuda_backend *self) {
    size_t outputs = self->prog->has_head ? (size_t)self->base.max_outputs : 0;
    size_t edits = outputs ? edit_capacity(self) : 0;
    self->requests = (request_buffers){
        .requests = host_buffer(self, outputs * sizeof(sample_request)),
        .edits = host_buffer(self, edits * sizeof(logit_edit)),
        .masks = host_buffer(self, outputs * mask_words(self) * sizeof(uint64_t)),
        .scores = host_buffer(self, outputs * sizeof(token_scores)),
        .originals = device_buffer(self, edits * sizeof(float)),
    };
}

/* The kernel reads each byte once, so it reads them from pinned memory as they are. Takes the requests from
 * `first` on whose edits find room, and returns how many. */
static int pin_requests(cuda_backend *self, const sample_request *requests, int first, int end) {
    const request_buffers *to = &self->requests;
    size_t edits = 0;
    int i = first;
    for (; i < end && edits + (size_t)requests[i].edit_count <= edit_capacity(self); i++) {
        sample_request *pinned = &to->requests[i];
        *pinned = requests[i];
        if (pinned->edit_count)
            pinned->edits =
                memcpy(to->edits + edits, pinned->edits, (size_t)pinned->edit_count * sizeof *to->edits);
        edits += (size_t)pinned->edit_count;
        if (pinned->mask)
            pinned->mask =
                memcpy(to->masks + i * mask_words(self), pinned->mask, mask_words(self) * sizeof(uint64_t));
    }
    return i - first;
}

void sample_outputs(cuda_backend *self, const batch *work, const batch_shape *shape, batch_result *result) {
    const request_buffers *buffers = &self->requests;
    const sample_request *requests = work->make_requests ? work->make_requests(work->requests_context) : NULL;
    sample_job job = {.rules = tables_at(self->tables, shape).sampling_params,
                      .logits = self->values[SLOT_LOGITS],
                      .originals = buffers->originals,
                      .requests = requests ? buffers->requests : NULL,
                      .edits = buffers->edits,
                      .sampled = self->host_sampled,
                      .scores = buffers->scores,
                      .vocabulary = work->short_vocabulary ? work->short_vocabulary : self->prog->vocabulary,
                      .stride = self->prog->vocabulary};
    for (; job.first_row < shape->outputs; job.first_row += job.rows) {
        if (job.first_row) /* the last launch is still reading its edits */
            note(self, cudaStreamSynchronize(self->device.stream));
        job.rows = requests ? pin_requests(self, requests, job.first_row, shape->outputs) : shape->outputs;
        launch_sample(&self->device, &job);
    }
    size_t vocabulary = (size_t)job.stride;
    for (int i = 0; requests && i < shape->outputs; i++) {
        if (!requests[i].wants_logits)
            continue;
        device_copy(self, self->host_logits + i * vocabulary, job.logits + i * vocabulary,
                    vocabulary * sizeof(float));
        result->logits = self->host_logits;
    }
    result->sampled = self->host_sampled;
    result->scores = buffers->scores;
}
