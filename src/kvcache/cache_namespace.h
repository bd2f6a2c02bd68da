/* Everything but its tokens that a cached prefix depends on: the salt, the non-token inputs and, for a model
 * that needs it, the whole prompt. Sequences share pages and snapshots only within one namespace. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"
#include "base/sha256.h"

/* What a namespace is made from. A zeroed one is that of a plain request. */
typedef struct namespace_fields {
    const char *salt;      /* or NULL */
    const int32_t *prompt; /* only if the state at a position depends on later tokens too */
    size_t prompt_size;
    const tensor *inputs; /* the request's non-token inputs */
    size_t input_count;
    const char *const *declared_inputs; /* the names of those that the model takes */
    size_t declared_count;
    const digest *adapter; /* NULL, or the identity of the LoRA that it runs with */
} namespace_fields;

typedef struct cache_namespace {
    buffer key; /* all of those in full, so that equal bytes mean equal inputs */
    int users;
    uint64_t number;          /* once it is in a list: above 0, and never that of another, even a later one */
    struct page *first_pages; /* the roots of its tree of cached pages */
    struct cache_namespace *next, **link;
} cache_namespace;

/* Leaves *out NULL, and logs why, if the request's state may not be shared. */
bool cache_namespace_create(cache_namespace **out, const namespace_fields *fields, error *err);
/* Puts a new namespace in the list, or gives it up for the equal one that is there. */
cache_namespace *cache_namespace_intern(cache_namespace **list, cache_namespace *fresh);
/* Gives up a namespace for its counterpart in the list, which holds the states of sequences that are past the
 * backend's short_context. NULL, so that nothing is shared, for NULL or if memory runs out. */
cache_namespace *cache_namespace_for_long(cache_namespace **list, cache_namespace *of_short);
cache_namespace *cache_namespace_hold(cache_namespace *s);
/* NULL is fine. */
void cache_namespace_release(cache_namespace *s);
