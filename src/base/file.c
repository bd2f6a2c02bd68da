#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/utf8.h"

static bool map_open_file(mapped_file *file, error *err) {
    struct stat status;
    if (fstat(file->fd, &status) != 0)
        return fail_errno(err, "%s: cannot read", file->path);
    if (!S_ISREG(status.st_mode))
        return fail(err, "%s: is not a regular file", file->path);
    if (status.st_size == 0)
        return true;
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, file->fd, 0);
    if (data == MAP_FAILED)
        return fail_errno(err, "%s: cannot map", file->path);
    file->data = data;
    file->size = (size_t)status.st_size;
    return true;
}

bool file_map(mapped_file *file, const char *path, error *err) {
    /* O_NONBLOCK, so that a named pipe is refused rather than waited for. */
    *file = (mapped_file){.fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file->fd < 0)
        return fail_errno(err, "%s: cannot open", path);
    file->path = strdup(path);
    if (!file->path) {
        close(file->fd);
        return fail_memory(err);
    }
    if (map_open_file(file, err))
        return true;
    file_unmap(file);
    return false;
}

void file_unmap(mapped_file *file) {
    if (file->data)
        munmap((void *)file->data, file->size);
    if (file->path)
        close(file->fd);
    free(file->path);
    *file = (mapped_file){0};
}

bool file_read_at(const mapped_file *file, uint64_t offset, void *out, size_t size, error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)out + done, size - done, (off_t)(offset + done));
        if (got == 0)
            return fail(err, "%s: the file became shorter while it was being read", file->path);
        if (got < 0 && errno != EINTR)
            return fail_errno(err, "%s: cannot read", file->path);
        done += got < 0 ? 0 : (size_t)got;
    }
    return true;
}

const char *file_label(const char *path) {
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

const char *file_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool file_has_ending(const char *path, const char *ending) {
    size_t length = strlen(path), wanted = strlen(ending);
    return length >= wanted && strcmp(path + length - wanted, ending) == 0;
}

static bool read_all(buffer *out, int fd, const char *label, size_t limit, error *err) {
    char chunk[1 << 16];
    size_t start = out->size;
    struct stat status;
    bool too_large = fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && (uint64_t)status.st_size > limit;
    while (!too_large) {
        ssize_t got = read(fd, chunk, sizeof chunk);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return fail_errno(err, "%s: cannot read", label);
        too_large = (size_t)got > limit - (out->size - start);
        buffer_append(out, chunk, too_large ? 0 : (size_t)got);
        if (got == 0 || out->failed)
            return buffer_ok(out, err);
    }
    return fail(err, "%s: is larger than the limit of %zu bytes", label, limit);
}

bool file_read(buffer *out, const char *path, size_t limit, error *err) {
    if (strcmp(path, "-") == 0)
        return read_all(out, STDIN_FILENO, file_label(path), limit, err);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return fail_errno(err, "%s: cannot open", path);
    bool ok = read_all(out, fd, path, limit, err);
    close(fd);
    return ok;
}

static bool starts_with(const void *data, size_t size, const char *prefix) {
    return size >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}

/* Rewrites UTF-16 as UTF-8. Without a BOM, a NUL beside an ASCII first character gives it away. */
static void decode_utf16(buffer *text) {
    const uint8_t *bytes = (const uint8_t *)text->data;
    if (text->size < 2 || text->size % 2 || (bytes[0] == 0 && bytes[1] == 0))
        return;
    int big = starts_with(bytes, text->size, "\xfe\xff") || bytes[0] == 0;
    if (!big && !starts_with(bytes, text->size, "\xff\xfe") && bytes[1] != 0)
        return;
    buffer decoded = {0};
    for (size_t i = 0; i < text->size; i += 2) {
        int32_t code = bytes[i + big] | bytes[i + !big] << 8;
        int32_t next = i + 2 < text->size ? bytes[i + 2 + big] | bytes[i + 2 + !big] << 8 : 0;
        if (code >> 10 == 0x36 && next >> 10 == 0x37) {
            code = 0x10000 + ((code & 0x3ff) << 10 | (next & 0x3ff));
            i += 2;
        }
        utf8_append(&decoded, code);
    }
    buffer_free(text);
    *text = decoded;
}

static bool append_text(buffer *out, buffer *raw, const char *label, error *err) {
    decode_utf16(raw);
    if (!buffer_ok(raw, err) || !file_reject_lfs_pointer(label, raw->data, raw->size, err))
        return false;
    size_t valid = utf8_valid_prefix(raw->data, raw->size), kept = 0, line = 1;
    for (size_t i = starts_with(raw->data, raw->size, "\xef\xbb\xbf") ? 3 : 0; i < valid; i++) {
        line += raw->data[i] == '\n';
        if (raw->data[i] != '\r' || raw->data[i + 1] != '\n')
            raw->data[kept++] = raw->data[i];
    }
    if (valid < raw->size)
        return fail(err, "%s: line %zu is not valid UTF-8; save the file as UTF-8", label, line);
    buffer_append(out, raw->data, kept);
    return buffer_ok(out, err);
}

bool file_read_text(buffer *out, const char *path, size_t limit, error *err) {
    buffer raw = {0};
    bool ok = file_read(&raw, path, limit, err) && append_text(out, &raw, file_label(path), err);
    buffer_free(&raw);
    return ok;
}

bool file_reject_lfs_pointer(const char *path, const void *data, size_t size, error *err) {
    if (starts_with(data, size, "version https://git-lfs."))
        return fail(err, "%s: is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder",
                    path);
    return true;
}

bool file_exists(const char *path) {
    struct stat status;
    return stat(path, &status) == 0;
}

bool file_is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool file_is_same(const char *a, const char *b) {
    struct stat x, y;
    return stat(a, &x) == 0 && stat(b, &y) == 0 && x.st_dev == y.st_dev && x.st_ino == y.st_ino;
}

bool file_make_folders(const char *path, unsigned mode, error *err) {
    char *prefix = strdup(path);
    if (!prefix)
        return fail_memory(err);
    bool ok = true;
    for (size_t end = 1, length = strlen(path); ok && end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        prefix[end] = 0;
        if (mkdir(prefix, (mode_t)mode) != 0) {
            int cause = errno;
            if (!file_is_folder(prefix)) {
                errno = cause;
                ok = fail_errno(err, "%s: cannot make the folder", prefix);
            }
        }
        prefix[end] = path[end];
    }
    free(prefix);
    return ok;
}
