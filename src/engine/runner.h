/* A step in two halves: the planned rows go to the backend, and later its results become tokens and events.
 */
#pragma once

#include "engine/speculative/drafter.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

/* One sequence's rows in a batch. */
typedef struct flight_part {
    sequence *seq;
    int position, rows; /* the draft's included */
    int outputs;        /* how many of them give logits, */
    int first_output;   /* from this position on */
} flight_part;

/* A batch whose results have not been taken. */
typedef struct flight {
    step_plan plan;
    double started;
    flight_part *parts;
    int part_count;
    bool drew;
    batch_result result; /* at once, from a backend that runs one batch at a time */
} flight;

/* Holds a batch at its largest, so that a step allocates nothing. */
typedef struct runner {
    backend *device;
    drafter *drafter; /* or NULL */
    int hidden_width; /* if that is a head */
    sampler sampler;
    arena mem;
    segment *segments;
    int32_t *tokens, *outputs, *places;
    const float **given;
    draw *draws;
    float *allowed;  /* a row of logits, as a grammar leaves it */
    flight *flights; /* a ring */
    int depth, oldest, flying;
    uint64_t generated, drafted, accepted; /* tokens, in all */
} runner;

bool runner_init(runner *r, const engine_model *parts, error *err);
void runner_free(runner *r);
/* Starts the planned step, while fewer than `depth` are flying. Only a backend can fail, in both of these. */
bool runner_submit(runner *r, scheduler *s, error *err);
/* Finishes the oldest step, and returns it until the next is started. */
const flight *runner_collect(runner *r, scheduler *s, error *err);
