#include "server/registry.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "model/placement.h"
#include "server/gpu_shares.h"
#include "session/draft_setup.h"

#define WAIT_SECONDS 0.1

enum {
    MAX_POOL_CONTEXTS = 8, /* the most that one of several models takes, in whole contexts */
    MAX_STATES = 256,
};

typedef struct entry {
    model_listing listing;
    model_facts facts;
    json_t *card; /* under the card lock; NULL until it is asked for */
    model_job job;
    int asked_context;   /* 0: the model's own */
    int64_t pool_tokens; /* 0: the backend's choice */
    int states;          /* likewise */
    uint64_t bytes;      /* its share of the budget while it is loaded */
    uint64_t gpu_bytes;  /* likewise of the GPU; 0 if it is not planned to run there */

    /* Under the lock. */
    session *run;
    int context;
    bool chats, takes_images; /* what its files promise, and then what a load has shown */
    bool retiring;            /* to be unloaded once it has no users */
    int users, waiters;
    uint64_t last_use, loads;
    double unloads_at; /* system_seconds(), if it is idle until then */
} entry;

struct registry {
    uint64_t budget, gpu_room;
    bool budget_was_given;
    pthread_mutex_t lock, card_lock;
    pthread_cond_t changed;
    bool switching; /* a thread is making room or loading; only one does at a time */
    uint64_t clock;
    int count;
    entry entries[];
};

/* Recurrent layers and sliding windows get up to half of what the weights leave of the model's share. */
static uint64_t plan_states(const registry *self, entry *e, uint64_t weights, uint64_t state_bytes) {
    uint64_t share = self->budget / self->count, spare = share > weights ? share - weights : 0;
    e->states = state_bytes ? (int)MIN(MAX(spare / 2 / state_bytes, 1), MAX_STATES) : 0;
    return e->states * state_bytes;
}

/* A pool gets the model's even share of the budget, but at least one context if the whole budget has room. */
static bool plan_pool(const registry *self, entry *e, uint64_t fixed, uint64_t token_bytes, error *err) {
    uint64_t context = ROUND_UP((uint64_t)e->context, PAGE_TOKENS), share = self->budget / self->count;
    uint64_t tokens = (uint64_t)e->listing.options.backend.cache_tokens;
    if (tokens == 0) {
        tokens = share > fixed ? (share - fixed) / token_bytes : 0;
        tokens = MAX(tokens, context);
        if (self->count > 1)
            tokens = MIN(tokens, MAX_POOL_CONTEXTS * context);
        tokens = MIN(tokens, self->budget > fixed ? (self->budget - fixed) / token_bytes : 0);
        tokens = MAX(tokens - tokens % PAGE_TOKENS, PAGE_TOKENS);
    }
    e->pool_tokens = (int64_t)tokens;
    e->bytes = fixed + tokens * token_bytes;
    char needed[16], budget[16];
    return e->bytes <= self->budget ||
           fail(err, "%s needs %s but the memory budget is %s; raise --memory-budget or use a smaller model",
                e->listing.name, format_size(e->bytes, needed), format_size(self->budget, budget));
}

/* One -c serves all the models, so it is clamped for those that have no use for more than their own. */
static int context_for(const registry *self, const entry *e, const model *m) {
    int asked = e->listing.options.backend.context;
    bool may_extend = m->shape.family->uses_rope && !m->shape.pooling;
    return self->count == 1 || may_extend ? asked : MIN(asked, m->shape.context);
}

/* Without a share, it finds the least that the model can do with. */
static bool place(const registry *self, const entry *e, model *m, uint64_t gpu_share, placement *out,
                  error *err) {
    backend_options options = e->listing.options.backend;
    m->adapters = e->listing.options.adapters;
    m->adapter_count = e->listing.options.adapter_count;
    options.gpu_share = gpu_share;
    options.context = context_for(self, e, m);
    if (!gpu_share && !options.context)
        options.context = placement_least_context(m);
    return placement_plan(out, m, &options, (program_options){.headless = m->shape.pooling}, err);
}

