/* Numbers byte strings from 0, in the order in which they are first seen. */
#pragma once

#include "grammar/budget.h"

typedef struct interned {
    const void *key; /* a NUL-terminated, aligned copy that lasts as long as the interner */
    uint32_t size, hash;
    void *value; /* the caller's; NULL at first */
} interned;

/* Set `cost` and zero the rest. */
typedef struct interner {
    budget *cost;
    ARRAY(interned) entries;
    uint32_t *slots; /* an entry's number plus one */
    size_t slot_count;
    arena keys;
} interner;

/* False once the budget is spent. */
bool intern(interner *table, const void *key, size_t size, uint32_t *id);
void interner_free(interner *table);
