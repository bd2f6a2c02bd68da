#include "backend/cpu/routing.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/scalar.h"

typedef struct routing_job {
    const routing *routes;
    const experts_op *spec;
    const float *in;
    float *out;
    bool add;
    const int32_t *tokens;
} routing_job;

/* The indices of the `wanted` largest scores, by an insertion sort of the best so far. NaN loses every
 * comparison, so some are always chosen. */
static void find_best(const float *scores, int count, int *best, int wanted) {
    for (int index = 0; index < count; index++) {
        int rank = index < wanted ? index : wanted;
        for (; rank > 0 && scores[index] > scores[best[rank - 1]]; rank--)
            if (rank < wanted)
                best[rank] = best[rank - 1];
        if (rank < wanted)
            best[rank] = index;
    }
}

static void close_weak_groups(const router_spec *how, float *ranking, int count) {
    const int size = count / how->groups;
    float worths[EXPERTS_MAX];
    int order[EXPERTS_MAX];
    for (int group = 0; group < how->groups; group++) {
        const float *members = ranking + group * size;
        int best[2] = {0};
        find_best(members, size, best, 2);
        worths[group] = members[best[0]] + (how->sigmoid ? members[best[1]] : 0);
    }
    find_best(worths, how->groups, order, how->groups);
    for (int rank = how->groups_used; rank < how->groups; rank++)
        for (int i = 0; i < size; i++)
            ranking[order[rank] * size + i] = -INFINITY;
}

/* For a router that has no softmax. */
static float squash(const router_spec *how, float score) {
    return how->sqrt_softplus ? sqrtf(softplus(score)) : sigmoid(score);
}

static void choose_experts(const experts_op *spec, const float *scores, int count, int *best) {
    const router_spec *how = &spec->routing;
    float ranking[EXPERTS_MAX] = {0};
    for (int i = 0; i < count; i++)
        ranking[i] = how->sigmoid
                         ? squash(how, scores[i]) + (how->selection_bias ? how->selection_bias[i] : 0)
                         : scores[i];
    if (how->groups)
        close_weak_groups(how, ranking, count);
    find_best(ranking, count, best, spec->used);
}

/* An expert's routing weight before it is divided by the total. */
static float affinity(const experts_op *spec, float score, float top) {
    return spec->routing.sigmoid ? squash(&spec->routing, score) : expf(score - top);
}

static void choose_row(void *context, size_t row, int worker) {
    (void)worker;
    const routing_job *job = context;
    const experts_op *spec = job->spec;
    const int count = (int)spec->router->dims[1], used = spec->used;
    const float *scores = job->in + row * count;
    int best[EXPERTS_MAX_USED] = {0};
    if (spec->routing.token_experts)
        memcpy(best, spec->routing.token_experts + (size_t)job->tokens[row] * used, used * sizeof *best);
    else
        choose_experts(spec, scores, count, best);
    float top = scores[best[0]], total = 0;
    if (!spec->routing.sigmoid || spec->among_used)
        for (int i = 0; i < (spec->among_used ? used : count); i++)
            total += affinity(spec, scores[spec->among_used ? best[i] : i], top);
    if (spec->routing.sigmoid) /* every sigmoid may have underflowed */
        total = spec->among_used ? total + 1e-20f : 1;
    for (int rank = 0; rank < used; rank++)
        job->routes->choices[row * used + rank] =
            (route){.expert = best[rank],
                    .routing_weight = affinity(spec, scores[best[rank]], top) / total *
                                      (spec->scales ? spec->scales[best[rank]] : 1)};
}

void routing_choose(routing *r, pool *workers, const experts_op *spec, const float *scores,
                    const int32_t *tokens, int rows) {
    pool_run(workers, (size_t)rows, choose_row, &(routing_job){r, spec, scores, NULL, false, tokens});
    routing_group(r, spec, rows);
}

void routing_group(routing *r, const experts_op *spec, int rows) {
    int next[EXPERTS_MAX] = {0}, routes = rows * spec->used;
    for (int i = 0; i < routes; i++)
        if (r->choices[i].expert != ROUTE_ELSEWHERE)
            next[r->choices[i].expert]++;
    r->plan = (row_plan){.strips = r->plan.strips, .sources = r->sources};
    for (int expert = 0; expert < (int)spec->router->dims[1]; expert++) {
        int count = next[expert];
        next[expert] = r->plan.rows;
        row_plan_add(&r->plan, count, expert);
    }
    for (int i = 0; i < routes; i++) {
        if (r->choices[i].expert == ROUTE_ELSEWHERE)
            continue;
        r->choices[i].place = next[r->choices[i].expert]++;
        r->sources[r->choices[i].place] = i / spec->used;
    }
}

static void combine_row(void *context, size_t row, int worker) {
    (void)worker;
    const routing_job *job = context;
    size_t width = job->spec->down->dims[1];
    const route *choices = job->routes->choices + row * job->spec->used;
    if (!job->add)
        memset(job->out + row * width, 0, width * sizeof(float));
    for (int rank = 0; rank < job->spec->used; rank++)
        if (choices[rank].expert != ROUTE_ELSEWHERE)
            add_scaled(job->out + row * width, job->in + choices[rank].place * width, width,
                       choices[rank].routing_weight);
}

void routing_combine(const routing *r, pool *workers, const experts_op *spec, const float *outputs,
                     float *out, int rows, bool add) {
    pool_run(workers, (size_t)rows, combine_row, &(routing_job){r, spec, outputs, out, add, NULL});
}
