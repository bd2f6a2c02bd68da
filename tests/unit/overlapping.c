#include "overlapping.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backend/sample.h"
#include "base/arena.h"

typedef struct overlapping {
    backend base;
    backend *inner;
    size_t vocabulary;
    int in_flight;
    atomic_int carried_rows;
    batch newest;
    batch_result computed, result; /* of the newest batch, and of the oldest */
    int sample_count;              /* in that result */
    arena mem;
    sample_params *params;
    int32_t *tokens, *sampled;
    token_scores *scores;
    float *logits, *scratch;
} overlapping;

static void sample_newest(overlapping *self) {
    const batch *work = &self->newest;
    const sample_request *requests = work->make_requests ? work->make_requests(work->requests_context) : NULL;
    self->result = (batch_result){.hidden = self->computed.hidden};
    self->sample_count = work->sampling_params ? work->output_count : 0;
    for (int i = 0; i < work->output_count; i++) {
        sample_request request = requests ? requests[i] : (sample_request){0};
        const float *row = self->computed.logits + i * self->vocabulary;
        if (request.wants_logits || !work->sampling_params) {
            memcpy(self->logits + i * self->vocabulary, row, self->vocabulary * sizeof *row);
            self->result.logits = self->logits;
            self->sampled[i] = INT32_MAX;
        } else {
            self->sampled[i] = sample_as_requested(&self->params[i], &request, row, (int)self->vocabulary,
                                                   self->scratch, &self->scores[i]);
        }
    }
    self->result.sampled = work->sampling_params ? self->sampled : NULL;
    self->result.scores = self->scores;
}

static bool submit(backend *base, const batch *work, error *err) {
    overlapping *self = (overlapping *)base;
    if (self->in_flight == OVERLAP_DEPTH)
        return fail(err, "too many batches are in flight");
    if (self->in_flight)
        sample_newest(self);
    for (int i = 0; work->tokens && i < work->rows; i++) {
        int32_t token = work->tokens[i];
        bool is_carried = work->carries_tokens && token < 0;
        if (is_carried && (!self->in_flight || carried_output(token) >= self->sample_count))
            return fail(err, "a row carries a token that was not sampled");
        self->carried_rows += is_carried;
        self->tokens[i] = is_carried ? MAX(self->sampled[carried_output(token)], 0) : token;
    }
    if (work->sampling_params)
        memcpy(self->params, work->sampling_params, (size_t)work->output_count * sizeof *self->params);
    self->newest = *work;
    self->in_flight++;
    batch plain = *work;
    plain.tokens = work->tokens ? self->tokens : NULL;
    plain.carries_tokens = false;
    plain.sampling_params = NULL;
    plain.make_requests = NULL;
    return self->inner->calls->run(self->inner, &plain, &self->computed, err);
}

static bool collect(backend *base, batch_result *result, error *err) {
    overlapping *self = (overlapping *)base;
    if (!self->in_flight)
        return fail(err, "nothing is in flight");
    if (self->in_flight-- == 1)
        sample_newest(self);
    *result = self->result;
    return true;
}

static bool run(backend *base, const batch *work, batch_result *result, error *err) {
    return submit(base, work, err) && collect(base, result, err);
}

#define FORWARD(call, ...)                                                                                   \
    ((overlapping *)base)->inner->calls->call(((overlapping *)base)->inner, __VA_ARGS__)

static bool copy_page(backend *base, int to, int from, error *err) {
    return FORWARD(copy_page, to, from, err);
}

static bool read_page(backend *base, int page, int filled, void *bytes, error *err) {
    return FORWARD(read_page, page, filled, bytes, err);
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    return FORWARD(write_page, page, bytes, err);
}

static bool copy_state(backend *base, int to, int from, error *err) {
    return FORWARD(copy_state, to, from, err);
}

static bool read_state(backend *base, int state, int position, void *bytes, error *err) {
    return FORWARD(read_state, state, position, bytes, err);
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    return FORWARD(write_state, state, bytes, err);
}

static void destroy(backend *base) {
    overlapping *self = (overlapping *)base;
    backend_destroy(self->inner);
    arena_free(&self->mem);
    free(self);
}

backend *overlapping_create(backend *inner, int vocabulary, error *err) {
    static const backend_calls calls = {run,        copy_page,        read_page,         write_page,
                                        copy_state, read_state,       write_state,       submit,
                                        collect,    .overlaps = true, .destroy = destroy};
    overlapping *self = malloc(sizeof *self);
    if (!self) {
        backend_destroy(inner);
        fail_memory(err);
        return NULL;
    }
    *self = (overlapping){.base = *inner, .inner = inner, .vocabulary = (size_t)vocabulary};
    self->base.calls = &calls;
    self->base.depth = OVERLAP_DEPTH;
    self->base.takes_requests = true;
    size_t outputs = (size_t)inner->max_outputs;
    self->params = ARENA_NEW(&self->mem, sample_params, outputs);
    self->tokens = ARENA_NEW(&self->mem, int32_t, (size_t)inner->max_rows);
    self->sampled = ARENA_NEW(&self->mem, int32_t, outputs);
    self->scores = ARENA_NEW(&self->mem, token_scores, outputs);
    self->logits = ARENA_NEW(&self->mem, float, outputs * self->vocabulary);
    self->scratch = ARENA_NEW(&self->mem, float, 2 * self->vocabulary);
    if (self->params && self->tokens && self->sampled && self->scores && self->logits && self->scratch)
        return &self->base;
    destroy(&self->base);
    fail_memory(err);
    return NULL;
}

int overlapping_carried_rows(const backend *self) {
    return ((const overlapping *)self)->carried_rows;
}
