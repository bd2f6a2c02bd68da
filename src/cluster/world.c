#include "cluster/world.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/thread.h"
#include "base/util.h"
#include "cluster/mpi_transport.h"

#define HEARTBEAT_SECONDS 0.1
/* When a rank dies, mpirun sends the others SIGTERM, and SIGKILL a second later: that is all the time there
 * is to fail the open requests. */
#define TIMEOUT_WHILE_STOPPING 0.6
#define LONE_SIGNAL_SECONDS 1.5 /* how long a signalled stage waits to hear that rank 0 was too */
#define LONGEST_TICK 0.25       /* so that a stall of this process is not taken for silence of others */
#define CHECK_SECONDS 0.05      /* how often a waiting caller checks for timeouts */
#define HANDOVER_SECONDS 2e-3   /* how long a sender yields to the MPI thread, at most */

/* While a caller waits, the thread sleeps for a small share of the wait so far, which is also the delay that
 * sleeping adds. Otherwise it depends on whether messages are under way, or were lately. */
#define SLEEP_SHARE (1.0 / 128)
#define SHORTEST_SLEEP 20e-6
#define LONGEST_SLEEP 5e-3
#define SLEEP_MOVING 250e-6
#define SLEEP_IDLE 25e-3

enum {
    TAG_FAILURE = TAG_HEARTBEAT + 1,
    TAG_EXIT,
    TIMEOUTS_FOR_A_STEP = 20,
};

typedef struct peer {
    double heard;
    bool stopping; /* it was signalled */
    bool gone;
} peer;

struct world {
    int rank, size;
    double timeout;
    pthread_t thread;
    mpi_transport transport; /* used only by the MPI thread */

    pthread_mutex_t lock; /* over all that follows */
    pthread_cond_t for_thread, for_caller;
    packet *outbox, *inbox;
    double clock, last_tick;
    double carried, last_heartbeat, worked, unsignalled, waiting_since, ends_at; /* on that clock */
    bool waiting, leaving, left, failed, reported;
    error failure;
    peer peers[];
};

static void wait_for(world *self, pthread_cond_t *signal, double seconds) {
    struct timespec until = system_deadline(seconds);
    pthread_cond_timedwait(signal, &self->lock, &until);
}

/* Two ranks watch each other if messages pass between them. */
static bool is_watched(const world *self, int other) {
    return other != self->rank && (self->rank == 0 || other == 0 || abs(other - self->rank) == 1);
}

static bool post(world *self, int to, int tag, const void *data, size_t size, error *err) {
    buffer bytes = {0};
    buffer_append(&bytes, data, size);
    return packets_add(&self->outbox, (envelope){to, tag, size}, &bytes, err);
}

static void declare_failure(world *self, const char *message) {
    if (self->failed)
        return;
    self->failed = true;
    self->ends_at = self->clock + WORLD_GRACE_SECONDS;
    error_set(&self->failure, ERROR_FAILED, "%s", message);
    report_cancel(true);
    pthread_cond_signal(&self->for_caller);
    if (self->rank == 0)
        return;
    error_prefix(&self->failure, "stage %d", self->rank);
    post(self, 0, TAG_FAILURE, self->failure.message, strlen(self->failure.message), NULL);
}

static void tell_watchers(world *self, int tag) {
    error err;
    for (int other = 0; other < self->size; other++)
        if (is_watched(self, other) && !post(self, other, tag, &(bool){report_cancelled()}, 1, &err))
            declare_failure(self, err.message);
}

static bool check_peers(world *self, error *err) {
    double limit =
        self->rank == 0 && self->waiting && report_cancelled() ? TIMEOUT_WHILE_STOPPING : self->timeout;
    for (int other = 0; other < self->size; other++) {
        double silence = self->clock - self->peers[other].heard;
        if (!is_watched(self, other) || self->peers[other].gone || silence <= limit)
            continue;
        if (self->clock - self->carried > limit / 2)
            return fail(err, "MPI has been silent for %.1f seconds; a stage has probably died", silence);
        return fail(err, "stage %d has been silent for %.1f seconds; it is dead or cannot be reached", other,
                    silence);
    }
    if (self->rank == 0 || !report_cancelled() || self->peers[0].stopping)
        self->unsignalled = self->clock;
    return self->clock - self->unsignalled < LONE_SIGNAL_SECONDS || fail(err, "was stopped by a signal");
}

