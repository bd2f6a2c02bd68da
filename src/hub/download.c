#include "hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "hub/blob.h"

enum {
    WORTH_A_NOTE = 1 << 20,
};

/* A blob that is being downloaded. Unlike other files that we write, it has a name from the start, so that a
 * later run can resume it. */
typedef struct transfer {
    const char *name, *hash;
    uint64_t size;
    char blob[CACHE_PATH_SIZE], partial[CACHE_PATH_SIZE];
    atomic_file file; /* only for atomic_file_write(); it is never committed */
    blob_check check;
    progress job;
    bool worthless; /* the partial file is not to be kept */
} transfer;

static void describe(transfer *out, const hub_repo *repo, const char *name) {
    const json_t *file = json_object_get(repo->files, name);
    *out = (transfer){.name = name, .hash = repo_file_hash(file), .size = repo_file_size(file)};
    if (out->hash) {
        cache_path(out->blob, &repo->cache, "blobs/%s", out->hash);
        cache_path(out->partial, &repo->cache, "blobs/%s.incomplete", out->hash);
    }
}

static bool has_size(const char *path, uint64_t size) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && (uint64_t)status.st_size == size;
}

static bool in_snapshot(const hub_repo *repo, const transfer *item) {
    char path[CACHE_PATH_SIZE];
    return has_size(cache_path(path, &repo->cache, "snapshots/%s/%s", repo->commit, item->name), item->size);
}

static uint64_t resumable_size(const transfer *item) {
    struct stat status;
    return stat(item->partial, &status) == 0 && (uint64_t)status.st_size <= item->size ? status.st_size : 0;
}

/* Cuts the file to its first `kept` bytes, and starts its hash again from those. */
static bool rewind_to(transfer *item, uint64_t kept, error *err) {
    char chunk[1 << 16];
    blob_check_finish(&item->check, &(bool){false}, NULL);
    blob_check_start(&item->check, item->hash, item->size);
    if (ftruncate(item->file.fd, (off_t)kept) != 0)
        return fail_errno(err, "%s: cannot write", item->partial);
    for (item->file.end = 0; item->file.end < kept;) {
        ssize_t got = pread(item->file.fd, chunk, sizeof chunk, (off_t)item->file.end);
        if (got <= 0)
            return fail_errno(err, "%s: cannot read", item->partial);
        blob_check_add(&item->check, chunk, (size_t)got);
        item->file.end += (uint64_t)got;
    }
    return true;
}

static bool receive(void *context, uint64_t at, const void *data, size_t size, error *err) {
    transfer *item = context;
    if (at != item->file.end && !rewind_to(item, at, err))
        return false;
    blob_check_add(&item->check, data, size);
    return atomic_file_write(&item->file, data, size, err) && progress_set(&item->job, item->file.end, err);
}

static bool receive_from(hub_repo *repo, transfer *item, uint64_t offset, error *err) {
    buffer url = {0};
    buffer_printf(&url, "%s/%s/resolve/%s/", repo->settings.endpoint, repo->name, repo->commit);
    http_escape(&url, item->name, "/");
    item->job = (progress){.label = item->name, .total = item->size};
    bool ok = buffer_ok(&url, err) && rewind_to(item, offset, err) &&
              http_download(&repo->http, url.data, offset, item->size, receive, item, err);
    progress_end(&item->job);
    buffer_free(&url);
    bool matches;
    ok = blob_check_finish(&item->check, &matches, ok ? err : NULL) && ok;
    if (!ok || matches)
        return ok;
    if (offset) /* the fault may lie in what an earlier run left */
        return receive_from(repo, item, 0, err);
    item->worthless = true;
    return fail(
        err, "the download does not match its %s and was discarded; try again, and check any proxy or mirror",
        blob_hash_kind(item->hash));
}

static bool download_blob(hub_repo *repo, transfer *item, error *err) {
    uint64_t offset = resumable_size(item);
    int fd = open(item->partial, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (fd < 0)
        return fail_errno(err, "%s: cannot create", item->partial);
    item->file = (atomic_file){.path = item->partial, .fd = fd};
    bool ok = receive_from(repo, item, offset, err);
    /* After a failed fsync the page cache may hold bytes that the disk lacks, so a hash would prove nothing.
     */
    if (ok && !system_sync_file(fd)) {
        ok = fail_errno(err, "%s: cannot write", item->blob);
        item->worthless = true;
    }
    if (ok && rename(item->partial, item->blob) != 0)
        ok = fail_errno(err, "%s: cannot create", item->blob);
    close(fd);
    if (ok)
        cache_mark_verified(item->blob, item->hash);
    else if (item->worthless || !resumable_size(item))
        unlink(item->partial);
    return ok;
}

static bool download_file(hub_repo *repo, transfer *item, error *err) {
    int lock;
    if (!cache_lock(&repo->cache, item->hash, &lock, err))
        return false;
    /* Whoever held the lock may have done the work. */
    bool ok =
        in_snapshot(repo, item) || ((has_size(item->blob, item->size) || download_blob(repo, item, err)) &&
                                    cache_link(&repo->cache, repo->commit, item->name, item->hash, err));
    close(lock);
    return ok;
}

static bool prepare_disk(const hub_repo *repo, uint64_t needed, error *err) {
    char blobs[CACHE_PATH_SIZE], amount[16], room[16];
    if (!cache_make_parent(cache_path(blobs, &repo->cache, "blobs/."), err))
        return false;
    struct statvfs disk;
    format_size(needed, amount);
    if (statvfs(blobs, &disk) == 0 && disk.f_blocks && needed > (uint64_t)disk.f_bavail * disk.f_frsize)
        return fail(err, "needs %s but the disk of %s has %s free; free some space or set HF_HUB_CACHE",
                    amount, repo->cache.root, format_size((uint64_t)disk.f_bavail * disk.f_frsize, room));
    log_line(needed >= WORTH_A_NOTE ? LOG_NOTE : LOG_DETAIL, "downloading %s from %s", amount, repo->name);
    return true;
}

bool download_files(hub_repo *repo, const char *const *names, size_t count, error *err) {
    transfer item;
    uint64_t needed = 0;
    bool complete = true;
    for (size_t i = 0; i < count; i++) {
        describe(&item, repo, names[i]);
        if (in_snapshot(repo, &item))
            continue;
        if (repo->offline)
            return fail_as(err, repo->why_offline.kind, "%s is not in the cache, and %s", names[i],
                           repo->why_offline.message);
        complete = false;
        if (!has_size(item.blob, item.size) &&
            !checked_add(needed, item.size - resumable_size(&item), &needed))
            needed = UINT64_MAX;
    }
    if (complete)
        return true;
    if (!prepare_disk(repo, needed, err))
        return false;
    for (size_t i = 0; i < count; i++) {
        describe(&item, repo, names[i]);
        if (!in_snapshot(repo, &item) && !download_file(repo, &item, err))
            return fail_in(err, "%s", names[i]);
    }
    return true;
}
