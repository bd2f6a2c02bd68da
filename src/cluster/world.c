#include "cluster/world.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

#define PULSE_SECONDS 0.1
/* When a rank dies, mpirun sends the others SIGTERM, and SIGKILL a second later: that is all the time there
 * is to fail the open requests. */
#define TIMEOUT_WHILE_STOPPING 0.6
#define LONE_SIGNAL_SECONDS 1.5 /* a stage that was signalled waits so long to hear that rank 0 was too */
#define LONGEST_TICK 0.25       /* time for which this process was held up does not count against others */

/* A wait sleeps for a small share of its length so far, which is also the delay that sleeping adds. */
#define NAP_SHARE (1.0 / 128)
#define SHORTEST_NAP 20e-6
#define LONGEST_NAP 5e-3
/* The thread's: while a message is under way, while the job is at work, and while it is idle. */
#define NAP_MOVING 250e-6
#define NAP_WORKING 3e-3
#define NAP_IDLE 25e-3

enum {
    TAG_PULSE = CHANNEL_COUNT,
    TAG_FAILURE,
    TIMEOUTS_FOR_A_STEP = 20,
};

/* What a pulse says. */
typedef enum mood {
    MOOD_RUNNING,
    MOOD_STOPPING, /* it was signalled */
    MOOD_GONE,     /* this is its last message */
} mood;

typedef struct parcel {
    envelope label;
    buffer bytes;
    transfer moving;
    bool outgoing, done;
    struct parcel *next;
} parcel;

typedef struct peer {
    double heard;
    mood said;
} peer;

/* Times are on `clock`. */
struct world {
    const mpi_module *mpi;
    int rank, size;
    double timeout;
    pthread_t thread;

    pthread_mutex_t lock; /* over MPI, and all that follows */
    parcel *parcels;      /* in the order in which they began */
    double clock, last_tick, pulsed, worked, signalled, failed_at;
    bool waiting, leaving, finished, failed;
    error failure;
    peer peers[];
};

static void nap(double seconds) {
    nanosleep(&(struct timespec){.tv_nsec = (long)(seconds * 1e9)}, NULL);
}

/* Two ranks watch each other if messages pass between them. */
static bool is_watched(const world *self, int other) {
    return other != self->rank && (self->rank == 0 || other == 0 || abs(other - self->rank) == 1);
}

static bool begin_transfer(world *self, envelope label, buffer *bytes, bool outgoing, error *err) {
    parcel *fresh = bytes->failed ? NULL : calloc(1, sizeof *fresh);
    if (!fresh || !(outgoing ? self->mpi->send(label, bytes->data, &fresh->moving, err)
                             : self->mpi->receive(label, bytes->data, &fresh->moving, err))) {
        if (!fresh)
            fail_memory(err);
        free(fresh);
        buffer_free(bytes);
        return false;
    }
    fresh->label = label;
    fresh->bytes = *bytes;
    fresh->outgoing = outgoing;
    *bytes = (buffer){0};
    parcel **end = &self->parcels;
    while (*end)
        end = &(*end)->next;
    *end = fresh;
    if (label.tag < CHANNEL_COUNT)
        self->worked = self->clock;
    return true;
}

static bool post(world *self, int to, int tag, const void *data, size_t size, error *err) {
    buffer bytes = {0};
    buffer_append(&bytes, data, size);
    return begin_transfer(self, (envelope){to, tag, size}, &bytes, true, err);
}

static void declare_failure(world *self, const char *message) {
    if (self->failed)
        return;
    self->failed = true;
    self->failed_at = self->clock;
    error_set(&self->failure, ERROR_FAILED, "%s", message);
    report_cancel(true);
    if (self->rank == 0)
        return;
    error_prefix(&self->failure, "stage %d", self->rank);
    post(self, 0, TAG_FAILURE, self->failure.message, strlen(self->failure.message), NULL);
}

