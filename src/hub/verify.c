#include "hub/verify.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/folder.h"
#include "base/sha256.h"
#include "base/util.h"
#include "hub/cache.h"

enum {
    DEEPEST_FOLDER = 32,
};

typedef struct verifier {
    progress *job;
    ARRAY(const char *) good; /* hashes, since revisions share blobs */
    arena mem;
} verifier;

static bool compute_hash(verifier *v, const mapped_file *file, bool as_git, digest *out, error *err) {
    char chunk[1 << 16];
    int header = as_git ? snprintf(chunk, sizeof chunk, "blob %zu", file->size) + 1 : 0;
    EVP_MD_CTX *hasher = EVP_MD_CTX_new();
    bool ok = true, hashed = hasher && EVP_DigestInit_ex(hasher, as_git ? EVP_sha1() : EVP_sha256(), NULL) &&
                             EVP_DigestUpdate(hasher, chunk, (size_t)header);
    for (size_t at = 0; ok && hashed && at < file->size; at += sizeof chunk) {
        size_t size = MIN(sizeof chunk, file->size - at);
        ok = file_read_at(file, at, chunk, size, err) && progress_set(v->job, v->job->done + size, err);
        hashed = !ok || EVP_DigestUpdate(hasher, chunk, size);
    }
    hashed = hashed && EVP_DigestFinal_ex(hasher, out->bytes, NULL);
    EVP_MD_CTX_free(hasher);
    return ok && (hashed || fail(err, "libcrypto could not compute a hash"));
}

static bool check_file(verifier *v, const char *path, error *err) {
    char target[CACHE_PATH_SIZE], hex[DIGEST_HEX_SIZE];
    ssize_t size = readlink(path, target, sizeof target - 1);
    target[MAX(size, 0)] = 0;
    if (!file_exists(path))
        return fail(err, "%s: its contents are missing", path);
    const char *hash = file_base_name(target);
    bool as_git = name_is_hex(hash, SHA1_DIGITS);
    if (!as_git && !name_is_hex(hash, SHA256_DIGITS)) {
        log_line(LOG_WARN, "%s is not a link to a blob, so it has no hash to check", path);
        return true;
    }
    for (size_t i = 0; i < v->good.count; i++)
        if (strcmp(v->good.items[i], hash) == 0)
            return true;
    mapped_file file = {0};
    digest found = {0};
    bool ok = file_map(&file, path, err) && compute_hash(v, &file, as_git, &found, err);
    file_unmap(&file);
    if (ok && strncmp(digest_hex(&found, hex), hash, strlen(hash)) != 0)
        return fail(err, "%s: it does not match its %s", path, as_git ? "Git hash" : "SHA-256");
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