/* Finds what each model needs of the GPU, and then each one's share. */
static bool share_gpu(registry *self, error *err) {
    uint64_t *needs = calloc(2 * (size_t)self->count, sizeof *needs);
    bool ok = needs || fail_memory(err);
    for (int i = 0; ok && i < self->count; i++) {
        const entry *e = &self->entries[i];
        if (!device_allows_gpu(&e->listing.options.backend))
            continue;
        placement p;
        model *m = model_open(e->listing.path, err);
        ok = m && place(self, e, m, 0, &p, err);
        if (ok && p.gpu_layers) {
            self->gpu_room = p.room;
            bool takes_all = p.plan.expert_slots || placement_cpu_layers(&p) ||
                             (p.host.bytes && !e->listing.options.backend.gpu_layers && !p.needs.slot_bytes);
            needs[i] =
                takes_all ? p.room : MIN(p.needs.bytes + draft_gpu_bytes(m, &e->listing.options), p.room);
        }
        model_close(m);
    }
    if (ok)
        gpu_shares_divide(needs, self->count, self->gpu_room, needs + self->count);
    for (int i = 0; ok && i < self->count; i++)
        self->entries[i].gpu_bytes = needs[self->count + i];
    free(needs);
    return ok;
}

/* Opens the file, so that a bad one shows at the start and not at some later request. The first
 * model is about to be loaded, which checks it too. */
static bool examine(const registry *self, entry *e, bool budgeted, error *err) {
    const backend_options *wanted = &e->listing.options.backend;
    model *m = model_open(e->listing.path, err);
    if (!m)
        return false;
    e->asked_context = context_for(self, e, m);
    e->context = e->asked_context ? e->asked_context : m->shape.context;
    e->job = !m->shape.pooling ? JOB_GENERATE : m->shape.pooling == POOLING_RANK ? JOB_RERANK : JOB_EMBED;
    e->pool_tokens = wanted->cache_tokens;
    uint64_t weights = tower_bytes(m, &e->listing.options.vision);
    e->takes_images = weights > 0;
    chat_template *own = chat_template_load(&m->file->meta, &(error){0});
    e->chats = e->job == JOB_GENERATE && (own || e->listing.options.template_path);
    chat_template_free(own);
    sequence_bytes cache = shape_sequence_bytes(&m->shape, e->context, wanted->cache);
    for (size_t i = 0; i < m->file->part_count; i++)
        weights += m->file->parts[i].size;
    for (int i = 0; i < e->listing.options.adapter_count; i++)
        weights += e->listing.options.adapters[i].bytes;
    placement p = {0};
    bool ok =
        model_facts_read(&e->facts, m, err) &&
        ((e == self->entries && !e->listing.is_optional) || session_check(m, &e->listing.options, err)) &&
        draft_measure(m, &e->listing.options, e->context, &weights, &cache, err) &&
        (!e->gpu_bytes || place(self, e, m, e->gpu_bytes, &p, err));
    /* A budget that the user gave covers a model wherever it runs. */
    bool cache_is_on_gpu = ok && !self->budget_was_given && p.gpu_layers && !placement_cpu_layers(&p);
    model_close(m);
    if (!ok || !budgeted)
        return ok;
    if (cache_is_on_gpu) {
        e->bytes = MIN(p.host.bytes, self->budget);
        e->context = p.options.context;
        return true;
    }
    return plan_pool(self, e, weights + plan_states(self, e, weights, cache.state), MAX(cache.token, 1), err);
}

/* Waits, with the lock held, for a change or for a moment. */
static bool wait_for_change(registry *self, cancel_token wait, error *err) {
    struct timespec until = system_deadline(WAIT_SECONDS);
    pthread_cond_timedwait(&self->changed, &self->lock, &until);
    return !wait.is_cancelled(wait.context) || fail_as(err, ERROR_CANCELLED, "stopped waiting for the model");
}

