/* Sending rows to their experts, and adding up what comes back. */
#pragma once

#include "backend/cpu/matmul.h"

enum {
    ROUTE_ELSEWHERE = -1, /* in place of an expert that another device runs */
};

typedef struct route {
    int expert;
    int place; /* among the rows once they are grouped by expert */
    float routing_weight;
} route;

/* Each array has room for one item a route. */
typedef struct routing {
    route *choices; /* [row][rank] */
    int32_t *sources;
    row_plan plan;
} routing;

/* `scores` is the router's output. Only hash routing reads `tokens`. */
void routing_choose(routing *r, pool *workers, const experts_op *spec, const float *scores,
                    const int32_t *tokens, int rows);
/* Its second half: gives each of the choices a place, and fills the plan. */
void routing_group(routing *r, const experts_op *spec, int rows);
/* `outputs` has one row a route, in the plan's order. */
void routing_combine(const routing *r, pool *workers, const experts_op *spec, const float *outputs,
                     float *out, int rows, bool add);
