#include "backend/chain.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"

typedef struct chain {
    backend base;
    backend *first, *second;
} chain;

static bool run(backend *base, const batch *work, batch_result *result, error *err) {
    chain *self = (chain *)base;
    batch early = *work, late = *work;
    early.output_count = 0;
    early.sampling_params = NULL;
    early.make_requests = NULL;
    early.wants_hidden = false;
    if (!self->first->calls->run(self->first, &early, result, err))
        return false;
    late.residual = result->residual;
    bool ok = self->second->calls->run(self->second, &late, result, err);
    base->experts = self->second->experts;
    return ok;
}

static bool copy_page(backend *base, int to, int from, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->page_bytes || first->calls->copy_page(first, to, from, err)) &&
           (!second->page_bytes || second->calls->copy_page(second, to, from, err));
}

static bool read_page(backend *base, int page, int filled, void *bytes, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->page_bytes || first->calls->read_page(first, page, filled, bytes, err)) &&
           (!second->page_bytes ||
            second->calls->read_page(second, page, filled, (char *)bytes + first->page_bytes, err));
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->page_bytes || first->calls->write_page(first, page, bytes, err)) &&
           (!second->page_bytes ||
            second->calls->write_page(second, page, (const char *)bytes + first->page_bytes, err));
}

static bool copy_state(backend *base, int to, int from, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->state_bytes || first->calls->copy_state(first, to, from, err)) &&
           (!second->state_bytes || second->calls->copy_state(second, to, from, err));
}

static bool read_state(backend *base, int state, int position, void *bytes, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->state_bytes || first->calls->read_state(first, state, position, bytes, err)) &&
           (!second->state_bytes ||
            second->calls->read_state(second, state, position, (char *)bytes + first->state_bytes, err));
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    backend *first = ((chain *)base)->first, *second = ((chain *)base)->second;
    return (!first->state_bytes || first->calls->write_state(first, state, bytes, err)) &&
           (!second->state_bytes ||
            second->calls->write_state(second, state, (const char *)bytes + first->state_bytes, err));
}

static void destroy(backend *base) {
    chain *self = (chain *)base;
    backend_destroy(self->first);
    backend_destroy(self->second);
    free(self);
}

static const backend_calls calls = {
    .run = run,
    .copy_page = copy_page,
    .read_page = read_page,
    .write_page = write_page,
    .copy_state = copy_state,
    .read_state = read_state,
    .write_state = write_state,
    .destroy = destroy,
};

void chain_merge(backend *sum, const backend *next) {
    sum->context = MIN(sum->context, next->context);
    sum->short_context = MAX(sum->short_context, next->short_context);
    sum->max_rows = MIN(sum->max_rows, next->max_rows);
    sum->max_outputs = next->max_outputs;
    sum->page_count = MIN(sum->page_count, next->page_count);
    sum->page_bytes += next->page_bytes;
    if (next->state_count) { /* one without states sets no limit on them */
        const backend *before = sum->state_count ? sum : next;
        sum->state_rewind = MIN(before->state_rewind, next->state_rewind);
        sum->state_count = MIN(before->state_count, next->state_count);
        sum->state_bytes += next->state_bytes;
    }
    sum->weight_bytes += next->weight_bytes;
    sum->device = next->device_bytes ? next->device : sum->device;
    sum->device_bytes += next->device_bytes;
    sum->stream_seconds += next->stream_seconds;
    sum->same_bits = sum->same_bits && next->same_bits;
    sum->takes_ranges = sum->takes_ranges && next->takes_ranges;
    sum->is_divided = true;
}

backend *chain_create(backend *first, backend *second, error *err) {
    chain *self = malloc(sizeof *self);
    if (!self) {
        backend_destroy(first);
        backend_destroy(second);
        fail_memory(err);
        return NULL;
    }
    self->first = first;
    self->second = second;
    self->base = *first;
    self->base.calls = &calls;
    self->base.depth = 0;
    self->base.takes_requests = second->takes_requests;
    chain_merge(&self->base, second);
    /* The first one's sizes tell where the layers are divided. */
    snprintf(self->base.profile, sizeof self->base.profile, "%.50s, %zu, %.50s", first->profile,
             first->page_bytes + first->state_bytes, second->profile);
    snprintf(self->base.description, sizeof self->base.description, "%.70s + %.54s", first->description,
             second->description);
    return &self->base;
}
