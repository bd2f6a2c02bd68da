#include "base/file_watch.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/system.h"
#include "base/util.h"

enum {
    PROBE_BYTES = 256,
};

typedef struct probe {
    uint64_t offset, hash;
} probe;

/* The signal handler walks the list without a lock, so a node is reused but never freed. */
struct file_watch {
    struct file_watch *next;
    atomic_bool in_use, changed;
    void *_Atomic start; /* of the mapping, or NULL */
    atomic_size_t size;
    struct timespec modified;
    _Atomic uint64_t probed_ctime; /* the probes last matched at this status change time */
    ARRAY(probe) probes;
};

static struct file_watch *_Atomic watches;
static struct sigaction earlier_handler;

static bool replace_with_zeros(const void *address) {
    for (struct file_watch *watch = watches; watch; watch = watch->next) {
        void *start = watch->start;
        size_t size = watch->size;
        if (!start || (uintptr_t)address - (uintptr_t)start >= size || start != watch->start)
            continue;
        watch->changed = true;
        return mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
    }
    return false;
}

/* A fault outside the watched files is the application's, and ends as it would have without this handler. */
static void on_bus_error(int number, siginfo_t *info, void *context) {
    int saved_errno = errno;
    bool handled = info->si_code > 0 && replace_with_zeros(info->si_addr);
    errno = saved_errno;
    if (handled)
        return;
    if (earlier_handler.sa_flags & SA_SIGINFO) {
        earlier_handler.sa_sigaction(number, info, context);
    } else {
        sigaction(number, &earlier_handler, NULL);
        raise(number);
    }
}

static void install_handler(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, &action, &earlier_handler);
}

static struct file_watch *claim_node(void) {
    for (struct file_watch *watch = watches; watch; watch = watch->next)
        if (!atomic_exchange(&watch->in_use, true))
            return watch;
    struct file_watch *watch = calloc(1, sizeof *watch);
    if (!watch)
        return NULL;
    watch->in_use = true;
    do
        watch->next = watches;
    while (!atomic_compare_exchange_weak(&watches, &(struct file_watch *){watch->next}, watch));
    return watch;
}

static uint64_t ctime_of(const struct stat *status) {
    return (uint64_t)status->st_ctim.tv_sec * 1000000000 + (uint64_t)status->st_ctim.tv_nsec;
}

bool file_watch_start(mapped_file *file, error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    struct stat status;
    if (fstat(file->fd, &status) != 0)
        return fail_errno(err, "%s: cannot read", file->path);
    struct file_watch *watch = file->watch = claim_node();
    if (!watch)
        return fail_memory(err);
    watch->changed = false;
    watch->modified = status.st_mtim;
    watch->probed_ctime = ctime_of(&status);
    watch->size = file->size;
    watch->start = (void *)file->data;
    return true;
}

void file_watch_stop(mapped_file *file) {
    struct file_watch *watch = file->watch;
    if (!watch)
        return;
    watch->start = NULL;
    free(watch->probes.items);
    watch->probes.items = NULL;
    watch->probes.count = watch->probes.capacity = 0;
    watch->in_use = false;
    file->watch = NULL;
}

static uint64_t hash_at(const mapped_file *file, uint64_t offset) {
    char bytes[PROBE_BYTES];
    ssize_t got;
    do
        got = pread(file->fd, bytes, sizeof bytes, (off_t)offset);
    while (got < 0 && errno == EINTR);
    return fnv1a(FNV1A_START, bytes, (size_t)MAX(got, 0));
}

bool file_watch_add_probe(const mapped_file *file, uint64_t offset, error *err) {
    return !file->watch || array_push(&file->watch->probes, (probe){offset, hash_at(file, offset)}) ||
           fail_memory(err);
}

bool file_watch_has_probes(const mapped_file *file) {
    return file->watch && file->watch->probes.count;
}

/* The hub cache marks a blob as verified by moving its time into the second before (hub/cache.c). */
static bool is_same_time(struct timespec before, struct timespec now) {
    return now.tv_sec == before.tv_sec ? now.tv_nsec == before.tv_nsec : now.tv_sec == before.tv_sec - 1;
}

/* A new ctime alone proves nothing: chmod, link, rename and unlink all set it. */
static bool is_unchanged(const mapped_file *file) {
    struct file_watch *watch = file->watch;
    struct stat status;
    if (fstat(file->fd, &status) != 0 || (uint64_t)status.st_size != file->size ||
        !is_same_time(watch->modified, status.st_mtim))
        return false;
    if (ctime_of(&status) == watch->probed_ctime)
        return true;
    for (size_t i = 0; i < watch->probes.count; i++)
        if (hash_at(file, watch->probes.items[i].offset) != watch->probes.items[i].hash)
            return false;
    watch->probed_ctime = ctime_of(&status);
    return true;
}

bool file_check_unchanged(const mapped_file *file, error *err) {
    if (!file->watch || (!file->watch->changed && is_unchanged(file)))
        return true;
    file->watch->changed = true;
    return fail(
        err,
        "%s: the model's file was overwritten or touched while in use; start again, and replace such a "
        "file with mv rather than cp",
        file->path);
}
