#include "engine/mailbox.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

#include "base/system.h"

enum {
    RING_SIZE = MAILBOX_EVENTS + 1,
};

bool mailbox_open(mailbox *box, wakeup *engine_wakeup, error *err) {
    *box = (mailbox){.wakeup = engine_wakeup,
                     .opened = system_seconds(),
                     .events = malloc(RING_SIZE * sizeof *box->events)};
    return box->events || fail_memory(err);
}

void mailbox_free(mailbox *box) {
    free(box->events);
    buffer_free(&box->texts);
    buffer_free(&box->delivered);
}

mailbox_status mailbox_check(mailbox *box) {
    pthread_mutex_lock(&box->wakeup->lock);
    mailbox_status status = {box->paused ? 0 : MAILBOX_EVENTS - box->count, box->abandoned};
    pthread_mutex_unlock(&box->wakeup->lock);
    return status;
}

static void make_failure(engine_event *event) {
    event->kind = EVENT_END;
    event->finish = FINISH_FAILED;
    event->failure = "out of memory";
    event->text = (meta_string){"", 0};
}

static bool store_text(mailbox *box, meta_string text) {
    if (text.size)
        buffer_append(&box->texts, text.data, text.size);
    return !text.size || !box->texts.failed;
}

static engine_event *push(mailbox *box, const engine_event *event) {
    engine_event *place = &box->events[(box->first + box->count++) % RING_SIZE];
    *place = *event;
    place->seconds = system_seconds() - box->opened;
    box->paused |= box->count >= MAILBOX_EVENTS;
    if (box->reader)
        pthread_cond_signal(box->reader);
    return place;
}

bool mailbox_post(mailbox *box, const engine_event *event) {
    pthread_mutex_lock(&box->wakeup->lock);
    bool stored = store_text(box, event->text);
    if (stored)
        push(box, event);
    pthread_mutex_unlock(&box->wakeup->lock);
    return stored;
}

bool mailbox_close(mailbox *box, const engine_event *end) {
    wakeup *b = box->wakeup;
    pthread_mutex_lock(&b->lock);
    engine_event *place = push(box, end);
    if (!store_text(box, end->text))
        make_failure(place);
    box->closed = true;
    bool last = box->abandoned;
    pthread_mutex_unlock(&b->lock);
    return last;
}

bool mailbox_abandon(mailbox *box) {
    wakeup *b = box->wakeup;
    pthread_mutex_lock(&b->lock);
    box->abandoned = true;
    bool last = box->closed;
    if (!last)
        wakeup_signal_locked(b);
    pthread_mutex_unlock(&b->lock);
    return last;
}

static void pop(mailbox *box, engine_event *out) {
    *out = box->events[box->first];
    box->first = (box->first + 1) % RING_SIZE;
    box->count--;
    buffer_truncate(&box->delivered, 0);
    if (out->text.size) {
        buffer_append(&box->delivered, box->texts.data, out->text.size);
        buffer_consume(&box->texts, out->text.size);
    }
    out->text.data = buffer_text(&box->delivered);
    if (box->delivered.failed)
        make_failure(out);
    if (box->paused && box->count <= MAILBOX_EVENTS / 2) {
        box->paused = false;
        wakeup_signal_locked(box->wakeup);
    }
}

/* The mailbox whose next event is the oldest, or -1. Until the next call they all wake `reader`. */
static int find_oldest(const void *list, int count, mailbox_getter *box_at, pthread_cond_t *reader) {
    int oldest = -1;
    double oldest_time = INFINITY;
    for (int i = 0; i < count; i++) {
        mailbox *box = box_at(list, i);
        if (!box)
            continue;
        box->reader = reader;
        bool readable = box->count && !box->delivered.failed;
        double time = readable ? box->opened + box->events[box->first].seconds : INFINITY;
        if (time < oldest_time) {
            oldest = i;
            oldest_time = time;
        }
    }
    return oldest;
}

int mailbox_read_any(const void *list, int count, mailbox_getter *box_at, double timeout, engine_event *out) {
    const mailbox *any = NULL;
    for (int i = 0; i < count && !any; i++)
        any = box_at(list, i);
    if (!any)
        return -1;
    struct timespec deadline = system_deadline(timeout);
    pthread_cond_t reader = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&any->wakeup->lock);
    while (find_oldest(list, count, box_at, &reader) < 0 && timeout > 0 &&
           pthread_cond_timedwait(&reader, &any->wakeup->lock, &deadline) == 0) {
    }
    int index = find_oldest(list, count, box_at, NULL);
    if (index >= 0)
        pop(box_at(list, index), out);
    pthread_mutex_unlock(&any->wakeup->lock);
    pthread_cond_destroy(&reader);
    return index;
}
