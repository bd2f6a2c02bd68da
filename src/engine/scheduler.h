/* The policy: which sequences hold pages, and how many rows each gets in the next step. */
#pragma once

#include "engine/sequence.h"

typedef struct scheduler {
    backend *device;
    page_pool *pool;
    int max_running;
    sequence *list; /* in the order of arrival, which is also that of priority */
    int running;
    int rows, prefill_rows; /* in the planned step */
    double work;            /* those rows, weighted by depth */
    double work_seconds;    /* the measured time for one unit of it; 0 at first */
    uint64_t preemptions;
} scheduler;

/* Finds pages for the sequences that have grown and for those that wait, preempting others if need be. Only
 * the backend can fail. */
bool scheduler_place(scheduler *s, error *err);
/* Sets each sequence's `rows`. */
void scheduler_plan(scheduler *s);
/* Learns from the time that the planned step took. */
void scheduler_measure(scheduler *s, double seconds);
/* Takes a sequence's pages away, if it has any. What they hold stays cached. */
void scheduler_stop(scheduler *s, sequence *seq);