static void drop(parcel **link) {
    parcel *old = *link;
    *link = old->next;
    buffer_free(&old->bytes);
    free(old);
}

static bool accept_messages(world *self, error *err) {
    for (envelope label; self->mpi->probe(&label, err);) {
        if (label.peer < 0)
            return true;
        buffer bytes = {0};
        buffer_extend(&bytes, label.size);
        if (!begin_transfer(self, label, &bytes, false, err))
            break;
        self->peers[label.peer].heard = self->clock;
    }
    return false;
}

static void read_notice(world *self, const parcel *notice) {
    peer *from = &self->peers[notice->label.peer];
    if (notice->label.tag == TAG_FAILURE)
        declare_failure(self, buffer_text(&notice->bytes));
    else
        from->said = MAX(from->said, (mood)buffer_text(&notice->bytes)[0]);
}

static bool finish_transfers(world *self, error *err) {
    for (parcel **link = &self->parcels, *p; (p = *link);) {
        if (!p->done && !self->mpi->test(&p->moving, &p->done, err))
            return false;
        bool is_notice = !p->outgoing && p->label.tag >= CHANNEL_COUNT;
        if (p->done && is_notice)
            read_notice(self, p);
        if (p->done && (p->outgoing || is_notice))
            drop(link);
        else
            link = &p->next;
    }
    return true;
}

static bool send_pulses(world *self, mood now, error *err) {
    self->pulsed = self->clock;
    for (int other = 0; other < self->size; other++)
        if (is_watched(self, other) && !post(self, other, TAG_PULSE, &(char){(char)now}, 1, err))
            return false;
    return true;
}

static bool check_peers(world *self, error *err) {
    bool hurried = self->rank == 0 && self->waiting && report_cancelled();
    for (int other = 0; other < self->size; other++) {
        double silence = self->clock - self->peers[other].heard;
        if (is_watched(self, other) && self->peers[other].said != MOOD_GONE &&
            silence > (hurried ? TIMEOUT_WHILE_STOPPING : self->timeout))
            return fail(err, "stage %d has been silent for %.1f seconds; it is dead or cannot be reached",
                        other, silence);
    }
    if (self->rank == 0 || !report_cancelled() || self->peers[0].said != MOOD_RUNNING)
        self->signalled = self->clock;
    return self->clock - self->signalled < LONE_SIGNAL_SECONDS || fail(err, "was stopped by a signal");
}

/* Does whatever is due, without waiting. */
static void pump(world *self) {
    double now = system_seconds();
    self->clock += MIN(now - self->last_tick, LONGEST_TICK);
    self->last_tick = now;
    bool pulse_due = !self->leaving && self->clock - self->pulsed >= PULSE_SECONDS;
    error err;
    if (!accept_messages(self, &err) || !finish_transfers(self, &err) ||
        (pulse_due && !send_pulses(self, report_cancelled() ? MOOD_STOPPING : MOOD_RUNNING, &err)) ||
        !check_peers(self, &err))
        declare_failure(self, err.message);
}

static bool is_moving(const world *self) {
    for (const parcel *p = self->parcels; p; p = p->next)
        if (!p->done && (self->leaving || p->label.tag < CHANNEL_COUNT))
            return true;
    return false;
}

static bool all_have_left(const world *self) {
    for (int other = 0; other < self->size; other++)
        if (is_watched(self, other) && self->peers[other].said != MOOD_GONE)
            return false;
    return !is_moving(self);
}

static void end_job(const world *self) {
    log_line(LOG_NOTE, "ingot: %s", self->failure.message);
    self->mpi->abort();
}

