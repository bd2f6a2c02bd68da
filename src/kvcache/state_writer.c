#include "kvcache/state_writer.h"

#include <stdlib.h>
#include <string.h>

#include "base/atomic_file.h"
#include "base/report.h"
#include "base/thread.h"
#include "base/util.h"
#include "kvcache/state_file.h"

enum {
    QUEUE_SLOTS = 64,
    STAGING_BYTES = 32 << 20, /* the most that is queued, except that any two files may be */
};

struct state_writer {
    cache_folder *folder;
    wakeup *engine_wakeup;
    pthread_t thread;
    bool failing; /* the last write failed, and that was logged */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    size_t sent, written; /* under the lock, like `stopping` */
    bool stopping;
    size_t staged; /* bytes, under the lock too */
    state_write queue[QUEUE_SLOTS];
};

static void write_state(state_writer *writer, state_write *job) {
    if (cache_folder_touch(job->path, job->used))
        return; /* an earlier job or another process was faster */
    state_file_add_hash(&job->image);
    cache_folder_make_room(writer->folder, job->image.size);
    error err;
    bool ok = atomic_file_save(job->path, job->image.data, job->image.size, 0600, &err);
    if (!ok && cache_folder_yield_to_full_disk(writer->folder, job->image.size))
        ok = atomic_file_save(job->path, job->image.data, job->image.size, 0600, &err);
    if (ok)
        cache_folder_touch(job->path, job->used);
    else if (!writer->failing)
        log_line(LOG_WARN, "prompt states are not being saved: %s", err.message);
    writer->failing = !ok;
}

static state_write *wait_for_job(state_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    while (writer->written == writer->sent && !writer->stopping)
        pthread_cond_wait(&writer->changed, &writer->lock);
    bool any = writer->written < writer->sent;
    pthread_mutex_unlock(&writer->lock);
    return any ? &writer->queue[writer->written % QUEUE_SLOTS] : NULL;
}

static void *writer_thread(void *context) {
    state_writer *writer = context;
    cache_folder_remove_retired(writer->folder);
    cache_folder_trim(writer->folder, 0);
    for (state_write *job; (job = wait_for_job(writer));) {
        write_state(writer, job);
        size_t size = job->image.size;
        if (size > STAGING_BYTES / QUEUE_SLOTS)
            buffer_free(&job->image);
        pthread_mutex_lock(&writer->lock);
        writer->written++;
        writer->staged -= size;
        pthread_mutex_unlock(&writer->lock);
        wakeup_signal(writer->engine_wakeup);
    }
    cache_folder_trim(writer->folder, 0);
    return NULL;
}

state_writer *state_writer_start(cache_folder *folder, wakeup *engine_wakeup, error *err) {
    state_writer *writer = calloc(1, sizeof *writer);
    if (!writer) {
        fail_memory(err);
        return NULL;
    }
    *writer = (state_writer){.folder = folder,
                             .engine_wakeup = engine_wakeup,
                             .lock = PTHREAD_MUTEX_INITIALIZER,
                             .changed = PTHREAD_COND_INITIALIZER};
    int status = thread_start(&writer->thread, writer_thread, writer);
    if (status == 0)
        return writer;
    fail(err, "cannot start the thread that saves states: %s", strerror(status));
    free(writer);
    return NULL;
}

void state_writer_stop(state_writer *writer) {
    if (!writer)
        return;
    pthread_mutex_lock(&writer->lock);
    writer->stopping = true;
    pthread_cond_signal(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->thread, NULL);
    for (size_t i = 0; i < QUEUE_SLOTS; i++)
        buffer_free(&writer->queue[i].image);
    pthread_cond_destroy(&writer->changed);
    pthread_mutex_destroy(&writer->lock);
    free(writer);
}

state_write *state_writer_next(state_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    size_t taken = writer->sent - writer->written;
    bool full = taken == QUEUE_SLOTS || (taken >= 2 && writer->staged >= STAGING_BYTES);
    pthread_mutex_unlock(&writer->lock);
    return full ? NULL : &writer->queue[writer->sent % QUEUE_SLOTS];
}

void state_writer_send(state_writer *writer) {
    pthread_mutex_lock(&writer->lock);
    writer->staged += writer->queue[writer->sent++ % QUEUE_SLOTS].image.size;
    pthread_cond_signal(&writer->changed);
    pthread_mutex_unlock(&writer->lock);
}
