#include "search/source_files.h"

#include <string.h>

#include "base/util.h"
#include "convert/provenance.h"
#include "eval/contract/content_hash.h"

static const struct {
    const char *member, *names_key, *hashes_key;
} kinds[] = {{"model", "ingot.source.files", "ingot.source.sha256"},
             {"lora", "ingot.lora.files", "ingot.lora.sha256"}};

static bool hash_metadata(const metadata *meta, digest *out, error *err) {
    sha256 hash = {0};
    for (const meta_entry *e = meta->entries.items; e < meta->entries.items + meta->entries.count; e++) {
        if (provenance_is_key(e->key))
            continue;
        sha256_add(&hash, e->key, strlen(e->key) + 1);
        if (e->type != META_STRING)
            sha256_add(&hash, e->values, e->count * meta_type_size(e->type));
        for (size_t i = 0; e->type == META_STRING && i < e->count; i++) {
            const meta_string *text = (const meta_string *)e->values + i;
            sha256_add(&hash, text->data, text->size + 1);
        }
    }
    return sha256_finish(&hash, out, err);
}

json_t *source_files_describe(const reference *ref, error *err) {
    const metadata *meta = &ref->model->file->meta;
    digest hash;
    if (!hash_metadata(meta, &hash, err))
        return NULL;
    json_t *files = json_pack("{so}", "metadata", json_digest(&hash));
    for (size_t i = 0; ref->converted && i < COUNT_OF(kinds); i++)
        json_put(&files, kinds[i].member, json_string_list(meta, kinds[i].names_key));
    return json_made(files, err);
}

static bool is_listed(const json_t *names, const char *name) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *listed = json_string_value(json_array_get(names, i));
        if (listed && strcmp(listed, name) == 0)
            return true;
    }
    return false;
}

bool source_files_identify(const reference *ref, const json_t *now, const json_t *earlier, digest *identity,
                           error *err) {
    /* An adapter changes the weights even where it leaves the metadata alone. */
    if (!ref->converted || !json_equal(json_member(now, "metadata"), json_member(earlier, "metadata")) ||
        !json_array_size(json_member(now, "lora")) != !json_array_size(json_member(earlier, "lora")))
        return true;
    const metadata *meta = &ref->model->file->meta;
    sha256 all = {0};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        const meta_entry *names = meta_find_array(meta, kinds[i].names_key, META_STRING);
        const meta_entry *hashes = meta_find_array(meta, kinds[i].hashes_key, META_STRING);
        for (size_t k = 0; names && hashes && k < MIN(names->count, hashes->count); k++) {
            const meta_string *name = (const meta_string *)names->values + k,
                              *hex = (const meta_string *)hashes->values + k;
            if (is_listed(json_member(earlier, kinds[i].member), name->data))
                sha256_add(&all, hex->data, hex->size);
        }
    }
    return sha256_finish(&all, identity, err);
}

static void keep_listed(path_list *files, const json_t *names) {
    size_t kept = 0;
    for (size_t i = 0; i < files->count; i++)
        if (!names || is_listed(names, file_base_name(files->items[i])))
            files->items[kept++] = files->items[i];
    files->count = kept;
}

void source_files_narrow(source *src, const json_t *earlier) {
    keep_listed(&src->files, json_member(earlier, kinds[0].member));
    keep_listed(&src->adapter_files, json_member(earlier, kinds[1].member));
}
