#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/file.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "hub/hub.h"

void cache_open(repo_cache *cache, const char *root, const char *repo) {
    const char *slash = strchr(repo, '/');
    cache->root = root;
    snprintf(cache->folder, sizeof cache->folder, "models--%.*s%s%s", (int)strcspn(repo, "/"), repo,
             slash ? "--" : "", slash ? slash + 1 : "");
}

char *cache_path(char out[CACHE_PATH_SIZE], const repo_cache *cache, const char *format, ...) {
    int used = snprintf(out, CACHE_PATH_SIZE, "%s/%s/", cache->root, cache->folder);
    va_list args;
    va_start(args, format);
    vsnprintf(out + used, CACHE_PATH_SIZE - (size_t)used, format, args);
    va_end(args);
    return out;
}

bool cache_make_parent(const char *path, error *err) {
    char copy[CACHE_PATH_SIZE];
    snprintf(copy, sizeof copy, "%s", path);
    return file_make_folders(dirname(copy), 0777, err) ||
           fail_in(err, "set HF_HUB_CACHE to a folder that you can write to");
}

bool cache_read_ref(const repo_cache *cache, const char *revision, char commit[COMMIT_DIGITS + 1]) {
    char path[CACHE_PATH_SIZE];
    buffer text = {0};
    bool ok = file_read_text(&text, cache_path(path, cache, "refs/%s", revision), 256, NULL);
    buffer_truncate(&text, strcspn(buffer_text(&text), " \n"));
    ok = ok && name_is_hex(text.data, COMMIT_DIGITS);
    if (ok)
        memcpy(commit, text.data, COMMIT_DIGITS + 1);
    buffer_free(&text);
    return ok;
}

void cache_remember(const char *path, const char *text) {
    error err;
    if (!cache_make_parent(path, &err) || !atomic_file_save(path, text, strlen(text), 0666, &err))
        log_line(LOG_DETAIL, "%s", err.message);
}

static bool wait_for_lock(int fd, const char *path, error *err) {
    for (int tries = 0; flock(fd, LOCK_EX | LOCK_NB) != 0; tries++) {
        if (errno != EWOULDBLOCK)
            return fail_errno(err, "set HF_HUB_CACHE to a file system with locks: %s: cannot lock", path);
        if (!report_continue(err))
            return false;
        if (tries == 10)
            log_line(LOG_NOTE, "waiting for another process that is downloading the same file");
        usleep(50000);
    }
    return true;
}

bool cache_lock(const repo_cache *cache, const char *hash, int *fd, error *err) {
    char path[CACHE_PATH_SIZE];
    snprintf(path, sizeof path, "%s/.locks/%s/%s.lock", cache->root, cache->folder, hash);
    if (!cache_make_parent(path, err))
        return false;
    for (;;) {
        *fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
        if (*fd < 0)
            return fail_errno(err, "%s: cannot create", path);
        bool locked = wait_for_lock(*fd, path, err);
        struct stat status;
        /* Python's filelock may unlink the file on release, and a lock on an unlinked file excludes nobody.
         */
        if (locked && (fstat(*fd, &status) != 0 || status.st_nlink > 0))
            return true;
        close(*fd);
        if (!locked)
            return false;
    }
}

static bool make_link(const char *target, const char *blob, const char *path) {
    if (symlink(target, path) == 0)
        return true;
    if (errno == EEXIST)
        return unlink(path) == 0 && symlink(target, path) == 0;
    /* Where there are no links (exFAT), the snapshot holds the file itself. */
    return (errno == EPERM || errno == ENOTSUP) && rename(blob, path) == 0;
}

bool cache_link(const repo_cache *cache, const char *commit, const char *name, const char *hash, error *err) {
    char path[CACHE_PATH_SIZE], blob[CACHE_PATH_SIZE];
    cache_path(path, cache, "snapshots/%s/%s", commit, name);
    cache_path(blob, cache, "blobs/%s", hash);
    buffer target = {0};
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        buffer_puts(&target, "../");
    buffer_printf(&target, "../../blobs/%s", hash);
    bool ok = buffer_ok(&target, err) && cache_make_parent(path, err) &&
              (make_link(target.data, blob, path) || fail_errno(err, "%s: cannot create", path));
    buffer_free(&target);
    return ok;
}

/* A verified blob is marked by a hash in the nanoseconds of its modification time. Any write erases the mark,
 * and it needs no extra file in a cache that huggingface_hub also manages. */
static long verified_mark(const struct stat *status, const char *hash) {
    uint64_t state = fnv1a(FNV1A_START, hash, strlen(hash));
    return (long)(mix64(mix64(state + (uint64_t)status->st_size) + (uint64_t)status->st_mtime) % 1000000000);
}

void cache_mark_verified(const char *path, const char *hash) {
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    status.st_mtime--; /* or the mark could lie in the future */
    struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {status.st_mtime, verified_mark(&status, hash)}};
    utimensat(AT_FDCWD, path, times, 0);
}

/* The SHA-256 that a path is named by, if it is a blob or a snapshot's link to one. */
static const char *blob_hash(const char *path, char target[CACHE_PATH_SIZE]) {
    ssize_t size = readlink(path, target, CACHE_PATH_SIZE - 1);
    target[MAX(size, 0)] = 0;
    const char *blob = fnmatch("*/models--*/blobs/*", path, 0) == 0 ? path : target;
    const char *name = strrchr(blob, '/');
    return fnmatch("*/blobs/*", blob, 0) == 0 && name && name_is_hex(name + 1, SHA256_DIGITS) ? name + 1
                                                                                              : NULL;
}

bool hub_known_sha256(const char *path, digest *out) {
    char target[CACHE_PATH_SIZE];
    const char *hash = blob_hash(path, target);
    struct stat status;
    if (!hash || stat(path, &status) != 0 || status.st_mtim.tv_nsec != verified_mark(&status, hash))
        return false;
    for (size_t i = 0; i < sizeof out->bytes; i++)
        out->bytes[i] = (uint8_t)strtoul((char[]){hash[2 * i], hash[2 * i + 1], 0}, NULL, 16);
    return true;
}

bool hub_file_sha256(const char *path, digest *out, error *err) {
    if (hub_known_sha256(path, out))
        return true;
    char target[CACHE_PATH_SIZE], hex[DIGEST_HEX_SIZE];
    const char *hash = blob_hash(path, target);
    if (!sha256_file(path, out, err))
        return false;
    if (hash && strcmp(digest_hex(out, hex), hash) == 0)
        cache_mark_verified(path, hash);
    return true;
}
