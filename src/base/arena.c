#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* ASan sees only whole chunks, so unused bytes are poisoned and a red zone follows each allocation. */
#if defined(__has_feature) && !defined(__SANITIZE_ADDRESS__)
#if __has_feature(address_sanitizer)
#define __SANITIZE_ADDRESS__ 1
#endif
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define GAP 1
#else
#define ASAN_POISON_MEMORY_REGION(start, size) ((void)0)
#define ASAN_UNPOISON_MEMORY_REGION(start, size) ((void)0)
#define GAP 0
#endif

enum {
    FIRST_CHUNK = 4096,
    LARGEST_CHUNK = 1 << 20,
};

struct arena_chunk {
    struct arena_chunk *next;
    size_t used, size;
    _Alignas(16) unsigned char data[];
};

static struct arena_chunk *add_chunk(arena *mem, size_t bytes) {
    size_t usual = MIN(MAX(mem->total, (size_t)FIRST_CHUNK), (size_t)LARGEST_CHUNK);
    if (mem->limit > mem->total)
        usual = MIN(usual, mem->limit - mem->total);
    size_t size = MAX(bytes, usual);
    if (mem->limit && mem->total + size > mem->limit)
        return NULL;
    struct arena_chunk *chunk = calloc(1, sizeof *chunk + size);
    if (!chunk)
        return NULL;
    chunk->size = size;
    ASAN_POISON_MEMORY_REGION(chunk->data, size);
    mem->total += size;
    /* A chunk for one large request has no room left, so it goes behind the chunk that is being filled. */
    struct arena_chunk **link = bytes >= usual && mem->chunks ? &mem->chunks->next : &mem->chunks;
    chunk->next = *link;
    *link = chunk;
    return chunk;
}

void *arena_alloc(arena *mem, size_t count, size_t size) {
    size_t bytes;
    if (!checked_mul(count, size, &bytes) || bytes > SIZE_MAX / 4)
        return NULL;
    bytes = ROUND_UP(bytes + GAP * !mem->limit, 16);
    struct arena_chunk *chunk = mem->chunks;
    if (!chunk || chunk->size - chunk->used < bytes)
        chunk = add_chunk(mem, bytes);
    if (!chunk)
        return NULL;
    ASAN_UNPOISON_MEMORY_REGION(chunk->data + chunk->used, count * size);
    chunk->used += bytes;
    return chunk->data + chunk->used - bytes;
}

char *arena_copy(arena *mem, const void *data, size_t size) {
    char *copy = size < SIZE_MAX ? arena_alloc(mem, size + 1, 1) : NULL;
    if (copy && size)
        memcpy(copy, data, size);
    return copy;
}

char *arena_printf(arena *mem, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *text = length < 0 ? NULL : arena_alloc(mem, (size_t)length + 1, 1);
    if (text) {
        va_start(args, format);
        vsnprintf(text, (size_t)length + 1, format, args);
        va_end(args);
    }
    return text;
}

void arena_free(arena *mem) {
    while (mem->chunks) {
        struct arena_chunk *next = mem->chunks->next;
        free(mem->chunks);
        mem->chunks = next;
    }
    mem->total = 0;
}
