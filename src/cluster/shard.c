#include "cluster/shard.h"

#include <stdlib.h>
#include <string.h>

#include "format/gguf_writer.h"
#include "hub/hub.h"

#define RPC_KEY "ingot.stage.tensor_order" /* where each tensor stood in the source */

static bool is_stage_key(const char *key) {
    return strcmp(key, MODEL_SHARD_KEY) == 0 || strcmp(key, RPC_KEY) == 0;
}

/* A vocabulary takes megabytes, and only the first stage reads text. */
static void copy_keys(metadata *to, const metadata *from, bool with_tokenizer) {
    for (size_t i = 0; i < from->entries.count; i++) {
        const meta_entry *entry = &from->entries.items[i];
        bool is_tokenizer = strncmp(entry->key, "tokenizer.", strlen("tokenizer.")) == 0 &&
                            strcmp(entry->key, MODEL_SUPPRESSED_KEY) != 0;
        if (!is_stage_key(entry->key) && (with_tokenizer || !is_tokenizer))
            meta_set(to, entry);
    }
}

static void set_manifest(metadata *meta, const manifest *stage) {
    json_t *value = manifest_to_json(stage);
    buffer text = {0};
    json_write(&text, value, 0);
    meta_set_string(meta, MODEL_SHARD_KEY, buffer_text(&text));
    meta->failed |= !value || text.failed;
    json_decref(value);
    buffer_free(&text);
}

bool shard_write(const char *path, const model *whole, manifest *stage, error *err) {
    const gguf *file = whole->file;
    tensor *tensors = calloc(file->tensor_count, sizeof *tensors);
    uint32_t *order = calloc(file->tensor_count, sizeof *order);
    metadata meta = {0};
    bool ok = (tensors && order) || fail_memory(err);
    size_t count = 0;
    for (size_t i = 0; ok && i < file->tensor_count; i++) {
        if (model_layers_need(whole, stage->first, stage->end, &file->tensors[i])) {
            order[count] = (uint32_t)i;
            tensors[count++] = file->tensors[i];
        }
    }
    stage->content[0] = 0;
    copy_keys(&meta, &file->meta, stage->index == 0);
    set_manifest(&meta, stage);
    meta_set_array(&meta, RPC_KEY, META_U32, order, count);
    digest content;
    ok = ok && gguf_save(path, &meta, tensors, count, err) && sha256_file(path, &content, err);
    if (ok)
        digest_hex(&content, stage->content);
    meta_free(&meta);
    free(tensors);
    free(order);
    return ok;
}

static bool read_own_manifest(manifest *out, const gguf *file, error *err) {
    const char *text = meta_get_string(&file->meta, MODEL_SHARD_KEY);
    json_t *value = text ? json_parse(text, strlen(text), MODEL_SHARD_KEY, NULL) : NULL;
    bool ok = value && manifest_from_json(out, value, NULL);
    json_decref(value);
    return ok || fail(err, "%s: is not a stage that this ingot can read; split the model again", file->path);
}

static bool check_content(const char *path, const manifest *stage, error *err) {
    digest found;
    char hex[DIGEST_HEX_SIZE];
    return hub_file_sha256(path, &found, err) &&
           (strcmp(digest_hex(&found, hex), stage->content) == 0 ||
            fail(err, "%s: wrong content hash: its SHA-256 is %s, not %s; copy or download it again", path,
                 hex, stage->content));
}

/* An intact file of another stage is recognised by its header. A damaged one is recognised by its hash, even
 * where its header cannot be read. */
model *shard_open(const char *path, const manifest *stage, error *err) {
    error unreadable;
    manifest own;
    gguf *file = gguf_open(path, &unreadable);
    bool readable = file && read_own_manifest(&own, file, &unreadable);
    if ((!readable || manifest_compare(&own, stage, err) || fail_in(err, "%s", path)) &&
        check_content(path, stage, err) && (readable || fail(err, "%s", unreadable.message)))
        return model_adopt_layers(file, stage->first, stage->end, stage->vocabulary, err);
    gguf_close(file);
    return NULL;
}

/* Puts each tensor at its index in the source. One that several stages hold is written to the same index each
 * time. */
static bool gather_tensors(tensor *all, size_t room, size_t *count, const gguf *file, error *err) {
    const meta_entry *order = meta_find_array(&file->meta, RPC_KEY, META_U32);
    for (size_t i = 0; i < file->tensor_count; i++) {
        size_t at = order && i < order->count ? ((const uint32_t *)order->values)[i] : room;
        if (at >= room || (all[at].name && strcmp(all[at].name, file->tensors[i].name) != 0))
            return fail(err, "%s: " RPC_KEY " is damaged; split the model again", file->path);
        *count += !all[at].name;
        all[at] = file->tensors[i];
    }
    return true;
}

bool shard_join(const char *path, model *const *shards, int count, error *err) {
    size_t room = 1, found = 0;
    for (int i = 0; i < count; i++)
        room += shards[i]->file->tensor_count;
    tensor *all = calloc(room, sizeof *all);
    bool ok = all || fail_memory(err);
    for (int i = 0; ok && i < count; i++)
        ok = gather_tensors(all, room, &found, shards[i]->file, err);
    for (size_t i = 0; ok && i < found; i++)
        ok = all[i].name || fail(err, "no stage holds the model's tensor number %zu; split it again", i);
    metadata meta = {0};
    copy_keys(&meta, &shards[0]->file->meta, true);
    ok = ok && gguf_save(path, &meta, all, found, err);
    meta_free(&meta);
    free(all);
    return ok;
}
