/* The models that a server offers: a list fixed at the start, loaded on demand within a memory budget. A
 * request only ever picks from this list. */
#pragma once

#include "server/guard.h"
#include "server/model_facts.h"
#include "session/request_defaults.h"
#include "session/session.h"

typedef struct registry registry;

/* What it points to must outlive the registry. */
typedef struct model_listing {
    const char *name;
    name_list aliases; /* further names */
    const char *path;  /* of a GGUF */
    session_options options;
    const request_defaults *defaults; /* or NULL */
    double idle_seconds;              /* after which it is unloaded; negative for never */
    bool is_optional;                 /* if it can't be served, it is left out with a warning */
    bool loads_at_start;              /* as the first one does */
} model_listing;

/* Checks every file and loads the first. `budget` is in bytes, for weights and cache pools together; 0 means
 * most of the available memory. A model with a provider is the only one, without a path or a budget. */
registry *registry_create(const model_listing *models, int count, uint64_t budget, error *err);
/* After every model is released. NULL is fine. */
void registry_destroy(registry *self);

int registry_count(const registry *self);
const model_listing *registry_listing(const registry *self, int index);
const char *registry_name(const registry *self, int index);
/* The names that a list of models shows for this one: its own, then its adapters', and then NULL. */
const char *registry_listed_name(const registry *self, int index, int which);
const model_facts *registry_facts(const registry *self, int index);
/* model_card_read(), once for each model and one at a time. The card lasts as long as the registry. */
json_t *registry_card(registry *self, int index, error *err);

typedef enum model_job {
    JOB_ANY,
    JOB_GENERATE,
    JOB_EMBED,
    JOB_RERANK,
} model_job;

/* The model with this name, alias or adapter, or -1. Ollama's ":latest" may follow it. */
int registry_find_name(const registry *self, const char *name);
/* The same, but an unknown name means the only model, or the only one that does the job, unless that has
 * adapters. No name (NULL or "") means the first that does the job. */
int registry_find(const registry *self, const char *name, model_job job);
/* What a reply calls the model that was found by `asked`: by that adapter's name, or else by its own. */
const char *registry_proper_name(const registry *self, int index, const char *asked);

/* Returns a model that stays loaded until it is released. To make room for it, the least recently used
 * models take no new requests, finish those that they have, and are unloaded. */
session *registry_acquire(registry *self, int index, cancel_token wait, error *err);
/* If no other request follows, the model stays loaded for `idle_seconds`: NaN for what its listing says, and
 * negative for ever. */
void registry_release(registry *self, int index, double idle_seconds);
/* Unloads a model now, if it is idle. */
void registry_expire(registry *self, int index);
/* Unloads the models whose time is up. Call it several times a second. */
void registry_unload_idle(registry *self);

typedef struct model_status {
    bool loaded;
    bool chats, takes_images;
    int context; /* the most tokens in a sequence */
    uint64_t loads;
    engine_stats engine; /* this and the rest: if loaded */
    uint64_t gpu_bytes;
    double seconds_left; /* until it is unloaded, if no request comes; may be infinite */
} model_status;

model_status registry_status(registry *self, int index);
