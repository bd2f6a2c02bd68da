#include "cluster/manifest.h"

#include <stdio.h>
#include <string.h>

#include "hub/names.h"
#include "model/family.h"

enum {
    MANIFEST_VERSION = 1,
};

json_t *manifest_to_json(const manifest *stage) {
    return json_pack("{s:i, s:o, s:s, s:s, s:i, s:i, s:[i,i], s:i, s:i, s:s, s:s*}", "version",
                     MANIFEST_VERSION, "model", json_text(stage->model, strlen(stage->model)), "model_digest",
                     stage->model_digest, "split_id", stage->split_id, "stage_index", stage->index,
                     "stage_count", stage->count, "layer_range", stage->first, stage->end, "model_layers",
                     stage->layers, "vocabulary", stage->vocabulary, "source_sha256", stage->source,
                     "content_sha256", stage->content[0] ? stage->content : NULL);
}

/* An absent one is empty. */
static bool read_text(const json_t *object, const char *key, char *out, size_t size, error *err) {
    const json_t *value = json_member(object, key);
    if (value && (!json_is_string(value) || json_string_length(value) >= size))
        return fail(err, "%s must be a string of at most %zu bytes", key, size - 1);
    snprintf(out, size, "%s", value ? json_string_value(value) : "");
    return true;
}

static bool read_int(const json_t *value, const char *key, int *out, error *err) {
    json_int_t number = json_integer_value(value);
    if (!json_is_integer(value) || number < INT32_MIN || number > INT32_MAX)
        return fail(err, "%s is missing, or is not a whole number", key);
    *out = (int)number;
    return true;
}

static bool read_member(const json_t *object, const char *key, int *out, error *err) {
    return read_int(json_object_get(object, key), key, out, err);
}

static bool check_hash(const char *hash, const char *what, error *err) {
    if (!*hash)
        return fail(err, "the %s hash is empty", what);
    return name_is_hex(hash, SHA256_DIGITS) || fail(err, "the %s hash is not a SHA-256 in hex", what);
}

static bool check_numbers(const manifest *stage, error *err) {
    if (stage->count < 1)
        return fail(err, "the split has %d stages, and needs at least one", stage->count);
    if (stage->index < 0 || stage->index >= stage->count)
        return fail(err, "the stage index %d is out of range for %d stages", stage->index, stage->count);
    if (stage->first >= stage->end)
        return fail(err, "the layer range [%d, %d) is empty", stage->first, stage->end);
    if (stage->layers < stage->count || stage->layers > MODEL_MAX_LAYERS)
        return fail(err, "a model of %d layers cannot have %d stages", stage->layers, stage->count);
    if (stage->first < 0 || stage->end > stage->layers)
        return fail(err, "the layer range [%d, %d) is outside the model's %d layers", stage->first,
                    stage->end, stage->layers);
    return (stage->vocabulary > 0 && stage->vocabulary <= MODEL_MAX_VOCABULARY) ||
           fail(err, "a vocabulary of %d is out of range", stage->vocabulary);
}

bool manifest_from_json(manifest *out, const json_t *value, error *err) {
    const json_t *range = json_object_get(value, "layer_range");
    int version;
    memset(out, 0, sizeof *out);
    if (!read_member(value, "version", &version, err))
        return false;
    if (version != MANIFEST_VERSION)
        return fail(err, "the manifest has version %d, but this ingot reads %d", version, MANIFEST_VERSION);
    return read_text(value, "model", out->model, sizeof out->model, err) &&
           read_text(value, "model_digest", out->model_digest, sizeof out->model_digest, err) &&
           read_text(value, "split_id", out->split_id, sizeof out->split_id, err) &&
           read_text(value, "source_sha256", out->source, sizeof out->source, err) &&
           read_text(value, "content_sha256", out->content, sizeof out->content, err) &&
           read_member(value, "stage_index", &out->index, err) &&
           read_member(value, "stage_count", &out->count, err) &&
           read_member(value, "model_layers", &out->layers, err) &&
           read_member(value, "vocabulary", &out->vocabulary, err) &&
           read_int(json_array_get(range, 0), "layer_range", &out->first, err) &&
           read_int(json_array_get(range, 1), "layer_range", &out->end, err) && check_numbers(out, err) &&
           identity_check_split_id(out->split_id, err) && check_hash(out->source, "source", err);
}

bool manifest_read(manifest *out, const char *path, error *err) {
    error why;
    json_t *value = json_read_object(path, &why);
    bool ok = value && ((manifest_from_json(out, value, &why) && check_hash(out->content, "content", &why)) ||
                        fail_in(&why, "%s", path));
    json_decref(value);
    return ok || fail(err, "%s", why.message); /* a bad file is no mistake in usage */
}

bool manifest_compare(const manifest *found, const manifest *assigned, error *err) {
    if (strcmp(found->model_digest, assigned->model_digest) != 0)
        return fail(err, "wrong model digest: the shard has %s, not %s; it was cut from %.500s",
                    found->model_digest, assigned->model_digest, found->model);
    if (strcmp(found->split_id, assigned->split_id) != 0)
        return fail(err, "wrong split id: the shard belongs to %s, not %s", found->split_id,
                    assigned->split_id);
    if (found->index != assigned->index)
        return fail(err, "wrong stage index: the shard is stage %d, not %d; were two files swapped?",
                    found->index, assigned->index);
    if (found->count != assigned->count)
        return fail(err, "wrong stage count: the shard is one of %d, not of %d", found->count,
                    assigned->count);
    if (strcmp(found->source, assigned->source) != 0)
        return fail(err,
                    "the stages were cut from different source bytes (SHA-256 %.16s and %.16s); the model "
                    "has changed, so give every machine the same split",
                    found->source, assigned->source);
    if (found->first != assigned->first || found->end != assigned->end || found->layers != assigned->layers)
        return fail(err, "wrong layer range: the shard has [%d, %d) of %d layers, not [%d, %d) of %d",
                    found->first, found->end, found->layers, assigned->first, assigned->end,
                    assigned->layers);
    return found->vocabulary == assigned->vocabulary ||
           fail(err, "wrong vocabulary: the shard has %d tokens, not %d", found->vocabulary,
                assigned->vocabulary);
}

bool manifest_check_in_set(const manifest *set, int index, const assignment *wanted, error *err) {
    manifest assigned = set[0];
    if (wanted->model_digest[0])
        memcpy(assigned.model_digest, wanted->model_digest, sizeof assigned.model_digest);
    else
        identity_model_digest(set[0].model, assigned.model_digest);
    if (wanted->split_id[0])
        memcpy(assigned.split_id, wanted->split_id, sizeof assigned.split_id);
    assigned.index = index;
    assigned.count = wanted->count;
    assigned.first = index ? set[index - 1].end : 0;
    assigned.end = index == wanted->count - 1 ? assigned.layers : set[index].end;
    return manifest_compare(&set[index], &assigned, err);
}