/* The loaded model to give up so that `wanted` fits, or NULL if it does. Idle ones go first. */
static entry *pick_victim(registry *self, const entry *wanted) {
    uint64_t bytes = wanted->bytes, gpu_bytes = wanted->gpu_bytes;
    for (const entry *e = self->entries; e < self->entries + self->count; e++) {
        bytes += e->run ? e->bytes : 0;
        gpu_bytes += e->run ? e->gpu_bytes : 0;
    }
    entry *victim = NULL;
    for (entry *e = self->entries; e < self->entries + self->count; e++) {
        bool helps = (bytes > self->budget && e->bytes) || (gpu_bytes > self->gpu_room && e->gpu_bytes);
        if (e->run && helps &&
            (!victim || (!e->users != !victim->users ? !e->users : e->last_use < victim->last_use)))
            victim = e;
    }
    return victim;
}

/* This, unload() and load() drop the lock while they work. */
static void close_model(registry *self, entry *e) {
    session *run = e->run;
    e->run = NULL;
    pthread_mutex_unlock(&self->lock);
    session_close(run);
    system_trim_heap();
    log_line(LOG_NOTE, "unloaded %s", e->listing.name);
    pthread_mutex_lock(&self->lock);
}

static bool unload(registry *self, entry *e, cancel_token wait, error *err) {
    bool ok = true;
    e->retiring = true;
    while (ok && e->users > 0)
        ok = wait_for_change(self, wait, err);
    e->retiring = false;
    if (ok)
        close_model(self, e);
    return ok;
}

static void start_idle_time(entry *e, double seconds) {
    seconds = isnan(seconds) ? e->listing.idle_seconds : seconds;
    e->unloads_at = seconds < 0 || e->listing.options.provider ? INFINITY : system_seconds() + seconds;
}

/* Adapters were checked against the model at the start, and a load indexes them by its matrices' sizes. */
static bool check_adapted_file(const entry *e, error *err) {
    if (!e->listing.options.adapter_count)
        return true;
    model *m = model_open(e->listing.path, err);
    model_facts now;
    bool ok = m && model_facts_read(&now, m, err) &&
              (now.parameters == e->facts.parameters ||
               fail(err, "%s: is no longer the model that its adapters were read for; restart the server",
                    e->listing.path));
    model_close(m);
    return ok;
}

static bool load(registry *self, entry *e, error *err) {
    session_options options = e->listing.options;
    options.may_embed = true;
    if (!options.provider)
        options.backend.context = e->asked_context;
    options.backend.cache_is_a_guess = !options.backend.cache_tokens;
    options.backend.cache_tokens = e->pool_tokens;
    options.backend.states = e->states;
    options.backend.gpu_share = e->gpu_bytes;
    pthread_mutex_unlock(&self->lock);
    session *run = check_adapted_file(e, err) ? session_open(e->listing.path, &options, err) : NULL;
    if (run)
        log_line(LOG_NOTE, "loaded %s: a context of %d tokens and a pool of %lld, on %s", e->listing.name,
                 session_context(run),
                 (long long)(run->pair ? run->pair : run->device)->page_count * PAGE_TOKENS,
                 run->device->description);
    pthread_mutex_lock(&self->lock);
    if (!run)
        return false;
    run->chosen = e->listing.defaults;
    start_idle_time(e, NAN);
    e->run = run;
    e->context = session_context(run);
    e->chats = run->engine && run->chat;
    e->takes_images = run->vision_encoder;
    e->loads++;
    return true;
}

static bool bring_in(registry *self, entry *e, cancel_token wait, error *err) {
    self->switching = true;
    bool ok = true;
    for (entry *victim; ok && (victim = pick_victim(self, e));)
        ok = unload(self, victim, wait, err);
    ok = ok && load(self, e, err);
    self->switching = false;
    pthread_cond_broadcast(&self->changed);
    return ok;
}

/* Everyone who waited for a model gets it before it can be unloaded again, or two models would thrash. */
static bool may_switch(const registry *self) {
    for (int i = 0; i < self->count; i++)
        if (self->entries[i].run && self->entries[i].waiters > 0)
            return false;
    return !self->switching;
}

session *registry_acquire(registry *self, int index, cancel_token wait, error *err) {
    entry *e = &self->entries[index];
    bool ok = true;
    pthread_mutex_lock(&self->lock);
    e->waiters++;
    while (ok && (!e->run || e->retiring))
        ok = may_switch(self) ? bring_in(self, e, wait, err) : wait_for_change(self, wait, err);
    e->waiters--;
    e->users += ok;
    session *run = ok ? e->run : NULL;
    pthread_mutex_unlock(&self->lock);
    return run;
}

