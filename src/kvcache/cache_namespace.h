/* Everything but its tokens that a cached state depends on: the salt, the non-token inputs and, for a model
 * that needs it, the whole prompt. States are shared only within a scope. */
#pragma once

#include "engine/engine.h"

typedef struct cache_namespace {
    buffer key; /* all of those in full, so that equal bytes mean equal inputs */
    int users;
    struct page *first_pages; /* the roots of its tree of cached pages */
    struct cache_namespace *next, **link;
} cache_namespace;

/* Leaves *out NULL, and logs why, if the request's state may not be shared. */
bool cache_namespace_create(cache_namespace **out, const engine_model *parts, const engine_request *request,
                            error *err);
/* Puts a new scope in the list, or gives it up for the equal one that is there. */
cache_namespace *cache_namespace_intern(cache_namespace **list, cache_namespace *fresh);
/* Gives up a namespace for its twin in the list, which holds the states of sequences that are past the
 * backend's short_context. NULL, so that nothing is shared, for NULL or if memory runs out. */
cache_namespace *cache_namespace_for_long(cache_namespace **list, cache_namespace *of_short);
cache_namespace *cache_namespace_hold(cache_namespace *s);
/* NULL is fine. */
void cache_namespace_release(cache_namespace *s);
