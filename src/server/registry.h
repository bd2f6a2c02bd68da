/* The models that a server offers: a list fixed at the start, loaded on demand within a memory budget. A
 * request only ever picks from this list. */
#pragma once

#include "session/session.h"

typedef struct registry registry;

/* These two strings must outlive the registry. */
typedef struct model_listing {
    const char *name;
    const char *path; /* of a GGUF */
} model_listing;

/* Checks every file and loads the first. `budget` is in bytes, for weights and cache pools together; 0 means
 * most of the available memory. With `options->provider` there is one model, without a path or a budget. */
registry *registry_create(const model_listing *models, int count, const session_options *options,
                          uint64_t budget, error *err);
/* After every model is released. NULL is fine. */
void registry_destroy(registry *self);

int registry_count(const registry *self);
const char *registry_name(const registry *self, int index);

typedef enum model_job {
    JOB_ANY,
    JOB_GENERATE,
    JOB_EMBED,
    JOB_RERANK,
} model_job;

/* The model of that name, or -1. An unknown name means the only model, or the only one that does the job. No
 * name (NULL or "") means the first that does the job. */
int registry_find(const registry *self, const char *name, model_job job);

/* Returns a model that stays loaded until it is released. To make room for it, the least recently used
 * models take no new requests, finish those that they have, and are unloaded. */
session *registry_acquire(registry *self, int index, cancel_token wait, error *err);
void registry_release(registry *self, int index);

typedef struct model_status {
    bool loaded;
    int context; /* the most tokens in a sequence */
    uint64_t loads;
    engine_stats engine; /* if loaded */
} model_status;

model_status registry_status(registry *self, int index);
