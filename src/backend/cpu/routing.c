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
} routing_job;

/* An insertion sort of the best so far. NaN scores lose every comparison, so some experts are always chosen.
 */
static void choose_row(void *context, size_t row, int worker) {
    (void)worker;
    const routing_job *job = context;
    const int count = (int)job->spec->router->dims[1], used = job->spec->used;
    const float *scores = job->in + row * count;
    route *best = job->routes->choices + row * used;
    for (int expert = 0; expert < count; expert++) {
        int rank = expert < used ? expert : used;
        for (; rank > 0 && scores[expert] > scores[best[rank - 1].expert]; rank--)
            if (rank < used)
                best[rank] = best[rank - 1];
        if (rank < used)
            best[rank].expert = expert;
    }
    float top = scores[best[0].expert], total = 0;
    for (int i = 0; i < (job->spec->among_used ? used : count); i++)
        total += expf(scores[job->spec->among_used ? best[i].expert : i] - top);
    for (int rank = 0; rank < used; rank++)
        best[rank].routing_weight = expf(scores[best[rank].expert] - top) / total *
                                    (job->spec->scales ? job->spec->scales[best[rank].expert] : 1);
}

void routing_choose(routing *r, pool *workers, const experts_op *spec, const float *scores, int rows) {
    pool_run(workers, (size_t)rows, choose_row, &(routing_job){r, spec, scores, NULL, false});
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
    pool_run(workers, (size_t)rows, combine_row, &(routing_job){r, spec, outputs, out, add});
}
