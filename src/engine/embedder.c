#include "engine/embedder.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

enum {
    STEP_INPUTS = 64, /* in one step; each takes at least a page */
};

/* One call of embedder_run(). */
typedef struct job {
    const embedder_input *inputs;
    float *out;
    size_t count, taken, done; /* the inputs from `done` to `taken` are in the running step */
    bool cancelled;
    struct job *next;
} job;

typedef struct placed_input {
    const embedder_input *input;
    float *out;
    const int32_t *pages;
    int done; /* rows */
} placed_input;

struct embedder {
    backend *device;
    const model_shape *shape;
    pooler pool;
    int context;
    pthread_mutex_t lock;
    pthread_cond_t stepped;

    /* Under the lock. */
    job *jobs;
    bool busy;
    engine_stats stats;
    error failure;

    /* Whoever set `busy` owns these. */
    placed_input placed[STEP_INPUTS];
    int placed_count;
    int32_t *pages; /* 0, 1, 2 and so on: nothing is kept from one step to the next */
    int32_t *tokens;
    uint8_t *types;
    float *scratch;
    arena mem;
};

backend *embedder_start_backend(model *m, const backend_options *options, error *err) {
    backend_options settings = *options;
    /* sentence-transformers cuts a text at this length, so a longer one has no vector that agrees with it. */
    int64_t trained = 0;
    meta_get_int(&m->file->meta, EMBEDDING_MAX_TOKENS_KEY, &trained);
    if (!settings.context && trained > 0 && trained < m->shape.context)
        settings.context = (int)trained;
    if (m->shape.family->bidirectional) {
        /* Its keys and values last for one layer of one step, so rounding them would save nothing.
         * A GPU takes f16 for an encoder regardless. */
        int context = settings.context ? settings.context : m->shape.context;
        settings.cache_tokens = (int64_t)context + STEP_INPUTS * PAGE_TOKENS;
        settings.cache = CACHE_F32;
        if (options->cache == CACHE_F32 && options->device == DEVICE_AUTO)
            settings.device = DEVICE_CPU;
    }
    return model_start_headless(m, &settings, err);
}

