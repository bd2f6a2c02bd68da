#include "kvcache/cache_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/folder.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "kvcache/state_file.h"

#define SECOND INT64_C(1000000000)
#define DEFAULT_LIMIT UINT64_C(10000000000)
#define MOST_LEFT_FREE UINT64_C(1000000000)

typedef struct stored_state {
    char name[32];
    int64_t used;
    uint64_t size;
} stored_state;

typedef ARRAY(stored_state) state_list;

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec);
}

int64_t cache_folder_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return nanoseconds(now);
}

bool cache_folder_touch(const char *path, int64_t time) {
    struct timespec when = {time / SECOND, time % SECOND};
    return utimensat(AT_FDCWD, path, (struct timespec[]){when, when}, 0) == 0;
}

bool cache_folder_open(cache_folder *folder, const char *cache_dir, uint64_t limit, error *err) {
    *folder = (cache_folder){.limit = limit ? limit : DEFAULT_LIMIT};
    if (!*cache_dir ||
        (size_t)snprintf(folder->path, sizeof folder->path, "%s/states", cache_dir) >= sizeof folder->path)
        return fail_as(err, ERROR_USAGE, "the cache folder's path is empty or too long; choose another");
    struct stat status;
    if (!file_make_folders(folder->path, 0700, err))
        return false;
    if (stat(folder->path, &status) != 0 || access(folder->path, R_OK | W_OK | X_OK) != 0)
        return fail_errno(err, "%s: cannot use the folder", folder->path);
    if (status.st_uid != geteuid() || (status.st_mode & 077))
        return fail(err,
                    "%s: saved prompts must be private, but other users can reach this folder; make it yours "
                    "with mode 700, or choose another",
                    folder->path);
    return true;
}

static bool ends_with(const char *name, const char *suffix) {
    size_t length = strlen(name);
    return length > strlen(suffix) && strcmp(name + length - strlen(suffix), suffix) == 0;
}

/* Lists the states, and removes what a writer that was killed long ago left behind. */
static void list_states(DIR *listing, state_list *states) {
    int64_t long_ago = cache_folder_now() - 3600 * SECOND;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        struct stat status;
        if (fstatat(dirfd(listing), name, &status, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(status.st_mode))
            continue;
        stored_state state = {.used = nanoseconds(status.st_mtim), .size = (uint64_t)status.st_size};
        if (name[0] == '.' && ends_with(name, ".tmp") && state.used < long_ago)
            unlinkat(dirfd(listing), name, 0);
        if (!ends_with(name, STATE_SUFFIX) || strlen(name) >= sizeof state.name)
            continue;
        strcpy(state.name, name);
        if (!array_push(states, state))
            return;
    }
}

void cache_folder_remove_retired(const cache_folder *folder) {
    DIR *listing = opendir(folder->path);
    if (!listing)
        return;
    state_list states = {0};
    list_states(listing, &states);
    for (size_t i = 0; i < states.count; i++) {
        int fd = openat(dirfd(listing), states.items[i].name, O_RDONLY | O_CLOEXEC);
        if (fd < 0)
            continue;
        if (state_file_is_retired(fd))
            unlinkat(dirfd(listing), states.items[i].name, 0);
        close(fd);
    }
    free(states.items);
    closedir(listing);
}

static int by_last_use(const void *a, const void *b) {
    int64_t first = ((const stored_state *)a)->used, second = ((const stored_state *)b)->used;
    return (first > second) - (first < second);
}

/* Trimming goes this far under the limit, so that it is rare. It is also how much a process adds before it
 * counts again, and so the most by which each further process can overshoot. */
static uint64_t slack(uint64_t limit) {
    return limit / 16;
}

uint64_t cache_folder_budget(const cache_folder *folder) {
    return folder->limit - slack(folder->limit);
}

/* The limit, or less on a small disk: an eighth of what the folder could take, up to 1 GB, is left free. */
static uint64_t limit_on_disk(const cache_folder *folder, uint64_t size) {
    uint64_t room;
    if (!folder_room(folder->path, &room, NULL))
        return folder->limit;
    return MIN(folder->limit, size + room - MIN((size + room) / 8, MOST_LEFT_FREE));
}

