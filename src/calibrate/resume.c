#include "calibrate/resume.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/folder.h"
#include "base/system.h"
#include "convert/provenance.h"

enum {
    KEPT_SECONDS = 14 * 24 * 3600,
};

bool resume_extend_key(digest *key, const void *data, size_t size, error *err) {
    sha256 hash = {0};
    sha256_add(&hash, key, sizeof *key);
    sha256_add(&hash, data, size);
    return sha256_finish(&hash, key, err);
}

static bool identify(digest *identity, const source *src, const char *own_path, error *err) {
    provenance inputs;
    bool ok = provenance_open(&inputs, src, NULL, err) && sha256_file(own_path, identity, err);
    for (size_t i = 0; ok && i < inputs.inputs.count; i++)
        ok = report_continue(err) && provenance_advance(&inputs, i, 1, err) &&
             resume_extend_key(identity, &inputs.inputs.items[i].value, sizeof(digest), err);
    provenance_close(&inputs);
    return ok;
}

static void remove_abandoned(resume_store *store) {
    folder_listing entries = {0};
    bool listed = folder_list(&entries, store->folder, &store->mem, NULL);
    for (size_t i = 0; listed && i < entries.count; i++) {
        folder_usage usage = {0};
        if (folder_measure(entries.paths[i], &usage, NULL) && usage.modified < time(NULL) - KEPT_SECONDS)
            unlink(entries.paths[i]);
    }
}

static void stop_saving(resume_store *store, const error *why) {
    log_line(LOG_WARN, "if this run is interrupted, its work from here on is lost: %s", why->message);
    store->read_only = true;
}

bool resume_open(resume_store *store, const source *src, error *err) {
    *store = (resume_store){0};
    error why;
    char own_path[PATH_MAX];
    const char *cache = hub_ingot_cache(&store->mem, &why);
    const char *folder = cache ? arena_printf(&store->mem, "%s/resume", cache) : NULL;
    if (cache && !folder)
        return fail_memory(err);
    if (!cache || !file_make_folders(cache, 0777, &why) || !file_make_folders(folder, 0700, &why) ||
        !(system_program_path(own_path, sizeof own_path) || fail(&why, "cannot find this program's file"))) {
        stop_saving(store, &why);
        return true;
    }
    store->cache = cache;
    store->folder = folder;
    remove_abandoned(store);
    return identify(&store->identity, src, own_path, err);
}

void resume_close(resume_store *store, bool finished) {
    for (size_t i = 0; finished && i < store->used.count; i++)
        unlink(store->used.items[i]);
    free(store->used.items);
    arena_free(&store->mem);
    *store = (resume_store){0};
}

/* NULL if there is no folder, or no memory. */
static const char *use_path(resume_store *store, const digest *key, size_t part) {
    char hex[DIGEST_HEX_SIZE];
    const char *path = store->folder
                           ? arena_printf(&store->mem, "%s/%s-%zu", store->folder, digest_hex(key, hex), part)
                           : NULL;
    return path && array_push(&store->used, path) ? path : NULL;
}

bool resume_begin_save(resume_entry *e, resume_store *store, const digest *key, size_t part) {
    *e = (resume_entry){.store = store, .saving = true};
    const char *path = store->read_only ? NULL : use_path(store, key, part);
    e->failed = path && !atomic_file_create(&e->out, path, 0, 0600, &e->why);
    return path != NULL;
}

/* An entry ends with the SHA-256 of all before that. */
static bool is_whole(const mapped_file *file) {
    sha256 hash = {0};
    digest found, stored;
    uint64_t size = file->size - sizeof stored;
    bool ok = file->size >= sizeof stored && file_read_at(file, size, &stored, sizeof stored, NULL) &&
              sha256_add_file(&hash, file, size, NULL, NULL);
    return sha256_finish(&hash, &found, NULL) && ok && memcmp(&found, &stored, sizeof found) == 0;
}

bool resume_begin_load(resume_entry *e, resume_store *store, const digest *key, size_t part) {
    *e = (resume_entry){.store = store};
    const char *path = use_path(store, key, part);
    if (!path || !file_exists(path) || !file_map(&e->in, path, NULL) || !is_whole(&e->in)) {
        file_unmap(&e->in);
        return false;
    }
    if (!store->has_resumed)
        log_line(LOG_NOTE, "resuming with the work that is kept in %s", store->folder);
    store->has_resumed = true;
    return true;
}

void resume_transfer(resume_entry *e, void *data, size_t size) {
    if (e->failed || !size)
        return;
    if (e->saving)
        sha256_add(&e->hash, data, size);
    e->failed = e->saving ? !atomic_file_write(&e->out, data, size, &e->why)
                          : !file_read_at(&e->in, e->at, data, size, &e->why);
    e->at += size;
}

bool resume_end(resume_entry *e, error *err) {
    if (!e->saving) {
        file_unmap(&e->in);
        return !e->failed || fail(err, "%s; remove that file", e->why.message);
    }
    digest sum;
    if (!sha256_finish(&e->hash, &sum, e->failed ? NULL : &e->why) || e->failed ||
        !atomic_file_write(&e->out, &sum, sizeof sum, &e->why) || !atomic_file_commit(&e->out, true, &e->why))
        stop_saving(e->store, &e->why);
    atomic_file_discard(&e->out);
    return true;
}
