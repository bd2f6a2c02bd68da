/* Growing memory: a byte buffer, and arrays of any type. Zeroed ones are empty and ready. */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* `data` is NULL until the first append, then always NUL-terminated. Running out of memory sets `failed` and
 * turns later appends into no-ops, so a caller checks once, at the end. */
typedef struct buffer {
    char *data;
    size_t size, capacity;
    bool failed;
} buffer;

/* Adds `size` uninitialised bytes and returns them, or NULL. */
void *buffer_extend(buffer *buf, size_t size);
void buffer_append(buffer *buf, const void *data, size_t size);
void buffer_puts(buffer *buf, const char *text);
void buffer_putc(buffer *buf, char c);
void buffer_printf(buffer *buf, const char *format, ...) PRINTF_LIKE(2, 3);
/* Keeps the first `size` bytes. */
void buffer_truncate(buffer *buf, size_t size);
/* Removes the first `size` bytes. */
void buffer_consume(buffer *buf, size_t size);
void buffer_free(buffer *buf);

static inline const char *buffer_text(const buffer *buf) {
    return buf->data ? buf->data : "";
}

static inline bool buffer_ok(const buffer *buf, error *err) {
    return !buf->failed || fail_memory(err);
}

/* typedef ARRAY(int32_t) token_list; release with free(list.items). */
#define ARRAY(type)                                                                                          \
    struct {                                                                                                 \
        type *items;                                                                                         \
        size_t count, capacity;                                                                              \
    }

/* Both are false when memory runs out, and then leave the array as it was. */
#define array_reserve(array, wanted)                                                                         \
    ((wanted) <= (array)->capacity ||                                                                        \
     array_grow(&(array)->items, &(array)->capacity, wanted, sizeof *(array)->items))
#define array_push(array, ...)                                                                               \
    (array_reserve(array, (array)->count + 1) && ((array)->items[(array)->count++] = __VA_ARGS__, true))

bool array_grow(void *items_pointer, size_t *capacity, size_t wanted, size_t item_size);
