/* Object keys with a length, which Jansson has from 2.14 on. Ubuntu 22.04 ships 2.13, where a key can't hold
 * a NUL: parsing leaves U+FDD0 U+FDEF in its place, and the functions here end a key at it. */
#pragma once

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#define JSON_KEYS_HOLD_NUL (JANSSON_VERSION_HEX >= 0x020e00)

#if !JSON_KEYS_HOLD_NUL

#define json_object_keylen_foreach(object, key, size, value)                                                 \
    for ((key) = json_object_iter_key(json_object_iter(object));                                             \
         (key) && ((size) = strlen(key), (value) = json_object_iter_value(json_object_key_to_iter(key)));    \
         (key) = json_object_iter_key(json_object_iter_next(object, json_object_key_to_iter(key))))

static inline size_t json_object_iter_key_len(void *iterator) {
    return strlen(json_object_iter_key(iterator));
}

static inline json_t *json_object_getn(const json_t *object, const char *key, size_t size) {
    char *ended = key ? strndup(key, size) : NULL;
    json_t *value = json_object_get(object, ended);
    free(ended);
    return value;
}

static inline int json_object_setn_new(json_t *object, const char *key, size_t size, json_t *value) {
    char *ended = key ? strndup(key, size) : NULL;
    int status = json_object_set_new(object, ended, value);
    free(ended);
    return status;
}

#endif