void cache_folder_trim(cache_folder *folder, uint64_t wanted) {
    DIR *listing = opendir(folder->path);
    if (!listing)
        return;
    state_list states = {0};
    list_states(listing, &states);
    folder->size = folder->added = 0;
    for (size_t i = 0; i < states.count; i++)
        folder->size += states.items[i].size;
    uint64_t limit = limit_on_disk(folder, folder->size);
    if (states.count && folder->size + wanted > limit && wanted <= limit) {
        qsort(states.items, states.count, sizeof *states.items, by_last_use);
        for (size_t i = 0; i < states.count && folder->size + wanted > limit - slack(limit); i++) {
            unlinkat(dirfd(listing), states.items[i].name, 0);
            folder->size -= states.items[i].size;
        }
    }
    free(states.items);
    closedir(listing);
}

bool cache_folder_yield_to_full_disk(cache_folder *folder, uint64_t wanted) {
    uint64_t room;
    if (!folder_room(folder->path, &room, NULL) || room >= wanted)
        return false;
    cache_folder_trim(folder, wanted);
    folder->added = wanted;
    return true;
}

void cache_folder_make_room(cache_folder *folder, uint64_t size) {
    uint64_t held = folder->size + folder->added;
    if (folder->added + size > slack(folder->limit) || held + size > limit_on_disk(folder, held))
        cache_folder_trim(folder, size);
    folder->added += size;
}

/* No program can set a file's ctime, so while the stamp is the same, so are the contents. */
typedef struct file_stamp {
    int64_t device, inode, size, modified, changed;
} file_stamp;

typedef struct identity_note {
    char magic[8];
    file_stamp stamp;
    digest contents;
    uint64_t check;
} identity_note;

static uint64_t note_check(const identity_note *note) {
    return fnv1a(FNV1A_START, note, offsetof(identity_note, check));
}

static bool recall(const char *path, identity_note *note) {
    buffer stored = {0};
    identity_note found = {0};
    if (file_read(&stored, path, sizeof found, NULL) && stored.size == sizeof found)
        memcpy(&found, stored.data, sizeof found);
    buffer_free(&stored);
    if (found.check != note_check(&found) || memcmp(&found, note, offsetof(identity_note, contents)) != 0)
        return false;
    *note = found;
    return true;
}

/* Through the open file, not its path: that may name another by now. */
static bool hash_contents(const mapped_file *file, digest *out, error *err) {
    enum {
        CHUNK = 1 << 20
    };
    char *chunk = malloc(CHUNK);
    sha256 hash = {0};
    progress job = {.label = "identifying the model", .total = file->size};
    bool ok = chunk || fail_memory(err);
    for (size_t at = 0; ok && at < file->size; at += CHUNK) {
        size_t size = MIN(file->size - at, CHUNK);
        ok = progress_set(&job, at, err) && file_read_at(file, at, chunk, size, err);
        if (ok)
            sha256_add(&hash, chunk, size);
    }
    progress_end(&job);
    free(chunk);
    return sha256_finish(&hash, out, ok ? err : NULL) && ok;
}

static bool identify_part(const cache_folder *folder, const mapped_file *file, digest *out, error *err) {
    struct stat status;
    if (fstat(file->fd, &status) != 0)
        return fail_errno(err, "%s: cannot read", file->path);
    identity_note note = {.stamp = {(int64_t)status.st_dev, (int64_t)status.st_ino, status.st_size,
                                    nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)}};
    memcpy(note.magic, "ingotid1", sizeof note.magic);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%016llx.model", folder->path,
             (unsigned long long)fnv1a(FNV1A_START, &note.stamp, offsetof(file_stamp, size)));
    if (!recall(path, &note)) {
        /* A file this new could change again within the same tick of its file system's clock. */
        bool settled = cache_folder_now() - note.stamp.changed > 2 * SECOND;
        if (!hash_contents(file, &note.contents, err))
            return false;
        note.check = note_check(&note);
        if (settled)
            atomic_file_save(path, &note, sizeof note, 0600, NULL); /* a failure only costs another hash */
    }
    *out = note.contents;
    return true;
}

bool cache_folder_identify(const cache_folder *folder, const gguf *model_file, digest *out, error *err) {
    sha256 hash = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < model_file->part_count; i++) {
        digest part = {0};
        ok = identify_part(folder, &model_file->parts[i], &part, err);
        sha256_add(&hash, &part, sizeof part);
    }
    return sha256_finish(&hash, out, ok ? err : NULL) && ok;
}