embedder *embedder_create(model *m, backend *compute, error *err) {
    embedder *self = malloc(sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    *self = (embedder){
        .device = compute,
        .shape = &m->shape,
        .context = (int)MIN(compute->context, (int64_t)compute->page_count * PAGE_TOKENS),
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .stepped = PTHREAD_COND_INITIALIZER,
        .stats = {.healthy = true, .pages = compute->page_count},
    };
    bool ok = model_pooler(m, &self->pool, err);
    self->pages = ARENA_NEW(&self->mem, int32_t, compute->page_count);
    self->tokens = ARENA_NEW(&self->mem, int32_t, compute->max_rows);
    self->types = ARENA_NEW(&self->mem, uint8_t, compute->max_rows);
    self->scratch = ARENA_NEW(&self->mem, float, pooler_scratch_size(&self->pool));
    bool allocated = self->pages && self->tokens && self->types && self->scratch;
    if (!ok || !(allocated || fail_memory(err))) {
        embedder_destroy(self);
        return NULL;
    }
    for (int i = 0; i < compute->page_count; i++)
        self->pages[i] = i;
    return self;
}

void embedder_destroy(embedder *self) {
    if (!self)
        return;
    pthread_cond_destroy(&self->stepped);
    pthread_mutex_destroy(&self->lock);
    arena_free(&self->mem);
    free(self);
}

int embedder_context(const embedder *self) {
    return self->context;
}

int embedder_size(const embedder *self) {
    return pooler_size(&self->pool);
}

engine_stats embedder_get_stats(embedder *self) {
    pthread_mutex_lock(&self->lock);
    engine_stats stats = self->stats;
    for (const job *j = self->jobs; j; j = j->next) {
        stats.running += (int)(j->taken - j->done);
        stats.waiting += (int)(j->count - j->taken);
    }
    pthread_mutex_unlock(&self->lock);
    return stats;
}

/* Takes whole inputs, in the order of the jobs, while they fit one batch. Only a decoder's can be longer than
 * a batch, and it then has the step to itself. */
static void place_inputs(embedder *self) {
    /* With sliding windows or recurrent layers, each input needs a state of its own. */
    int states = self->device->state_count, most = states ? MIN(states, STEP_INPUTS) : STEP_INPUTS;
    int rows = 0, pages = 0;
    self->placed_count = 0;
    for (job *j = self->jobs; j; j = j->next) {
        for (; !j->cancelled && j->taken < j->count && self->placed_count < most; j->taken++) {
            const embedder_input *input = &j->inputs[j->taken];
            int needed = CEIL_DIV(input->size, PAGE_TOKENS);
            if (rows &&
                (rows + input->size > self->device->max_rows || pages + needed > self->device->page_count))
                break;
            self->placed[self->placed_count++] =
                (placed_input){input, j->out + j->taken * embedder_size(self), self->pages + pages, 0};
            rows += input->size;
            pages += needed;
        }
    }
    self->stats.prompt_tokens += (uint64_t)rows;
}

static bool run_batch(embedder *self, error *err) {
    segment parts[STEP_INPUTS];
    batch work = {.segments = parts,
                  .tokens = self->tokens,
                  .types = self->shape->token_types > 1 ? self->types : NULL};
    for (const placed_input *p = self->placed; p < self->placed + self->placed_count; p++) {
        int rows = MIN(p->input->size - p->done, self->device->max_rows);
        int state = self->device->state_count ? work.segment_count : 0;
        parts[work.segment_count++] = (segment){rows, p->done, p->pages, state, p->input->size};
        for (int at = p->done; at < p->done + rows; at++, work.rows++) {
            self->tokens[work.rows] = p->input->tokens[at];
            self->types[work.rows] = p->input->second_text && at >= p->input->second_text;
        }
    }
    batch_result result;
    if (!self->device->calls->run(self->device, &work, &result, err))
        return false;
    const float *row = result.residual;
    for (int i = 0; i < work.segment_count; i++) {
        placed_input *p = &self->placed[i];
        for (int k = 0; k < parts[i].rows; k++, row += self->pool.width)
            pooler_add(&self->pool, row, p->done++, p->input->size, self->scratch, p->out);
    }
    return true;
}

static void append_job(embedder *self, job *last) {
    job **link = &self->jobs;
    while (*link)
        link = &(*link)->next;
    last->next = NULL;
    *link = last;
}

static void remove_job(embedder *self, const job *gone) {
    for (job **link = &self->jobs; *link; link = &(*link)->next) {
        if (*link == gone) {
            *link = gone->next;
            return;
        }
    }
}

/* Drops the lock while the backend works. Jobs take turns at the head, so a long one holds no other up. */
static void step(embedder *self) {
    job *first = self->jobs;
    place_inputs(self);
    remove_job(self, first);
    append_job(self, first);
    self->busy = true;
    pthread_mutex_unlock(&self->lock);
    double start = system_seconds();
    bool ok = true;
    while (ok && self->placed->done < self->placed->input->size)
        ok = run_batch(self, &self->failure);
    if (!ok) {
        error_prefix(&self->failure, "the backend failed, and the model must be loaded again");
        log_line(LOG_WARN, "%s", self->failure.message);
    }
    pthread_mutex_lock(&self->lock);
    self->busy = false;
    self->stats.healthy = ok;
    self->stats.steps++;
    self->stats.busy_seconds += system_seconds() - start;
    for (job *j = self->jobs; j; j = j->next)
        j->done = j->taken;
    pthread_cond_broadcast(&self->stepped);
}

static bool check_input(const embedder *self, const embedder_input *input, error *err) {
    if (input->size < 1 || input->size > self->context)
        return fail_as(err, ERROR_USAGE, "an input has %d tokens, but must have from 1 to %d", input->size,
                       self->context);
    for (int i = 0; i < input->size; i++)
        if (input->tokens[i] < 0 || input->tokens[i] >= self->shape->vocabulary)
            return fail_as(err, ERROR_USAGE, "token %d is outside the model's vocabulary", input->tokens[i]);
    return true;
}

bool embedder_run(embedder *self, const embedder_input *inputs, size_t count, float *out, cancel_token wait,
                  error *err) {
    for (size_t i = 0; i < count; i++)
        if (!check_input(self, &inputs[i], err))
            return false;
    job own = {.inputs = inputs, .out = out, .count = count};
    pthread_mutex_lock(&self->lock);
    append_job(self, &own);
    while (self->stats.healthy && own.done < (own.cancelled ? own.taken : count)) {
        if (self->busy)
            pthread_cond_wait(&self->stepped, &self->lock);
        else
            step(self);
        own.cancelled = own.cancelled || (own.done < count && wait.is_cancelled(wait.context));
    }
    remove_job(self, &own);
    bool healthy = self->stats.healthy;
    pthread_mutex_unlock(&self->lock);
    if (!healthy)
        return fail(err, "%s", self->failure.message);
    return !own.cancelled || fail_as(err, ERROR_CANCELLED, "cancelled");
}