/* Advances the clock, and fails the job if a peer has been silent for too long. */
static void tick(world *self) {
    double now = system_seconds();
    self->clock += MIN(now - self->last_tick, LONGEST_TICK);
    self->last_tick = now;
    error err;
    if (!check_peers(self, &err))
        declare_failure(self, err.message);
}

static void deliver(world *self, packet *arrived) {
    for (packet **link = &arrived, *p; (p = *link);) {
        peer *from = &self->peers[p->label.peer];
        from->heard = self->clock;
        if (p->label.tag < CHANNEL_COUNT) {
            self->worked = self->clock;
            link = &p->next;
            continue;
        }
        if (p->label.tag == TAG_FAILURE)
            declare_failure(self, buffer_text(&p->bytes));
        else
            from->stopping |= buffer_text(&p->bytes)[0];
        from->gone |= p->label.tag == TAG_EXIT;
        packets_drop(link);
    }
    packets_append(&self->inbox, arrived);
}

/* Sends the outbox and receives what has arrived, with the lock released meanwhile. */
static void make_round(world *self) {
    if (!self->leaving && self->clock - self->last_heartbeat >= HEARTBEAT_SECONDS) {
        self->last_heartbeat = self->clock;
        tell_watchers(self, TAG_HEARTBEAT);
    }
    packet *outgoing = self->outbox, *arrived = NULL;
    bool is_news = outgoing != NULL;
    self->outbox = NULL;
    pthread_mutex_unlock(&self->lock);
    error err;
    bool ok = mpi_transport_progress(&self->transport, outgoing, &arrived, &err);
    pthread_mutex_lock(&self->lock);
    if (is_news || arrived)
        pthread_cond_signal(&self->for_caller);
    self->carried = self->clock;
    deliver(self, arrived);
    if (!ok)
        declare_failure(self, err.message);
    tick(self);
}

static double choose_sleep(const world *self) {
    if (mpi_transport_is_busy(&self->transport))
        return self->waiting ? SHORTEST_SLEEP : SLEEP_MOVING;
    if (self->waiting)
        return MAX(MIN((self->clock - self->waiting_since) * SLEEP_SHARE, LONGEST_SLEEP), SHORTEST_SLEEP);
    return self->clock - self->worked < 1 ? LONGEST_SLEEP : SLEEP_IDLE;
}

static bool all_have_left(const world *self) {
    for (int other = 0; other < self->size; other++)
        if (is_watched(self, other) && !self->peers[other].gone)
            return false;
    return self->leaving && !self->failed && !self->outbox && !self->transport.under_way;
}

static void report_failure(world *self) {
    if (!self->reported)
        log_line(LOG_NOTE, "ingot: %s", self->failure.message);
    self->reported = true;
}

