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
    early.draws = NULL;
    early.wants_hidden = false;
    if (!self->first->calls->run(self->first, &early, result, err))
        return false;
    late.stream = result->stream;
    return self->second->calls->run(self->second, &late, result, err);
}

static bool copy_page(backend *base, int to, int from, error *err) {
    chain *self = (chain *)base;
    return self->first->calls->copy_page(self->first, to, from, err) &&
           self->second->calls->copy_page(self->second, to, from, err);
}

static bool read_page(backend *base, int page, void *bytes, error *err) {
    chain *self = (chain *)base;
    return self->first->calls->read_page(self->first, page, bytes, err) &&
           self->second->calls->read_page(self->second, page, (char *)bytes + self->first->page_bytes, err);
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    chain *self = (chain *)base;
    return self->first->calls->write_page(self->first, page, bytes, err) &&
           self->second->calls->write_page(self->second, page, (const char *)bytes + self->first->page_bytes,
                                           err);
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
    .destroy = destroy,
};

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
    self->base = (backend){
        .calls = &calls,
        .context = MIN(first->context, second->context),
        .max_rows = MIN(first->max_rows, second->max_rows),
        .max_outputs = second->max_outputs,
        .page_count = MIN(first->page_count, second->page_count),
        .page_bytes = first->page_bytes + second->page_bytes,
        .weight_bytes = first->weight_bytes + second->weight_bytes,
        .device_bytes = first->device_bytes + second->device_bytes,
        .same_bits = first->same_bits && second->same_bits,
    };
    /* The first one's page size tells where the layers are divided. */
    snprintf(self->base.profile, sizeof self->base.profile, "%.50s, %zu, %.50s", first->profile,
             first->page_bytes, second->profile);
    snprintf(self->base.description, sizeof self->base.description, "%.70s + %.54s", first->description,
             second->description);
    return &self->base;
}