void registry_release(registry *self, int index, double idle_seconds) {
    entry *e = &self->entries[index];
    pthread_mutex_lock(&self->lock);
    e->last_use = ++self->clock;
    start_idle_time(e, idle_seconds);
    if (--e->users == 0)
        pthread_cond_broadcast(&self->changed);
    pthread_mutex_unlock(&self->lock);
}

/* A model whose backend has failed stays, for the server to notice. */
void registry_unload_idle(registry *self) {
    pthread_mutex_lock(&self->lock);
    for (entry *e = self->entries; e < self->entries + self->count && !self->switching; e++) {
        if (!e->run || e->users || e->waiters || system_seconds() < e->unloads_at ||
            !session_stats(e->run).healthy)
            continue;
        self->switching = true;
        close_model(self, e);
        self->switching = false;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
}

void registry_expire(registry *self, int index) {
    pthread_mutex_lock(&self->lock);
    start_idle_time(&self->entries[index], 0);
    pthread_mutex_unlock(&self->lock);
    registry_unload_idle(self);
}

/* The model's own name comes first, then its aliases, and then its adapters' names. */
static size_t name_count(const entry *e) {
    return 1 + e->listing.aliases.count + (size_t)e->listing.options.adapter_count;
}

static const char *name_at(const entry *e, size_t index) {
    size_t aliases = e->listing.aliases.count;
    return index > aliases ? e->listing.options.adapters[index - aliases - 1].name
           : index         ? e->listing.aliases.items[index - 1]
                           : e->listing.name;
}

/* Where a name stands. `model` is -1 for one that stands nowhere. */
typedef struct name_place {
    int model;
    size_t index;
} name_place;

static name_place find_exactly(const registry *self, const char *name, size_t size) {
    for (const entry *e = self->entries; e < self->entries + self->count; e++)
        for (size_t i = 0; i < name_count(e); i++)
            if (strncmp(name_at(e, i), name, size) == 0 && !name_at(e, i)[size])
                return (name_place){(int)(e - self->entries), i};
    return (name_place){.model = -1};
}

/* Leaves out an optional model that has failed with *err, and is false for any other. */
static bool leave_out(registry *self, entry *e, error *err) {
    if (!e->listing.is_optional || self->count == 1 || err->kind == ERROR_CANCELLED)
        return false;
    log_line(LOG_WARN, "not served: %s", err->message);
    self->count--;
    memmove(e, e + 1, (size_t)(self->entries + self->count - e) * sizeof *e);
    *err = (error){0};
    return true;
}

static bool check_listing(const registry *self, const entry *e, error *err) {
    for (size_t i = 0; i < name_count(e); i++) {
        name_place first = find_exactly(self, name_at(e, i), strlen(name_at(e, i)));
        if (first.model != e - self->entries || (first.index != i && i > e->listing.aliases.count))
            return fail_as(err, ERROR_USAGE,
                           "two models are named '%s'; give each an --alias, or a section with another name",
                           name_at(e, i));
    }
    if (!e->listing.is_optional)
        return true;
    model *m = model_open(e->listing.path, err);
    model_close(m);
    return m != NULL;
}

static bool check_models(registry *self, error *err) {
    for (int i = 0; i < self->count; i++)
        if (!check_listing(self, &self->entries[i], err) && !leave_out(self, &self->entries[i--], err))
            return false;
    if (self->entries->listing.options.provider)
        return true;
    bool budgeted = self->budget_was_given || self->count > 1;
    if (budgeted && !share_gpu(self, err))
        return false;
    for (int i = 0; i < self->count; i++)
        if (!examine(self, &self->entries[i], budgeted, err) && !leave_out(self, &self->entries[i--], err))
            return false;
    return true;
}

static bool load_first_models(registry *self, error *err) {
    pthread_mutex_lock(&self->lock);
    bool ok = true;
    for (entry *e = self->entries; ok && e < self->entries + self->count; e++) {
        if (e > self->entries && !e->listing.loads_at_start)
            continue;
        if (pick_victim(self, e))
            log_line(LOG_WARN, "%s does not fit beside the models before it, so it loads on demand",
                     e->listing.name);
        else
            ok = load(self, e, err);
    }
    pthread_mutex_unlock(&self->lock);
    entry *first = self->entries;
    return ok &&
           (!first->listing.options.provider || model_facts_read(&first->facts, first->run->model, err));
}

registry *registry_create(const model_listing *models, int count, uint64_t budget, error *err) {
    registry *self = calloc(1, sizeof *self + (size_t)count * sizeof(entry));
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->budget = budget ? budget : system_available_memory() / 5 * 4;
    self->budget_was_given = budget;
    self->count = count;
    pthread_mutex_init(&self->lock, NULL);
    pthread_mutex_init(&self->card_lock, NULL);
    pthread_cond_init(&self->changed, NULL);
    for (int i = 0; i < count; i++)
        self->entries[i].listing = models[i];
    if (check_models(self, err) && load_first_models(self, err))
        return self;
    registry_destroy(self);
    return NULL;
}

void registry_destroy(registry *self) {
    if (!self)
        return;
    for (int i = 0; i < self->count; i++) {
        session_close(self->entries[i].run);
        json_decref(self->entries[i].card);
    }
    pthread_mutex_destroy(&self->card_lock);
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

int registry_count(const registry *self) {
    return self->count;
}

const model_listing *registry_listing(const registry *self, int index) {
    return &self->entries[index].listing;
}

const char *registry_name(const registry *self, int index) {
    return self->entries[index].listing.name;
}

const char *registry_listed_name(const registry *self, int index, int which) {
    const model_listing *listing = &self->entries[index].listing;
    return !which                                    ? listing->name
           : which <= listing->options.adapter_count ? listing->options.adapters[which - 1].name
                                                     : NULL;
}

const model_facts *registry_facts(const registry *self, int index) {
    return &self->entries[index].facts;
}

/* A provider's model has no file to open, and is never unloaded. */
json_t *registry_card(registry *self, int index, error *err) {
    entry *e = &self->entries[index];
    const session_options *options = &e->listing.options;
    pthread_mutex_lock(&self->card_lock);
    if (!e->card) {
        model *m = options->provider ? e->run->model : model_open(e->listing.path, err);
        e->card = m ? model_card_read(m, options, err) : NULL;
        model_close(options->provider ? NULL : m);
    }
    json_t *card = e->card;
    pthread_mutex_unlock(&self->card_lock);
    return card;
}

static name_place find_name(const registry *self, const char *name) {
    name_place found = find_exactly(self, name, strlen(name));
    return found.model < 0 && file_has_ending(name, ":latest")
               ? find_exactly(self, name, strlen(name) - strlen(":latest"))
               : found;
}

int registry_find_name(const registry *self, const char *name) {
    return find_name(self, name).model;
}

const char *registry_proper_name(const registry *self, int index, const char *asked) {
    const entry *e = &self->entries[index];
    name_place found = find_name(self, asked ? asked : "");
    return name_at(e, found.model == index && found.index > e->listing.aliases.count ? found.index : 0);
}

int registry_find(const registry *self, const char *name, model_job job) {
    int named = name ? registry_find_name(self, name) : -1, first = 0, able = 0;
    if (named >= 0)
        return named;
    for (int i = 0; i < self->count; i++)
        if ((job == JOB_ANY || self->entries[i].job == job) && !able++)
            first = i;
    /* A misspelt adapter must not get the plain model. */
    bool is_only = (able == 1 || self->count == 1) && !self->entries[first].listing.options.adapter_count;
    return is_only || !name || !*name ? first : -1;
}

model_status registry_status(registry *self, int index) {
    const entry *e = &self->entries[index];
    pthread_mutex_lock(&self->lock);
    model_status status = {.loaded = e->run,
                           .chats = e->chats,
                           .takes_images = e->takes_images,
                           .context = e->context,
                           .loads = e->loads};
    if (e->run) {
        status.engine = session_stats(e->run);
        status.gpu_bytes = e->run->device->device_bytes;
        status.seconds_left = MAX(e->unloads_at - system_seconds(), 0);
    }
    pthread_mutex_unlock(&self->lock);
    return status;
}
