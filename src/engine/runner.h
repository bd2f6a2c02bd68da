/* A step in two halves: the planned rows go to the backend, and later its results become tokens and events.
 */
#pragma once

#include "engine/requester.h"
#include "engine/scheduler.h"
#include "engine/speculative/drafter.h"

/* A batch whose results have not been taken. */
typedef struct inflight_batch {
    step_plan plan;
    double started;
    part_list parts;
    bool must_land;      /* before the next one starts */
    bool samples;        /* the backend samples the tokens itself, */
    bool has_requests;   /* by the requester's requests */
    batch_result result; /* at once, from a backend that runs one batch at a time */
} inflight_batch;

/* Holds a batch at its largest, so that a step allocates nothing. */
typedef struct runner {
    backend *device;
    drafter *drafter; /* or NULL */
    int hidden_width; /* if the drafter is an MTP head */
    bool submits;     /* rather than runs */
    bool overlaps;    /* see backend_overlaps() */
    requester requester;
    arena mem;
    segment *segments;
    int32_t *tokens, *outputs, *mrope_positions;
    const float **input_embeds;
    bidirectional_range *ranges;
    const lora_adapter **adapters;
    sample_params *sampling_params;
    inflight_batch *inflight_batches; /* a ring */
    int depth, oldest, in_flight;
    uint64_t generated, drafted, accepted; /* tokens, in all */
} runner;

bool runner_init(runner *r, const engine_model *parts, error *err);
void runner_free(runner *r);
/* Starts the planned step, while fewer than `depth` are in flight. Only a backend can fail, in both of these.
 */
bool runner_submit(runner *r, scheduler *s, error *err);
/* With `overlaps`: whether the step in flight must be finished before another is planned. */
bool runner_must_land(const runner *r);
/* Finishes the oldest step, and returns it until the next is started. */
const inflight_batch *runner_collect(runner *r, scheduler *s, error *err);
