#include "base/folder.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/util.h"

static int is_member(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

bool folder_list(folder_listing *out, const char *folder, arena *mem, error *err) {
    *out = (folder_listing){0};
    struct dirent **entries;
    int count = scandir(folder, &entries, is_member, alphasort);
    if (count < 0)
        return errno == ENOENT || errno == ENOTDIR || fail_errno(err, "%s: cannot list", folder);
    out->paths = ARENA_NEW(mem, const char *, (size_t)count + 1);
    for (int i = 0; i < count; i++) {
        const char *path = out->paths ? arena_printf(mem, "%s/%s", folder, entries[i]->d_name) : NULL;
        if (path)
            out->paths[out->count++] = path;
        free(entries[i]);
    }
    free(entries);
    return out->count == (size_t)count || fail_memory(err);
}

typedef bool visitor(const char *path, const struct stat *status, void *context, error *err);

/* Visits a folder after what it holds. What another process removes meanwhile is passed over. */
static bool walk(const char *path, visitor *visit, void *context, error *err) {
    struct stat status;
    if (lstat(path, &status) != 0)
        return errno == ENOENT || fail_errno(err, "%s: cannot open", path);
    arena mem = {0};
    folder_listing inside = {0};
    bool ok = !S_ISDIR(status.st_mode) || folder_list(&inside, path, &mem, err);
    for (size_t i = 0; ok && i < inside.count; i++)
        ok = walk(inside.paths[i], visit, context, err);
    arena_free(&mem);
    return ok && visit(path, &status, context, err);
}

static bool add_usage(const char *path, const struct stat *status, void *context, error *err) {
    (void)path, (void)err;
    folder_usage *usage = context;
    if (S_ISREG(status->st_mode))
        usage->bytes += (uint64_t)status->st_size;
    if (!S_ISDIR(status->st_mode))
        usage->modified = MAX(usage->modified, status->st_mtime);
    return true;
}

bool folder_measure(const char *path, folder_usage *usage, error *err) {
    return walk(path, add_usage, usage, err);
}

static bool remove_one(const char *path, const struct stat *status, void *context, error *err) {
    (void)status, (void)context;
    return remove(path) == 0 || errno == ENOENT || fail_errno(err, "%s: cannot remove", path);
}

bool folder_remove(const char *path, error *err) {
    return walk(path, remove_one, NULL, err);
}

bool folder_room(const char *folder, uint64_t *bytes, error *err) {
    char path[PATH_MAX];
    if ((size_t)snprintf(path, sizeof path, "%s/.", folder) >= sizeof path)
        return fail(err, "%.100s...: the path is too long", folder);
    struct statvfs disk;
    char *at = path;
    while (statvfs(at, &disk) != 0) {
        if (errno != ENOENT || strcmp(at, ".") == 0)
            return fail_errno(err, "%s: cannot use the folder", folder);
        at = dirname(at);
    }
    *bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    return access(at, W_OK | X_OK) == 0 || fail_errno(err, "%s: cannot write", folder);
}
