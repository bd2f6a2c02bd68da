/* Routing to experts (experts.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

typedef struct expert_route {
    int32_t expert;
    int32_t place; /* the row of the experts' products that it takes; negative if the CPU runs it */
    float routing_weight;
} expert_route;

/* Consecutive rows of a product, which use the same weights. */
typedef struct row_group {
    int32_t expert, first, count;
    int32_t slot; /* where the expert's tiles are among the matrix's */
} row_group;

enum {
    MAX_EXPERT_GROUPS = 32,
};

/* What a router's score becomes, before the routing weights are normalized. */
typedef enum expert_affinity {
    AFFINITY_SOFTMAX,
    AFFINITY_SIGMOID,
    AFFINITY_SQRT_SOFTPLUS,
} expert_affinity;

/* The rules are those of experts_op. */
typedef struct routing {
    int rows, experts, used;
    expert_affinity affinity;
    bool among_used;
    const float *scales, *selection_bias; /* each NULL, or one an expert */
    int expert_groups, open_groups;       /* router_spec's `groups` and `groups_used` */
    const int32_t *token_experts;         /* or NULL */
    const batch_row *batch_rows;          /* for their tokens */
    float *scores;
    int score_stride;
    int group_rows;       /* the most rows in a group */
    expert_route *routes; /* rows x used */
    int32_t *sources;     /* the row that each place belongs to */
    row_group *groups;    /* routed_groups() of them; the last may be empty */
} routing;

HOST_AND_DEVICE int routed_groups(const routing *work) {
    int routes = work->rows * work->used, firsts = MIN(routes, work->experts);
    return firsts + (routes - firsts) / work->group_rows;
}

/* Fills the routes, sources and groups, and overwrites the scores. */
void launch_route(const gpu *on, const routing *work);
/* Sums the results of each row's experts, times their routing weights. */
void launch_combine(const gpu *on, const routing *work, const float *results, int width, float *out,
                    bool adds);
/* The same for a shared expert, whose weight is the sigmoid of the row's one score. */
void launch_combine_shared(const gpu *on, const float *scores, const float *results, int rows, int width,
                           float *out, bool adds);

END_C
