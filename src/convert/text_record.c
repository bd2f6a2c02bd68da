#include "convert/text_record.h"

#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/util.h"
#include "convert/provenance.h"
#include "format/imatrix.h"
#include "hub/hub.h"
#include "hub/names.h"

#define MAGIC "INGOTTXT"
#define NO_RECORD "unknown"

enum {
    RECORD_VERSION = 1,
};

typedef struct record_header {
    char magic[8];
    uint64_t version, count;
} record_header;

/* The keys of version 0.1.0. The first two hold a hash of every 8 tokens, in order. */
static const char *const embedded_keys[] = {"ingot.calibration.short_spans", "ingot.imatrix.short_spans",
                                            "ingot.calibration.spans", "ingot.imatrix.spans",
                                            "ingot.calibration.sha256"};

enum {
    HALF_WINDOW_KEYS = 2,
};

/* With `create`, also makes the folder. NULL on failure. */
static const char *record_path(const char *id, bool create, arena *mem, error *err) {
    const char *cache = hub_ingot_cache(mem, err);
    if (!cache)
        return NULL;
    const char *folder = arena_printf(mem, "%s/calibration", cache);
    const char *path = folder ? arena_printf(mem, "%s/%s.record", folder, id) : NULL;
    bool ok = (path || fail_memory(err)) &&
              (!create || (file_make_folders(cache, 0777, err) && file_make_folders(folder, 0700, err)));
    return ok ? path : NULL;
}

static bool write_record(const char *path, const window_list *windows, error *err) {
    record_header header = {.version = RECORD_VERSION, .count = windows->count};
    memcpy(header.magic, MAGIC, sizeof header.magic);
    size_t size = windows->count * sizeof *windows->items;
    atomic_file file = {0};
    bool ok = atomic_file_create(&file, path, sizeof header + size, 0600, err) &&
              atomic_file_write(&file, &header, sizeof header, err) &&
              (!size || atomic_file_write(&file, windows->items, size, err)) &&
              atomic_file_commit(&file, true, err);
    atomic_file_discard(&file);
    return ok;
}

void text_record_save(const digest *id, const window_list *windows) {
    arena mem = {0};
    error why;
    char hex[DIGEST_HEX_SIZE];
    const char *path = record_path(digest_hex(id, hex), true, &mem, &why);
    if (path && write_record(path, windows, &why))
        log_line(LOG_NOTE, "the private record of the calibration text is %s", path);
    else
        log_line(LOG_WARN,
                 "no record of the calibration text was kept, so `ingot eval` needs --calibration: %s",
                 why.message);
    arena_free(&mem);
}

static void append_ids(metadata *meta, const meta_string *ids, size_t count) {
    const meta_entry *earlier = meta_find_array(meta, TEXT_RECORDS_KEY, META_STRING);
    size_t kept = earlier ? earlier->count : 0;
    meta_string *all = ARENA_NEW(&meta->mem, meta_string, kept + count);
    meta->failed |= !all;
    if (!all)
        return;
    if (kept)
        memcpy(all, earlier->values, kept * sizeof *all);
    memcpy(all + kept, ids, count * sizeof *all);
    meta_set_array(meta, TEXT_RECORDS_KEY, META_STRING, all, kept + count);
}

void text_record_name(metadata *meta, const digest *id) {
    char hex[DIGEST_HEX_SIZE];
    const char *name = id ? digest_hex(id, hex) : NO_RECORD;
    append_ids(meta, &(meta_string){name, strlen(name)}, 1);
}

void text_record_name_all(metadata *meta, const metadata *from) {
    const meta_entry *ids = meta_find_array(from, TEXT_RECORDS_KEY, META_STRING);
    if (ids && ids->count)
        append_ids(meta, ids->values, ids->count);
}

bool text_record_is_embedded(const metadata *meta) {
    for (size_t i = 0; i < COUNT_OF(embedded_keys); i++)
        if (meta_find(meta, embedded_keys[i]))
            return true;
    return false;
}

void text_record_warn_if_embedded(const gguf *file) {
    if (text_record_is_embedded(&file->meta))
        log_line(
            LOG_WARN,
            "%s: holds hashes from which its calibration text can be guessed; before you publish the model, "
            "run `ingot patch` on it",
            file->path);
}

