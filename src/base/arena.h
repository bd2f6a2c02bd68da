/* Many allocations with one lifetime. A zeroed arena is empty and ready. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct arena {
    struct arena_chunk *chunks;
    size_t total; /* bytes taken from the system */
    size_t limit; /* allocations fail once `total` would pass it; 0 means no limit */
} arena;

/* Zeroed and 16-byte aligned. NULL on overflow, past the limit or out of memory. */
void *arena_alloc(arena *mem, size_t count, size_t size);
#define ARENA_NEW(mem, type, count) ((type *)arena_alloc(mem, count, sizeof(type)))

/* A copy of `size` bytes, followed by a NUL. */
char *arena_copy(arena *mem, const void *data, size_t size);
char *arena_printf(arena *mem, const char *format, ...) PRINTF_LIKE(2, 3);

/* Frees everything; the arena can be used again. */
void arena_free(arena *mem);
