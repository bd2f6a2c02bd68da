/* Who may use the server. A browser sends Origin with whatever a page posts, and a page that points its own
 * name at 127.0.0.1 still sends that name as Host, so checking both keeps web pages out. */
#pragma once

#include "server/problem.h"

typedef struct name_list {
    const char *const *items;
    size_t count;
} name_list;

typedef struct guard {
    name_list keys;    /* with none, no key is needed */
    name_list origins; /* "*" allows any */
    name_list hosts;   /* allowed besides localhost and addresses; "*" allows any */
} guard;

/* Each takes the header's value, or NULL if the request has none. */
bool guard_check_host(const guard *self, const char *host, problem *why);
bool guard_check_origin(const guard *self, const char *origin, problem *why);
bool guard_check_key(const guard *self, const char *authorization, const char *api_key, problem *why);
