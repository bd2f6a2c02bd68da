#include "model/staged.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

enum {
    STAGED_ROWS = 1024, /* every batch reads the whole model, so they are large */
};

typedef struct stage {
    const program *prog;
    /* Its share of the cache and of the states, while it is not loaded. */
    uint8_t *pages, *states;
    size_t page_bytes, state_bytes;
} stage;

typedef struct staged {
    backend base;
    backend_options options;
    ARRAY(stage) stages;
    backend *loaded; /* outlives a run, because it owns the result */
    float *residual;
} staged;

static bool load(staged *self, stage *s, error *err) {
    backend_destroy(self->loaded);
    self->loaded = backend_create_on_host(s->prog, &self->options, err);
    if (self->loaded && !s->pages) {
        s->page_bytes = self->loaded->page_bytes;
        s->state_bytes = self->loaded->state_count ? self->loaded->state_bytes : 0;
        s->pages = system_alloc_pages(s->page_bytes * (size_t)self->base.page_count, false);
        s->states = system_alloc_pages(s->state_bytes * (size_t)self->base.state_count, false);
    }
    return self->loaded && ((s->pages && s->states) || fail_memory(err));
}

/* Restores the states that the batch goes on from, or saves those that it advanced. */
static bool move_states(backend *runner, const stage *s, const batch *work, bool save, error *err) {
    for (int i = 0; s->state_bytes && i < work->segment_count; i++) {
        const segment *part = &work->segments[i];
        uint8_t *kept = s->states + (size_t)part->state * s->state_bytes;
        if (!(save ? runner->calls->read_state(runner, part->state, part->position + part->rows, kept, err)
                   : !part->position || runner->calls->write_state(runner, part->state, kept, err)))
            return false;
    }
    return true;
}

/* Restores the pages that the batch reads, or saves those that it wrote. */
static bool move_pages(backend *runner, const stage *s, const batch *work, bool save, error *err) {
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        int end = CEIL_DIV(part->position + (save ? part->rows : 0), PAGE_TOKENS);
        for (int i = save ? part->position / PAGE_TOKENS : 0; i < end; i++) {
            uint8_t *kept = s->pages + (size_t)part->pages[i] * s->page_bytes;
            if (!(save ? runner->calls->read_page(runner, part->pages[i], PAGE_TOKENS, kept, err)
                       : runner->calls->write_page(runner, part->pages[i], kept, err)))
                return false;
        }
    }
    return true;
}

static bool run(backend *base, const batch *work, batch_result *result, error *err) {
    staged *self = (staged *)base;
    batch next = *work;
    next.residual = self->residual;
    if (!batch_check(base, self->stages.items[0].prog, work, err))
        return false;
    for (stage *s = self->stages.items; s < self->stages.items + self->stages.count; s++) {
        if (!report_continue(err))
            return false;
        if (!load(self, s, err) || !move_pages(self->loaded, s, work, false, err) ||
            !move_states(self->loaded, s, work, false, err) ||
            !self->loaded->calls->run(self->loaded, &next, result, err) ||
            !move_pages(self->loaded, s, work, true, err) || !move_states(self->loaded, s, work, true, err))
            return false;
        if (!s->prog->has_head)
            memcpy(self->residual, result->residual,
                   (size_t)work->rows * (size_t)s->prog->width * sizeof(float));
    }
    return true;
}

static void destroy(backend *base) {
    staged *self = (staged *)base;
    backend_destroy(self->loaded);
    for (stage *s = self->stages.items; s < self->stages.items + self->stages.count; s++) {
        system_free_pages(s->pages, s->page_bytes * (size_t)base->page_count);
        system_free_pages(s->states, s->state_bytes * (size_t)base->state_count);
    }
    free(self->stages.items);
    free(self->residual);
    free(self);
}

/* Stages are counted back from the last layer, whose stage has to make room for the output matrix too. */
static bool plan_stages(staged *self, model *m, uint64_t weight_bytes, error *err) {
    uint64_t in_layers = 0, largest = 0;
    for (const tensor *t = m->file->tensors; t < m->file->tensors + m->file->tensor_count; t++) {
        in_layers += strncmp(t->name, "blk.", 4) == 0 ? t->size : 0;
        largest = MAX(largest, t->size);
    }
    uint64_t layers = (uint64_t)m->shape.layers, layer_bytes = MAX(in_layers / layers, 1);
    int each = (int)MIN(MAX(weight_bytes / layer_bytes, 1), layers);
    int in_last = (int)MIN(MAX((weight_bytes - MIN(largest, weight_bytes)) / layer_bytes, 1), layers);
    for (int first = 0, end, last = m->shape.layers - in_last; first < m->shape.layers; first = end) {
        end = first >= last ? m->shape.layers : MIN(first + each, last);
        while (end < m->shape.layers && !model_can_cut(m, end))
            end++;
        stage next = {
            .prog = model_build(m, &(program_options){first, end, .context = self->options.context}, err)};
        if (!next.prog || !(array_push(&self->stages, next) || fail_memory(err)))
            return false;
    }
    log_line(LOG_NOTE, "the weights do not fit in memory, so each batch reads them in %zu stages",
             self->stages.count);
    return true;
}

backend *staged_create(model *m, const backend_options *options, uint64_t weight_bytes, error *err) {
    static const backend_calls calls = {.run = run, .destroy = destroy};
    staged *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->options = *options;
    self->options.max_rows = self->options.max_outputs = STAGED_ROWS;
    self->base = (backend){.calls = &calls,
                           .context = options->context,
                           .max_rows = STAGED_ROWS,
                           .max_outputs = STAGED_ROWS,
                           .page_count = (int)CEIL_DIV(options->cache_tokens, PAGE_TOKENS),
                           .state_count = options->states,
                           .same_bits = true};
    self->residual = calloc((size_t)STAGED_ROWS * (size_t)shape_residual_width(&m->shape), sizeof(float));
    if ((self->residual || fail_memory(err)) && plan_stages(self, m, weight_bytes, err) &&
        load(self, self->stages.items, err)) {
        memcpy(self->base.profile, self->loaded->profile, sizeof self->base.profile);
        for (size_t i = 0; i < self->stages.count; i++)
            self->base.short_context =
                MAX(self->base.short_context, program_short_context(self->stages.items[i].prog));
        return &self->base;
    }
    destroy(&self->base);
    return NULL;
}
