#include "backend/watched.h"

#include <stdlib.h>

/* Takes the place of a backend's table of calls, so the backend keeps its address and its type. */
typedef struct watched_calls {
    backend_calls calls;
    const backend_calls *inner;
    const gguf *file;
} watched_calls;

/* The check comes after the run, since a write may land in the middle of it. */
static bool run(backend *self, const batch *work, batch_result *result, error *err) {
    const watched_calls *watched = (const watched_calls *)self->calls;
    return watched->inner->run(self, work, result, err) && gguf_check_unchanged(watched->file, err);
}

static bool collect(backend *self, batch_result *result, error *err) {
    const watched_calls *watched = (const watched_calls *)self->calls;
    return watched->inner->collect(self, result, err) && gguf_check_unchanged(watched->file, err);
}

static void destroy(backend *self) {
    watched_calls *watched = (watched_calls *)self->calls;
    self->calls = watched->inner;
    free(watched);
    backend_destroy(self);
}

backend *backend_watch_file(backend *compute, const gguf *file, error *err) {
    if (!compute)
        return NULL;
    watched_calls *watched = malloc(sizeof *watched);
    if (!(watched || fail_memory(err)) || !gguf_probe_tensors(file, err) ||
        !gguf_check_unchanged(file, err)) {
        free(watched);
        backend_destroy(compute);
        return NULL;
    }
    *watched = (watched_calls){*compute->calls, compute->calls, file};
    watched->calls.run = run;
    watched->calls.collect = watched->inner->collect ? collect : NULL;
    watched->calls.destroy = destroy;
    compute->calls = &watched->calls;
    return compute;
}