static void *watch(void *context) {
    world *self = context;
    for (;;) {
        pthread_mutex_lock(&self->lock);
        pump(self);
        if (self->failed && self->clock - self->failed_at > WORLD_GRACE_SECONDS)
            end_job(self);
        bool finished = self->finished;
        double seconds = is_moving(self)                  ? NAP_MOVING
                         : self->clock - self->worked < 1 ? NAP_WORKING
                                                          : NAP_IDLE;
        pthread_mutex_unlock(&self->lock);
        if (finished)
            return NULL;
        nap(seconds);
    }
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
    *self = (world){.mpi = mpi, .rank = rank, .size = size, .timeout = timeout};
    self->last_tick = system_seconds();
    pthread_mutex_init(&self->lock, NULL);
    int status = pthread_create(&self->thread, NULL, watch, self);
    if (status == 0)
        return self;
    fail(err, "cannot start a thread: %s", strerror(status));
    free(self);
    return NULL;
}

void world_leave(world *self) {
    pthread_mutex_lock(&self->lock);
    error err;
    self->leaving = !self->failed;
    if (self->leaving && !send_pulses(self, MOOD_GONE, &err))
        declare_failure(self, err.message);
    /* After a failure the other ranks wait here, for rank 0 or their own thread to end the job. */
    for (; self->failed || !all_have_left(self); pump(self)) {
        if (self->failed && self->rank == 0)
            end_job(self);
        pthread_mutex_unlock(&self->lock);
        nap(LONGEST_NAP);
        pthread_mutex_lock(&self->lock);
    }
    self->finished = true;
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    self->mpi->finish();
    while (self->parcels)
        drop(&self->parcels);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

int world_rank(const world *self) {
    return self->rank;
}

int world_size(const world *self) {
    return self->size;
}

/* Drops the lock, and says whether the job is still sound. */
static bool conclude(world *self, error *err) {
    bool ok = !self->failed || fail(err, "%s", self->failure.message);
    pthread_mutex_unlock(&self->lock);
    return ok;
}

bool world_send(world *self, int to, channel way, buffer *message, error *err) {
    error why;
    pthread_mutex_lock(&self->lock);
    if (!self->failed && !begin_transfer(self, (envelope){to, way, message->size}, message, true, &why))
        declare_failure(self, why.message);
    buffer_free(message);
    pump(self);
    return conclude(self, err);
}

bool world_send_copy(world *self, int to, channel way, const void *data, size_t size, error *err) {
    buffer message = {0};
    buffer_append(&message, data, size);
    return world_send(self, to, way, &message, err);
}

static parcel **find_parcel(world *self, int from, channel way) {
    parcel **link = &self->parcels;
    while (*link && ((*link)->outgoing || (*link)->label.peer != from || (*link)->label.tag != (int)way))
        link = &(*link)->next;
    return link;
}

static bool may_still_come(const world *self, int from, channel way, double waited, error *err) {
    if (self->peers[from].said == MOOD_GONE)
        return fail(err, "stage %d left the job early", from);
    return self->rank > 0 || way == CHANNEL_SETUP || waited < TIMEOUTS_FOR_A_STEP * self->timeout ||
           fail(err,
                "a step has taken %.0f seconds, so a stage is stuck; if it is only slow, raise "
                "--stage-timeout",
                waited);
}

bool world_receive(world *self, int from, channel way, buffer *out, error *err) {
    buffer_free(out);
    pthread_mutex_lock(&self->lock);
    pump(self);
    self->waiting = true;
    for (double start = self->clock; !self->failed; pump(self)) {
        parcel **link = find_parcel(self, from, way);
        error why;
        if (*link && (*link)->done) {
            *out = (*link)->bytes;
            (*link)->bytes = (buffer){0};
            drop(link);
            break;
        }
        if (!*link && !may_still_come(self, from, way, self->clock - start, &why))
            declare_failure(self, why.message);
        double seconds = *link ? 0 : MIN((self->clock - start) * NAP_SHARE, LONGEST_NAP);
        pthread_mutex_unlock(&self->lock);
        nap(MAX(seconds, SHORTEST_NAP));
        pthread_mutex_lock(&self->lock);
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
