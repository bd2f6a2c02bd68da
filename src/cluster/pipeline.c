#include "cluster/pipeline.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/chain.h"
#include "base/util.h"

typedef struct pipeline {
    backend base;
    world *ranks;
    backend *first;
    const backend *stages;
    row_sizes sizes;
    buffer collected; /* what the latest result points into */
    int oldest, in_flight;
    result_form due[]; /* a ring, for the batches in flight */
} pipeline;

/* The stages cannot go on without each other, so any failure is the job's. */
static bool settle(pipeline *self, bool ok, const error *why, error *err) {
    if (!ok)
        world_fail(self->ranks, why);
    return ok || fail(err, "%s", why->message);
}

static bool submit(backend *base, const batch *work, error *err) {
    pipeline *self = (pipeline *)base;
    batch_result result;
    error why;
    if (!settle(self, rpc_run(work, self->first, false, &result, &why), &why, err))
        return false;
    self->due[(self->oldest + self->in_flight++) % base->depth] = rpc_form_of(work);
    batch rest = *work;
    rest.residual = result.residual;
    buffer message = {0};
    rpc_put_batch(&message, &rest, self->sizes);
    return world_send(self->ranks, 1, CHANNEL_WORK, &message, err);
}

static bool collect(backend *base, batch_result *result, error *err) {
    pipeline *self = (pipeline *)base;
    result_form due = self->due[self->oldest];
    self->oldest = (self->oldest + 1) % base->depth;
    self->in_flight--;
    error why;
    bool ok = world_receive(self->ranks, base->depth - 1, CHANNEL_RESULT, &self->collected, &why) &&
              rpc_get_result(result, &self->collected, due, self->sizes, &why);
    return settle(self, ok, &why, err);
}

static bool run(backend *base, const batch *work, batch_result *result, error *err) {
    return submit(base, work, err) && collect(base, result, err);
}

/* A page or a state is the stages' parts side by side. */
static bool command(backend *base, rpc_call what, char *bytes, error *err) {
    pipeline *self = (pipeline *)base;
    error why;
    bool ok = world_send_copy(self->ranks, 1, CHANNEL_WORK, &what, sizeof what, &why) &&
              rpc_apply(&what, self->first, bytes, &why);
    for (int rank = 1; ok && what.kind != RPC_COPY && rank < base->depth; rank++) {
        size_t size = rpc_bytes(&what, &self->stages[rank]);
        bytes += rpc_bytes(&what, &self->stages[rank - 1]);
        if (size && what.kind == RPC_READ)
            ok = world_receive_copy(self->ranks, rank, CHANNEL_BYTES, bytes, size, &why);
        else if (size)
            ok = world_send_copy(self->ranks, rank, CHANNEL_BYTES, bytes, size, &why);
    }
    return settle(self, ok, &why, err);
}

static bool copy_page(backend *base, int to, int from, error *err) {
    return command(base, (rpc_call){RPC_COPY, false, to, .from = from}, NULL, err);
}

static bool read_page(backend *base, int page, int filled, void *bytes, error *err) {
    return command(base, (rpc_call){RPC_READ, false, page, .extent = filled}, bytes, err);
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    return command(base, (rpc_call){RPC_WRITE, false, .index = page}, (char *)bytes, err);
}

static bool copy_state(backend *base, int to, int from, error *err) {
    return command(base, (rpc_call){RPC_COPY, true, to, .from = from}, NULL, err);
}

static bool read_state(backend *base, int state, int position, void *bytes, error *err) {
    return command(base, (rpc_call){RPC_READ, true, state, .extent = position}, bytes, err);
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    return command(base, (rpc_call){RPC_WRITE, true, .index = state}, (char *)bytes, err);
}

static void destroy(backend *base) {
    pipeline *self = (pipeline *)base;
    world_send_copy(self->ranks, 1, CHANNEL_WORK, &(rpc_call){.kind = RPC_STOP}, sizeof(rpc_call), NULL);
    backend_destroy(self->first);
    buffer_free(&self->collected);
    free(self);
}

backend *pipeline_create(world *ranks, backend *first, const backend *stages, row_sizes sizes, error *err) {
    static const backend_calls calls = {.run = run,
                                        .submit = submit,
                                        .collect = collect,
                                        .copy_page = copy_page,
                                        .read_page = read_page,
                                        .write_page = write_page,
                                        .copy_state = copy_state,
                                        .read_state = read_state,
                                        .write_state = write_state,
                                        .destroy = destroy};
    pipeline *self = malloc(sizeof *self + (size_t)world_size(ranks) * sizeof(result_form));
    if (!self) {
        backend_destroy(first);
        fail_memory(err);
        return NULL;
    }
    *self = (pipeline){.base = stages[0], .ranks = ranks, .first = first, .stages = stages, .sizes = sizes};
    backend *base = &self->base;
    base->calls = &calls;
    base->depth = world_size(ranks);
    uint64_t profiles = FNV1A_START;
    for (int rank = 0; rank < base->depth; rank++) {
        if (rank > 0)
            chain_merge(base, &stages[rank]);
        profiles = fnv1a(profiles, stages[rank].profile, strlen(stages[rank].profile) + 1);
    }
    snprintf(base->profile, sizeof base->profile, "%d stages %016" PRIx64, base->depth, profiles);
    snprintf(base->description, sizeof base->description, "%d stages", base->depth);
    return base;
}

static bool follow_batch(world *ranks, backend *own, buffer *message, row_sizes sizes, error *err) {
    int next = world_rank(ranks) + 1;
    bool is_last = next == world_size(ranks);
    batch work;
    batch_result result;
    if (!rpc_get_batch(&work, message, sizes, err) || !rpc_run(&work, own, is_last, &result, err))
        return false;
    if (!is_last) {
        memcpy((float *)work.residual, result.residual,
               (size_t)work.rows * sizes.residual_width * sizeof(float));
        return world_send(ranks, next, CHANNEL_WORK, message, err);
    }
    buffer reply = {0};
    rpc_put_result(&reply, &work, &result, sizes);
    return world_send(ranks, 0, CHANNEL_RESULT, &reply, err);
}

static bool follow_command(world *ranks, backend *own, const rpc_call *what, error *err) {
    int next = world_rank(ranks) + 1;
    if (next < world_size(ranks) && !world_send_copy(ranks, next, CHANNEL_WORK, what, sizeof *what, err))
        return false;
    size_t size = rpc_bytes(what, own);
    if (what->kind == RPC_STOP || !size)
        return true;
    if (what->kind == RPC_COPY)
        return rpc_apply(what, own, NULL, err);
    buffer part = {0};
    bool ok = buffer_extend(&part, size) || fail_memory(err);
    if (what->kind == RPC_READ)
        ok = ok && rpc_apply(what, own, part.data, err) && world_send(ranks, 0, CHANNEL_BYTES, &part, err);
    else
        ok = ok && world_receive_copy(ranks, 0, CHANNEL_BYTES, part.data, size, err) &&
             rpc_apply(what, own, part.data, err);
    buffer_free(&part);
    return ok;
}

bool pipeline_follow(world *ranks, backend *own, row_sizes sizes, error *err) {
    buffer message = {0};
    rpc_call what = {.kind = RPC_RUN};
    bool ok = true;
    while (ok && what.kind != RPC_STOP)
        ok = world_receive(ranks, world_rank(ranks) - 1, CHANNEL_WORK, &message, err) &&
             rpc_get(&what, &message, err) &&
             (what.kind == RPC_RUN ? follow_batch(ranks, own, &message, sizes, err)
                                   : follow_command(ranks, own, &what, err));
    buffer_free(&message);
    return ok;
}
