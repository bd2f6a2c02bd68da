#include "backend/cpu/routing.h"

#include <math.h>

typedef struct routing_job {
    const routing *routes;
    const experts_op *spec;
    const float *in;
    float *out;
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
        best[rank].share = expf(scores[best[rank].expert] - top) / total;
}

void routing_choose(routing *r, pool *workers, const experts_op *spec, const float *scores, int rows) {
    pool_run(workers, (size_t)rows, choose_row, &(routing_job){r, spec, scores, NULL});
    int next[EXPERTS_MAX] = {0}, routes = rows * spec->used;
    for (int i = 0; i < routes; i++)
        next[r->choices[i].expert]++;
    r->plan = (row_plan){.strips = r->plan.strips, .sources = r->sources};
    for (int expert = 0; expert < (int)spec->router->dims[1]; expert++) {
        int count = next[expert];
        next[expert] = r->plan.rows;
        row_plan_add(&r->plan, count, expert);
    }
    for (int i = 0; i < routes; i++) {
        r->choices[i].place = next[r->choices[i].expert]++;
        r->sources[r->choices[i].place] = i / spec->used;
    }
}

/* The fixed count lets the compiler use vectors. */
static void add_scaled(float *restrict out, const float *restrict in, size_t count, float share) {
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            out[at + i] += share * in[at + i];
    for (; at < count; at++)
        out[at] += share * in[at];
}

static void combine_row(void *context, size_t row, int worker) {
    (void)worker;
    const routing_job *job = context;
    size_t width = job->spec->down->dims[1];
    const route *choices = job->routes->choices + row * job->spec->used;
    for (int rank = 0; rank < job->spec->used; rank++)
        add_scaled(job->out + row * width, job->in + choices[rank].place * width, width, choices[rank].share);
}

void routing_combine(const routing *r, pool *workers, const experts_op *spec, const float *outputs,
                     float *stream, int rows) {
    pool_run(workers, (size_t)rows, combine_row, &(routing_job){r, spec, outputs, stream});
}
