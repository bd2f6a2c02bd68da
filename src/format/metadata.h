/* GGUF's typed key-value metadata, as read from a file or gathered for one. */
#pragma once

#include <stdint.h>

#include "base/arena.h"
#include "base/buffer.h"

/* Numbered as GGUF numbers them. */
typedef enum meta_type {
    META_U8,
    META_I8,
    META_U16,
    META_I16,
    META_U32,
    META_I32,
    META_F32,
    META_BOOL,
    META_STRING,
    META_ARRAY,
    META_U64,
    META_I64,
    META_F64,
} meta_type;

/* NUL-terminated, and may hold NULs too. */
typedef struct meta_string {
    const char *data;
    size_t size;
} meta_string;

typedef struct meta_entry {
    const char *key;
    meta_type type; /* of the elements, so never META_ARRAY */
    bool is_array;
    size_t count;       /* 1 for a scalar */
    const void *values; /* an aligned C array of the type: uint8_t for META_BOOL, meta_string for strings */
} meta_entry;

/* Entries keep the order in which they were first set. A zeroed one is empty. Setters copy what they are
 * given; running out of memory sets `failed`, so a caller checks once, at the end. */
typedef struct metadata {
    ARRAY(meta_entry) entries;
    ARRAY(uint32_t) slots; /* a hash table of entry numbers, from 1 */
    uint64_t seed;
    arena mem;
    bool failed;
} metadata;

void meta_free(metadata *meta);

/* "u32", "string" and so on. */
const char *meta_type_name(meta_type type);
/* Of one element of meta_entry.values. */
size_t meta_type_size(meta_type type);

const meta_entry *meta_find(const metadata *meta, const char *key);
/* NULL unless the key holds an array of that type. */
const meta_entry *meta_find_array(const metadata *meta, const char *key, meta_type type);
/* NULL unless the key holds one string. */
const char *meta_get_string(const metadata *meta, const char *key);
/* False, leaving *out alone, unless the key holds one integer of any width (or, for a real, any number). */
bool meta_get_int(const metadata *meta, const char *key, int64_t *out);
bool meta_get_real(const metadata *meta, const char *key, double *out);
bool meta_get_bool(const metadata *meta, const char *key, bool *out);
/* The same for one element of an entry; false past its end. */
bool meta_int_at(const meta_entry *entry, size_t index, int64_t *out);
bool meta_real_at(const meta_entry *entry, size_t index, double *out);

void meta_set(metadata *meta, const meta_entry *entry);
/* Sets every entry of `from`. */
void meta_set_all(metadata *meta, const metadata *from);
void meta_set_scalar(metadata *meta, const char *key, meta_type type, const void *value);
void meta_set_array(metadata *meta, const char *key, meta_type type, const void *values, size_t count);
void meta_set_string(metadata *meta, const char *key, const char *value);
void meta_set_u32(metadata *meta, const char *key, uint32_t value);
void meta_set_f32(metadata *meta, const char *key, float value);
void meta_set_bool(metadata *meta, const char *key, bool value);
/* False if the key was absent. */
bool meta_remove(metadata *meta, const char *key);
