#include "hub/shared_blobs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "hub/cache.h"

/* A folder without the marker, or of another layout version, is left alone. */
static bool is_store(const char *cache) {
    char path[CACHE_PATH_SIZE];
    snprintf(path, sizeof path, "%s/blobs/.huggingface-shared-blobs", cache);
    buffer version = {0};
    bool known = file_read(&version, path, 16, NULL) && strcmp(buffer_text(&version), "1\n") == 0;
    buffer_free(&version);
    return known;
}

static bool list_blobs_folder(folder_listing *out, const char *parent, arena *mem, error *err) {
    const char *folder = arena_printf(mem, "%s/blobs", parent);
    return folder ? folder_list(out, folder, mem, err) : fail_memory(err);
}

static bool add_blobs(shared_blobs *self, const char *folder, error *err) {
    folder_listing files;
    if (!folder_list(&files, folder, &self->mem, err))
        return false;
    for (size_t i = 0; i < files.count; i++) {
        struct stat status;
        if (!name_is_hex(file_base_name(files.paths[i]), SHA256_DIGITS) ||
            lstat(files.paths[i], &status) != 0 || !S_ISREG(status.st_mode))
            continue;
        shared_blob blob = {.path = files.paths[i],
                            .device = status.st_dev,
                            .inode = status.st_ino,
                            .usage = {(uint64_t)status.st_size, status.st_mtime}};
        if (!array_push(&self->blobs, blob))
            return fail_memory(err);
    }
    return true;
}

/* The links themselves are read, since a .refs file is only a hint and may be missing or stale. */
static bool add_user(shared_blobs *self, const char *repo, error *err) {
    folder_listing links = {0};
    self->users_unknown |= !list_blobs_folder(&links, repo, &self->mem, NULL);
    for (size_t i = 0; i < links.count; i++) {
        struct stat status;
        if (stat(links.paths[i], &status) != 0) {
            self->users_unknown |= errno != ENOENT;
            continue;
        }
        for (size_t k = 0; k < self->blobs.count; k++) {
            shared_blob *blob = &self->blobs.items[k];
            if (blob->inode == status.st_ino && blob->device == status.st_dev &&
                !array_push(&blob->users, repo))
                return fail_memory(err);
        }
    }
    return true;
}

bool shared_blobs_scan(shared_blobs *out, const char *cache, error *err) {
    *out = (shared_blobs){.cache = cache};
    if (!is_store(cache))
        return true;
    folder_listing prefixes = {0}, repos = {0};
    bool ok =
        list_blobs_folder(&prefixes, cache, &out->mem, err) && folder_list(&repos, cache, &out->mem, err);
    for (size_t i = 0; ok && i < prefixes.count; i++)
        ok = !name_is_hex(file_base_name(prefixes.paths[i]), 2) || add_blobs(out, prefixes.paths[i], err);
    for (size_t i = 0; ok && i < repos.count; i++)
        ok = !strstr(file_base_name(repos.paths[i]), "--") || add_user(out, repos.paths[i], err);
    return ok;
}

void shared_blobs_free(shared_blobs *self) {
    for (size_t i = 0; i < self->blobs.count; i++)
        free(self->blobs.items[i].users.items);
    free(self->blobs.items);
    arena_free(&self->mem);
    *self = (shared_blobs){0};
}

bool shared_blob_belongs_to(const shared_blobs *self, const shared_blob *blob, const char *repo) {
    if (!repo)
        return !blob->users.count && !self->users_unknown;
    for (size_t i = 0; i < blob->users.count; i++)
        if (strcmp(blob->users.items[i], repo) == 0)
            return true;
    return false;
}

static bool remove_if_unused(const char *cache, const char *path, error *err) {
    shared_blobs now;
    char refs[CACHE_PATH_SIZE];
    snprintf(refs, sizeof refs, "%s.refs", path);
    bool ok = shared_blobs_scan(&now, cache, err);
    for (size_t i = 0; ok && i < now.blobs.count; i++) {
        const shared_blob *blob = &now.blobs.items[i];
        if (strcmp(blob->path, path) == 0 && shared_blob_belongs_to(&now, blob, NULL))
            ok = folder_remove(path, err) && folder_remove(refs, err);
    }
    shared_blobs_free(&now);
    return ok;
}

/* huggingface_hub holds the lock while it adds a link, so a blob whose lock is taken is about to be used. */
static bool release(const char *cache, const char *path, error *err) {
    char lock_path[CACHE_PATH_SIZE];
    snprintf(lock_path, sizeof lock_path, "%s.lock", path);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    if (lock < 0)
        return fail_errno(err, "%s: cannot create", lock_path);
    bool taken = flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    bool ok = taken || remove_if_unused(cache, path, err);
    close(lock);
    return ok;
}

bool shared_blobs_release(const shared_blobs *self, const char *repo, error *err) {
    for (size_t i = 0; i < self->blobs.count; i++) {
        const shared_blob *blob = &self->blobs.items[i];
        if (shared_blob_belongs_to(self, blob, repo) && !release(self->cache, blob->path, err))
            return false;
    }
    return true;
}
