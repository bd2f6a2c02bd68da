#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file_watch.h"
#include "base/utf8.h"
#include "base/util.h"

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
    file_watch_stop(file);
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
            return file_check_unchanged(file, err) &&
                   fail(err, "%s: the file became shorter while it was being read", file->path);
        if (got < 0 && errno != EINTR)
            return fail_errno(err, "%s: cannot read", file->path);
        done += got < 0 ? 0 : (size_t)got;
    }
    return file_check_unchanged(file, err);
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

/* The encoding that a BOM names, or NULL for UTF-8. */
static const char *marked_encoding(const buffer *text) {
    static const struct {
        const char *bom, *encoding;
        size_t size;
    } marks[] = {{"\xff\xfe\0\0", "UTF-32LE", 4},
                 {"\0\0\xfe\xff", "UTF-32BE", 4},
                 {"\xff\xfe", "UTF-16LE", 2},
                 {"\xfe\xff", "UTF-16BE", 2}};
    for (size_t i = 0; i < COUNT_OF(marks); i++)
        if (text->size >= marks[i].size && memcmp(text->data, marks[i].bom, marks[i].size) == 0)
            return marks[i].encoding;
    return NULL;
}

static bool convert_to_utf8(buffer *text, const char *encoding, const char *label, error *err) {
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return fail(err, "%s: this system cannot read %s; save the file as UTF-8", label, encoding);
    buffer converted = {0};
    size_t left = text->size, room = text->size / 2 * 3;
    char *in = text->data, *out = buffer_extend(&converted, room);
    bool ok = buffer_ok(&converted, err) && (iconv(converter, &in, &left, &out, &room) != (size_t)-1 ||
                                             fail(err, "%s: byte %zu is not valid %s; save the file as UTF-8",
                                                  label, text->size - left + 1, encoding));
    iconv_close(converter);
    buffer_truncate(&converted, ok ? converted.size - room : 0);
    buffer_free(text);
    *text = converted;
    return ok;
}

bool file_decode_text(buffer *out, buffer *raw, const char *label, error *err) {
    const char *encoding = marked_encoding(raw);
    if ((encoding && !convert_to_utf8(raw, encoding, label, err)) ||
        !file_reject_lfs_pointer(label, raw->data, raw->size, err))
        return false;
    /* A NUL is valid UTF-8 and may be anywhere else in a corpus, but no text begins with one. */
    if (raw->size >= 2 && memchr(raw->data, 0, 2))
        return fail(err, "%s: begins with NUL bytes, as UTF-16 without a BOM does; save the file as UTF-8",
                    label);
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
    bool ok = file_read(&raw, path, limit, err) && file_decode_text(out, &raw, file_label(path), err);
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

void file_hold(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    /* file_is_held() has the exclusive lock for an instant, so one try is not enough. */
    for (int tries = 0; fd >= 0 && tries < 100; tries++, usleep(10000)) {
        if (flock(fd, LOCK_SH | LOCK_NB) == 0)
            return;
        if (errno != EWOULDBLOCK)
            break;
    }
    if (fd >= 0)
        close(fd);
}

bool file_is_held(const char *path) {
    /* NFS grants an exclusive lock only to a writer. Opening for writing changes nothing in the file. */
    int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool held = flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(fd);
    return held;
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
