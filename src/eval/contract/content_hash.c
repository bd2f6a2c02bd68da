#include "eval/contract/content_hash.h"

#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"

json_t *json_digest(const digest *value) {
    char hex[DIGEST_HEX_SIZE];
    return json_string(digest_hex(value, hex));
}

json_t *json_string_list(const metadata *meta, const char *key) {
    const meta_entry *entry = meta_find_array(meta, key, META_STRING);
    json_t *list = json_array();
    for (size_t i = 0; entry && i < entry->count; i++)
        list = json_appended(list, json_text_of(((const meta_string *)entry->values)[i].data));
    return list;
}

/* Only Jansson's printer sorts, and only ours prints reals as other languages do. */
static json_t *with_sorted_keys(const json_t *value, error *err) {
    char *text = json_dumps(value, JSON_SORT_KEYS | JSON_ENCODE_ANY);
    json_t *sorted = text ? json_parse(text, strlen(text), "a hashed value", err) : json_made(NULL, err);
    free(text);
    return sorted;
}

bool json_hash(const json_t *value, char out[DIGEST_HEX_SIZE], error *err) {
    json_t *sorted = with_sorted_keys(value, err);
    if (!sorted)
        return false;
    buffer text = {0};
    digest hash;
    json_write(&text, sorted, 0);
    json_decref(sorted);
    bool ok = buffer_ok(&text, err) && sha256_bytes(text.data, text.size, &hash, err);
    if (ok)
        digest_hex(&hash, out);
    buffer_free(&text);
    return ok;
}

json_t *content_hash_add(json_t *object) {
    char hex[DIGEST_HEX_SIZE];
    if (json_hash(object, hex, NULL) && json_object_set_new(object, "sha256", json_string(hex)) == 0)
        return object;
    json_decref(object);
    return NULL;
}

bool content_hash_matches(const json_t *object) {
    const char *stated = json_member_string(object, "sha256");
    json_t *rest = json_deep_copy(object);
    json_object_del(rest, "sha256");
    char hex[DIGEST_HEX_SIZE];
    bool intact = stated && json_hash(rest, hex, NULL) && strcmp(hex, stated) == 0;
    json_decref(rest);
    return intact;
}

json_t *json_made(json_t *value, error *err) {
    if (!value)
        fail_memory(err);
    return value;
}

bool json_save(const char *path, const json_t *value, unsigned mode, error *err) {
    buffer text = {0};
    json_write(&text, value, 2);
    buffer_putc(&text, '\n');
    bool ok = buffer_ok(&text, err) && atomic_file_save(path, text.data, text.size, mode, err);
    buffer_free(&text);
    return ok;
}
