#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

bool array_grow(void *items_pointer, size_t *capacity, size_t wanted, size_t item_size) {
    size_t count = MAX(wanted, *capacity + *capacity / 2 + 16), bytes;
    if (!checked_mul(count, item_size, &bytes) || bytes > SIZE_MAX / 4)
        return false;
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    items = realloc(items, bytes);
    if (!items)
        return false;
    memcpy(items_pointer, &items, sizeof items);
    *capacity = count;
    return true;
}

void *buffer_extend(buffer *buf, size_t size) {
    if (buf->failed || size > SIZE_MAX / 4 ||
        (buf->size + size >= buf->capacity &&
         !array_grow(&buf->data, &buf->capacity, buf->size + size + 1, 1))) {
        buf->failed = true;
        return NULL;
    }
    buf->size += size;
    buf->data[buf->size] = 0;
    return buf->data + buf->size - size;
}

void buffer_append(buffer *buf, const void *data, size_t size) {
    void *room = buffer_extend(buf, size);
    if (room && size)
        memcpy(room, data, size);
}

void buffer_puts(buffer *buf, const char *text) {
    buffer_append(buf, text, strlen(text));
}

void buffer_putc(buffer *buf, char c) {
    buffer_append(buf, &c, 1);
}

void buffer_printf(buffer *buf, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *room = buffer_extend(buf, length < 0 ? SIZE_MAX : (size_t)length);
    if (room) {
        va_start(args, format);
        vsnprintf(room, (size_t)length + 1, format, args);
        va_end(args);
    }
}

void buffer_truncate(buffer *buf, size_t size) {
    if (size < buf->size) {
        buf->size = size;
        buf->data[size] = 0;
    }
}

void buffer_consume(buffer *buf, size_t size) {
    if (size < buf->size)
        memmove(buf->data, buf->data + size, buf->size - size);
    buffer_truncate(buf, buf->size - MIN(size, buf->size));
}

void buffer_free(buffer *buf) {
    free(buf->data);
    *buf = (buffer){0};
}
