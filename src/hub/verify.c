#include "hub/verify.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/util.h"
#include "hub/blob.h"
#include "hub/cache.h"

enum {
    DEEPEST_FOLDER = 32,
};

typedef struct verifier {
    progress *job;
    ARRAY(const char *) good; /* hashes, since revisions share blobs */
    arena mem;
} verifier;

static bool check_contents(verifier *v, const mapped_file *file, const char *hash, error *err) {
    char chunk[1 << 16];
    blob_check check;
    blob_check_start(&check, hash, file->size);
    bool ok = true, matches;
    for (size_t at = 0; ok && at < file->size; at += sizeof chunk) {
        size_t size = MIN(sizeof chunk, file->size - at);
        ok = file_read_at(file, at, chunk, size, err) && progress_set(v->job, v->job->done + size, err);
        blob_check_add(&check, chunk, ok ? size : 0);
    }
    return blob_check_finish(&check, &matches, ok ? err : NULL) && ok &&
           (matches || fail(err, "%s: it does not match its %s", file->path, blob_hash_kind(hash)));
}

static bool check_file(verifier *v, const char *path, error *err) {
    char target[CACHE_PATH_SIZE];
    ssize_t size = readlink(path, target, sizeof target - 1);
    target[MAX(size, 0)] = 0;
    if (!file_exists(path))
        return fail(err, "%s: its contents are missing", path);
    const char *hash = file_base_name(target);
    if (!name_is_hex(hash, SHA1_DIGITS) && !name_is_hex(hash, SHA256_DIGITS)) {
        log_line(LOG_WARN, "%s is not a link to a blob, so it has no hash to check", path);
        return true;
    }
    for (size_t i = 0; i < v->good.count; i++)
        if (strcmp(v->good.items[i], hash) == 0)
            return true;
    mapped_file file = {0};
    bool ok = file_map(&file, path, err) && check_contents(v, &file, hash, err);
    file_unmap(&file);
    const char *kept = arena_copy(&v->mem, hash, strlen(hash));
    return ok && ((kept && array_push(&v->good, kept)) || fail_memory(err));
}

static bool check_folder(verifier *v, const char *folder, int depth, error *err) {
    if (depth > DEEPEST_FOLDER)
        return fail(err, "%s: folders are nested too deeply", folder);
    folder_listing inside;
    bool ok = folder_list(&inside, folder, &v->mem, err);
    for (size_t i = 0; ok && i < inside.count; i++)
        ok = file_is_folder(inside.paths[i]) ? check_folder(v, inside.paths[i], depth + 1, err)
                                             : check_file(v, inside.paths[i], err);
    return ok;
}

bool hub_verify(const char *folder, progress *job, error *err) {
    verifier v = {.job = job};
    const char *snapshots = arena_printf(&v.mem, "%s/snapshots", folder);
    bool ok = snapshots ? progress_set(job, 0, err) && check_folder(&v, snapshots, 0, err) : fail_memory(err);
    if (ok)
        job->total = job->done; /* the folder also holds refs and unfinished downloads */
    progress_end(job);
    free(v.good.items);
    arena_free(&v.mem);
    return ok;
}
