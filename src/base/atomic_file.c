#include "base/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/system.h"

static const char *folder_of(const char *path, char copy[PATH_MAX]) {
    snprintf(copy, PATH_MAX, "%s", path);
    return dirname(copy);
}

static bool pick_temporary_name(atomic_file *file, error *err) {
    char copy[PATH_MAX];
    if (asprintf(&file->temporary, "%s/.ingot-%016" PRIx64 ".tmp", folder_of(file->path, copy),
                 system_random()) >= 0)
        return true;
    file->temporary = NULL;
    return fail_memory(err);
}

static bool reserve(const atomic_file *file, uint64_t size, error *err) {
    struct statvfs disk;
    if (fstatvfs(file->fd, &disk) == 0 && disk.f_blocks && size > (uint64_t)disk.f_bavail * disk.f_frsize)
        return fail(err,
                    "%s: needs %" PRIu64 " bytes but the disk has %" PRIu64
                    " free; free some space or choose another disk",
                    file->path, size, (uint64_t)disk.f_bavail * disk.f_frsize);
    if (size && !system_reserve_file(file->fd, size))
        return fail_errno(err, "%s: cannot reserve %" PRIu64 " bytes", file->path, size);
    return true;
}

static bool open_private(atomic_file *file, unsigned mode, error *err) {
    struct stat status;
    if (stat(file->path, &status) == 0) {
        if (!S_ISREG(status.st_mode))
            return fail(err, "%s: exists and is not a regular file; choose another name", file->path);
        mode &= status.st_mode | S_IRWXU; /* replacing a private file does not publish it */
    }
    char copy[PATH_MAX];
    file->fd = system_open_unnamed(folder_of(file->path, copy), mode);
    if (file->fd >= 0)
        return true;
    if (!pick_temporary_name(file, err))
        return false;
    file->fd = open(file->temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, (mode_t)mode);
    return file->fd >= 0 || fail_errno(err, "%s: cannot create", file->path);
}

bool atomic_file_create(atomic_file *file, const char *path, uint64_t size, unsigned mode, error *err) {
    *file = (atomic_file){.path = strdup(path), .fd = -1};
    if (!file->path)
        return fail_memory(err);
    if (open_private(file, mode, err) && reserve(file, size, err))
        return true;
    atomic_file_discard(file);
    return false;
}

bool atomic_file_write_at(const atomic_file *file, uint64_t offset, const void *data, size_t size,
                          error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t put = pwrite(file->fd, (const char *)data + done, size - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return fail_errno(err, "%s: cannot write", file->path);
        done += put < 0 ? 0 : (size_t)put;
    }
    return true;
}

bool atomic_file_write(atomic_file *file, const void *data, size_t size, error *err) {
    file->end += size;
    return atomic_file_write_at(file, file->end - size, data, size, err);
}

static bool publish(atomic_file *file, bool replace, error *err) {
    if (!system_sync_file(file->fd))
        return fail_errno(err, "%s: cannot write", file->path);
    if (!file->temporary) {
        if (system_name_file(file->fd, file->path))
            return true;
        /* A link never replaces, so an existing file takes a second name and a rename. */
        if (!pick_temporary_name(file, err))
            return false;
        if (!system_name_file(file->fd, file->temporary))
            return fail_errno(err, "%s: cannot create", file->path);
    }
    if ((replace ? rename(file->temporary, file->path) : link(file->temporary, file->path)) == 0)
        return true;
    if (errno == EEXIST)
        return fail(err, "%s: already exists; remove it or choose another name", file->path);
    return fail_errno(err, "%s: cannot create", file->path);
}

bool atomic_file_commit(atomic_file *file, bool replace, error *err) {
    bool ok = publish(file, replace, err);
    char copy[PATH_MAX];
    int folder = ok ? open(folder_of(file->path, copy), O_RDONLY | O_CLOEXEC) : -1;
    if (folder >= 0) {
        system_sync_file(folder);
        close(folder);
    }
    atomic_file_discard(file);
    return ok;
}

void atomic_file_discard(atomic_file *file) {
    if (file->path && file->fd >= 0) {
        close(file->fd);
        if (file->temporary)
            unlink(file->temporary);
    }
    free(file->path);
    free(file->temporary);
    *file = (atomic_file){0};
}

bool atomic_file_check(const char *path, error *err) {
    atomic_file trial;
    bool ok = atomic_file_create(&trial, path, 0, 0600, err);
    atomic_file_discard(&trial);
    return ok;
}

bool atomic_file_save(const char *path, const void *data, size_t size, unsigned mode, error *err) {
    atomic_file file;
    bool ok = atomic_file_create(&file, path, size, mode, err) && atomic_file_write(&file, data, size, err) &&
              atomic_file_commit(&file, true, err);
    atomic_file_discard(&file);
    return ok;
}
