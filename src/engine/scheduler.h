/* The policy of continuous batching: which sequences hold KV cache pages and states, and how many rows each
 * gets in the next step. */
#pragma once

#include "engine/sequence.h"

typedef struct step_plan {
    int rows, prefill_rows;
    int outputs;
    int decode_count; /* the sequences that get a next token of their reply */
    double work;      /* the rows but for drafts, weighted by their positions */
} step_plan;

typedef struct scheduler {
    backend *device;
    backend *store; /* for calls on pages */
    page_pool *pool;
    state_pool *states;
    int max_running;
    sequence *list; /* in the order of arrival, which decides between groups with equal shares */
    int running;
    step_plan step;
    double work_seconds; /* the measured time for one unit of work; 0 at first */
    uint64_t preemptions;
} scheduler;

/* For a sequence that has just joined the list. */
void scheduler_welcome(scheduler *s, sequence *seq);
/* Takes the snapshots that are due, and finds pages for the sequences that have grown and for those that
 * wait, preempting others if need be. Only the backend can fail. */
bool scheduler_place(scheduler *s, error *err);
/* Sets each sequence's `rows` for the next batch. A pipeline takes `depth` batches at once, and has
 * `in_flight` now. */
void scheduler_plan(scheduler *s, int depth, int in_flight);
/* Notes that a sequence was run up to `end`, and that the tokens before `valid` are its own. If its state
 * can't forget the rest, the whole run is undone. */
void scheduler_record(scheduler *s, sequence *seq, int valid, int end);
/* Learns from the time that a step took. */
void scheduler_measure(scheduler *s, const step_plan *step, double seconds);
/* The time that a row adds to a large step; 0 if that is not known yet. */
double scheduler_row_seconds(const scheduler *s, int position);
/* Takes a sequence's pages and state away, if it has any. What they hold stays cached. */
void scheduler_stop(scheduler *s, sequence *seq);
