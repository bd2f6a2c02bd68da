/* The ranks of an MPI job, as one of them sees them. One thread makes all MPI calls, so messages move while
 * the stage computes, and no caller is caught in a call that never returns. It polls and sleeps, because
 * MPI's own waits keep a core busy. It also sends heartbeats, by which ranks notice that one has fallen
 * silent.
 *
 * The first failure is final: every later call returns it, report_cancel() is set, and the whole job ends
 * within WORLD_GRACE_SECONDS, in which rank 0 can tell its clients. */
#pragma once

#include "base/buffer.h"
#include "cluster/mpi_module.h"

#define WORLD_GRACE_SECONDS 3.0

/* Messages from one rank on one channel arrive in order. */
typedef enum channel {
    CHANNEL_SETUP,
    CHANNEL_WORK,   /* from each stage to the next */
    CHANNEL_RESULT, /* from the last to the first */
    CHANNEL_BYTES,  /* pages and states, between the first and any other */
    CHANNEL_COUNT,
} channel;

typedef struct world world;

/* A rank that is not heard from for `timeout` seconds has failed. */
world *world_join(const mpi_module *mpi, double timeout, error *err);
/* Waits for the others to leave too. If the job has failed, it logs why and ends the job instead; should MPI
 * not even do that, the result is false and the caller must exit. */
bool world_leave(world *self);

int world_rank(const world *self);
int world_size(const world *self);

/* Takes the message's memory, whatever the result, and does not wait for it to arrive. */
bool world_send(world *self, int to, channel way, buffer *message, error *err);
bool world_send_copy(world *self, int to, channel way, const void *data, size_t size, error *err);
/* Replaces *out with the next message. A result or bytes that take many times the timeout are a failure, for
 * a stage may hang while its thread still answers. */
bool world_receive(world *self, int from, channel way, buffer *out, error *err);
/* The same for a message that must have exactly this size. */
bool world_receive_copy(world *self, int from, channel way, void *data, size_t size, error *err);

/* Fails the job, unless it has failed already. */
void world_fail(world *self, const error *why);
