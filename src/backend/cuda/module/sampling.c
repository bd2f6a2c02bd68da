/* Sampling with penalties, masks and log probabilities. It comes after the batch's graph, since the requests
 * are made while that runs. */
#include <string.h>

#include "backend/cuda/module/state.h"

static size_t mask_words(const cuda_backend *self) {
    return CEIL_DIV((size_t)self->prog->vocabulary, 64);
}

void load_sampling_buffers(cuda_backend *self) {
    size_t outputs = self->prog->has_head ? (size_t)self->base.max_outputs : 0;
    size_t edits = outputs ? SAMPLE_MAX_EDITS : 0;
    self->requests = (request_buffers){
        .requests = host_buffer(self, outputs * sizeof(sample_request)),
        .edits = host_buffer(self, edits * sizeof(logit_edit)),
        .masks = host_buffer(self, outputs * mask_words(self) * sizeof(uint64_t)),
        .scores = host_buffer(self, outputs * sizeof(token_scores)),
        .originals = device_buffer(self, edits * sizeof(float)),
    };
}

/* The kernel reads each byte once, so it reads them from pinned memory as they are. */
static void pin_requests(cuda_backend *self, const sample_request *requests, int count) {
    const request_buffers *to = &self->requests;
    logit_edit *edits = to->edits;
    for (int i = 0; i < count; i++) {
        sample_request *pinned = &to->requests[i];
        *pinned = requests[i];
        if (pinned->edit_count)
            memcpy(edits, pinned->edits, (size_t)pinned->edit_count * sizeof *edits);
        pinned->edits = edits;
        edits += pinned->edit_count;
        if (pinned->mask)
            pinned->mask =
                memcpy(to->masks + i * mask_words(self), pinned->mask, mask_words(self) * sizeof(uint64_t));
    }
}

void sample_requests(cuda_backend *self, const batch *work, const batch_shape *shape, batch_result *result) {
    const request_buffers *buffers = &self->requests;
    const sample_request *requests = work->make_requests(work->requests_context);
    size_t vocabulary = (size_t)self->prog->vocabulary;
    float *logits = self->values[SLOT_LOGITS];
    if (!shape->outputs)
        return;
    pin_requests(self, requests, shape->outputs);
    launch_requested_samples(&self->device,
                             &(requested_samples){tables_at(self->tables, shape).sampling_params, logits,
                                                  buffers->originals, buffers->requests, buffers->edits,
                                                  self->host_sampled, buffers->scores, shape->outputs,
                                                  (int)vocabulary});
    for (int i = 0; i < shape->outputs; i++)
        if (requests[i].wants_logits)
            device_copy(self, self->host_logits + i * vocabulary, logits + i * vocabulary,
                        vocabulary * sizeof(float));
    result->logits = self->host_logits;
    result->scores = buffers->scores;
}
