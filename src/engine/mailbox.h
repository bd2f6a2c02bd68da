/* The bounded queue that carries one sequence's events from the engine's thread to its reader. */
#pragma once

#include "base/wakeup.h"
#include "engine/request.h"

enum {
    MAILBOX_EVENTS = 128,
};

typedef struct mailbox {
    wakeup *wakeup;       /* the engine's; its lock guards every mailbox */
    double opened;        /* system_seconds() */
    engine_event *events; /* a ring of MAILBOX_EVENTS + 1, so that EVENT_END always has a place */
    int first, count;
    buffer texts, delivered; /* of the queued events, and of the one that was read last */
    bool paused;             /* from when it is full until it is half empty */
    bool closed, abandoned;
    pthread_cond_t *reader; /* whoever waits for it */
} mailbox;

bool mailbox_open(mailbox *box, wakeup *engine_wakeup, error *err);
void mailbox_free(mailbox *box);

/* The engine's side. */
typedef struct mailbox_status {
    int room; /* events that may be posted; 0 while paused */
    bool abandoned;
} mailbox_status;

mailbox_status mailbox_check(mailbox *box);
/* False, with nothing posted, if memory ran out. */
bool mailbox_post(mailbox *box, const engine_event *event);

/* Each side leaves once. The one that leaves last is told so, and frees the mailbox. */
bool mailbox_close(mailbox *box, const engine_event *end);
bool mailbox_abandon(mailbox *box);

/* The reader's side: generation_read_any(), for a list whose entries `box_at` gives. */
typedef mailbox *mailbox_getter(const void *list, int index);
int mailbox_read_any(const void *list, int count, mailbox_getter *box_at, double timeout, engine_event *out);