/* Embedded hashes give one window in eight. *found says whether there were any. */
static bool add_embedded(window_list *out, const metadata *meta, bool *found, error *err) {
    *found = false;
    for (size_t key = 0; key < HALF_WINDOW_KEYS; key++) {
        const meta_entry *entry = meta_find_array(meta, embedded_keys[key], META_U32);
        *found |= entry != NULL;
        for (size_t i = 1; entry && i < entry->count; i++) {
            const uint32_t *halves = entry->values;
            if (!array_push(out, window_hash_of(halves[i - 1], halves[i])))
                return fail_memory(err);
        }
    }
    return true;
}

static bool save_embedded(metadata *meta, const gguf *file, error *err) {
    window_list windows = {0};
    digest id;
    bool found;
    bool ok = add_embedded(&windows, &file->meta, &found, err) &&
              (!found || provenance_sample_tensors(file, &id, err));
    if (ok && found) {
        text_record_save(&id, &windows);
        text_record_name(meta, &id);
    }
    free(windows.items);
    return ok && (!meta->failed || fail_memory(err));
}

static bool says_it_was_calibrated(const metadata *meta) {
    return meta_find(meta, "quantize.imatrix.entries_count") || meta_find(meta, "ingot.calibration.tokens");
}

bool text_record_inherit(metadata *meta, const gguf *file, error *err) {
    if (says_it_was_calibrated(&file->meta) && !meta_find(&file->meta, TEXT_RECORDS_KEY) &&
        !text_record_is_embedded(&file->meta))
        text_record_name(meta, NULL);
    text_record_name_all(meta, &file->meta);
    return save_embedded(meta, file, err);
}

bool text_record_strip(gguf *file, error *err) {
    metadata *meta = &file->meta;
    if (!text_record_is_embedded(meta))
        return true;
    if (!save_embedded(meta, file, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(embedded_keys); i++)
        meta_remove(meta, embedded_keys[i]);
    meta_remove(meta, "quantize.imatrix.dataset");
    if (meta_find(meta, IMATRIX_DATASETS_KEY))
        imatrix_set_datasets(meta);
    log_line(LOG_NOTE, "%s: leaving out the hashes and the name of its calibration text", file->path);
    return !meta->failed || fail_memory(err);
}

static bool has_magic(const mapped_file *file) {
    return file->size >= sizeof(record_header) && memcmp(file->data, MAGIC, strlen(MAGIC)) == 0;
}

bool text_record_has_magic(const char *path) {
    mapped_file file = {0};
    bool found = file_map(&file, path, NULL) && has_magic(&file);
    file_unmap(&file);
    return found;
}

static bool read_mapped(window_list *out, const mapped_file *file, error *err) {
    record_header header = {0};
    if (has_magic(file))
        memcpy(&header, file->data, sizeof header);
    size_t size = file->size - MIN(file->size, sizeof header), count = size / sizeof *out->items;
    if (header.version != RECORD_VERSION || header.count != count)
        return fail(err, "%s: is not a whole record of calibration text; remove it", file->path);
    if (!array_reserve(out, out->count + count))
        return fail_memory(err);
    if (count)
        memcpy(out->items + out->count, file->data + sizeof header, count * sizeof *out->items);
    out->count += count;
    return true;
}

bool text_record_read(window_list *out, const char *path, error *err) {
    mapped_file file = {0};
    bool ok = file_map(&file, path, err) && read_mapped(out, &file, err);
    file_unmap(&file);
    return ok;
}

bool text_record_find(window_list *out, const metadata *meta, text_knowledge *knowledge, error *err) {
    const meta_entry *ids = meta_find_array(meta, TEXT_RECORDS_KEY, META_STRING);
    bool embedded, ok = add_embedded(out, meta, &embedded, err);
    /* Only a file of ours can show that it was not calibrated. */
    bool is_plain = meta_find(meta, "ingot.recipe") && !says_it_was_calibrated(meta);
    *knowledge = embedded || (ids && ids->count) ? TEXT_RECORDED : is_plain ? TEXT_NONE : TEXT_UNKNOWN;
    arena mem = {0};
    for (size_t i = 0; ok && ids && i < ids->count; i++) {
        const char *id = ((const meta_string *)ids->values)[i].data;
        const char *path = name_is_hex(id, SHA256_DIGITS) ? record_path(id, false, &mem, NULL) : NULL;
        if (path && file_exists(path))
            ok = text_record_read(out, path, err);
        else
            *knowledge = TEXT_UNKNOWN;
    }
    arena_free(&mem);
    return ok;
}