static void *carry_messages(void *context) {
    world *self = context;
    pthread_mutex_lock(&self->lock);
    for (make_round(self); !all_have_left(self); make_round(self)) {
        if (self->failed && self->clock >= self->ends_at) {
            report_failure(self);
            pthread_mutex_unlock(&self->lock);
            self->transport.mpi->abort();
            return NULL;
        }
        if (!self->outbox)
            wait_for(self, &self->for_thread, choose_sleep(self));
    }
    self->left = true;
    pthread_cond_signal(&self->for_caller);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

world *world_join(const mpi_module *mpi, double timeout, error *err) {
    int rank, size;
    if (!mpi->start(&rank, &size, err))
        return NULL;
    world *self = calloc(1, sizeof *self + (size_t)size * sizeof(peer));
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    *self = (world){.rank = rank,
                    .size = size,
                    .timeout = timeout,
                    .transport.mpi = mpi,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .for_thread = PTHREAD_COND_INITIALIZER,
                    .for_caller = PTHREAD_COND_INITIALIZER,
                    .last_tick = system_seconds()};
    int status = thread_start(&self->thread, carry_messages, self);
    if (status == 0)
        return self;
    fail(err, "cannot start a thread: %s", strerror(status));
    free(self);
    return NULL;
}

bool world_leave(world *self) {
    pthread_mutex_lock(&self->lock);
    self->leaving = !self->failed;
    if (self->leaving)
        tell_watchers(self, TAG_EXIT);
    /* After a failure, rank 0 has now told its clients. The others leave it the time for that. */
    while (!self->left && !(self->failed && self->clock > self->ends_at + 1)) {
        if (self->failed && self->rank == 0) {
            self->ends_at = MIN(self->ends_at, self->clock);
            report_failure(self);
        }
        pthread_cond_signal(&self->for_thread);
        wait_for(self, &self->for_caller, CHECK_SECONDS);
        tick(self);
    }
    bool left = self->left;
    if (!left)
        report_failure(self);
    pthread_mutex_unlock(&self->lock);
    if (!left) { /* the thread is stuck in MPI, so its memory cannot be freed */
        pthread_detach(self->thread);
        return false;
    }
    pthread_join(self->thread, NULL);
    self->transport.mpi->finish();
    while (self->inbox)
        packets_drop(&self->inbox);
    free(self);
    return true;
}

int world_rank(const world *self) {
    return self->rank;
}

int world_size(const world *self) {
    return self->size;
}

/* Releases the lock, and returns false if the job has failed. */
static bool conclude(world *self, error *err) {
    bool ok = !self->failed || fail(err, "%s", self->failure.message);
    pthread_mutex_unlock(&self->lock);
    return ok;
}

bool world_send(world *self, int to, channel way, buffer *message, error *err) {
    error why;
    pthread_mutex_lock(&self->lock);
    if (!self->failed && !packets_add(&self->outbox, (envelope){to, way, message->size}, message, &why))
        declare_failure(self, why.message);
    buffer_free(message);
    self->worked = self->clock;
    pthread_cond_signal(&self->for_thread);
    wait_for(self, &self->for_caller, HANDOVER_SECONDS);
    return conclude(self, err);
}

bool world_send_copy(world *self, int to, channel way, const void *data, size_t size, error *err) {
    buffer message = {0};
    buffer_append(&message, data, size);
    return world_send(self, to, way, &message, err);
}

static bool take_packet(world *self, int from, channel way, buffer *out) {
    packet **link = &self->inbox;
    while (*link && ((*link)->label.peer != from || (*link)->label.tag != (int)way))
        link = &(*link)->next;
    if (!*link)
        return false;
    *out = (*link)->bytes;
    (*link)->bytes = (buffer){0};
    packets_drop(link);
    return true;
}

static bool may_still_come(const world *self, int from, channel way, double waited, error *err) {
    if (self->peers[from].gone)
        return fail(err, "stage %d left the job early", from);
    if (way == CHANNEL_SETUP)
        return report_continue(err);
    return self->rank > 0 || waited < TIMEOUTS_FOR_A_STEP * self->timeout ||
           fail(err,
                "a step has taken %.0f seconds, so a stage is stuck; if it is only slow, raise "
                "--stage-timeout",
                waited);
}

bool world_receive(world *self, int from, channel way, buffer *out, error *err) {
    buffer_free(out);
    pthread_mutex_lock(&self->lock);
    self->waiting = true;
    self->waiting_since = self->clock;
    while (!self->failed && !take_packet(self, from, way, out)) {
        error why;
        if (!may_still_come(self, from, way, self->clock - self->waiting_since, &why))
            declare_failure(self, why.message);
        pthread_cond_signal(&self->for_thread);
        wait_for(self, &self->for_caller, CHECK_SECONDS);
        tick(self);
    }
    self->waiting = false;
    return conclude(self, err);
}

bool world_receive_copy(world *self, int from, channel way, void *data, size_t size, error *err) {
    buffer message = {0};
    bool ok = world_receive(self, from, way, &message, err) &&
              (message.size == size ||
               fail(err, "stage %d sent %zu bytes, not %zu; run the same build of ingot on every machine",
                    from, message.size, size));
    if (ok)
        memcpy(data, buffer_text(&message), size);
    buffer_free(&message);
    return ok;
}

void world_fail(world *self, const error *why) {
    pthread_mutex_lock(&self->lock);
    declare_failure(self, why->message);
    pthread_mutex_unlock(&self->lock);
}
