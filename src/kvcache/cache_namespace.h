/* Everything but its tokens that a cached state depends on: the salt, the non-token inputs and, for a model
 * that needs it, the whole prompt. States are shared only within a scope. */
#pragma once

#include "engine/engine.h"

typedef struct scope {
    buffer key; /* all of those in full, so that equal bytes mean equal inputs */
    int users;
    struct page *first_pages; /* the roots of its tree of cached pages */
    struct scope *next, **link;
} scope;

/* Leaves *out NULL, and logs why, if the request's state may not be shared. */
bool scope_create(scope **out, const engine_model *parts, const engine_request *request, error *err);
/* Puts a new scope in the list, or gives it up for the equal one that is there. */
scope *scope_intern(scope **list, scope *fresh);
scope *scope_hold(scope *s);
/* NULL is fine. */
void scope_release(scope *s);
