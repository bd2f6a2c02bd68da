#include "cluster/cuts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* The bytes that a step reads of a tensor. Embedding tables are only looked up, a token goes to a few
 * experts, and stages do not run an MTP head. */
static uint64_t bytes_read(const model_shape *shape, const tensor *t) {
    bool predicts = strncmp(t->name, "blk.", 4) == 0 && strtol(t->name + 4, NULL, 10) >= shape->layers;
    if (predicts || file_has_ending(t->name, "_embd.weight"))
        return 0;
    bool is_routed = t->dims[2] > 1 && strstr(t->name, "_exps."); /* latent attention stacks its heads */
    return is_routed ? t->size / t->dims[2] * (uint64_t)shape->experts_used : t->size;
}

static bool add_tensor(range_costs *costs, const model *whole, const tensor *t, balance goal, error *err) {
    uint64_t cost = goal == BALANCE_SIZE ? t->size : bytes_read(&whole->shape, t);
    int next = -1;
    /* It counts for the ranges from `first` that reach the next layer to need it. */
    for (int first = costs->layers - 1; first >= 0; first--) {
        if (model_layers_need(whole, first, first + 1, t))
            next = first;
        if (next >= 0)
            *range_cost(costs, first, next + 1) += cost;
    }
    if (goal == BALANCE_SPEED && whole->shape.tied && strcmp(t->name, "token_embd.weight") == 0)
        for (int first = 0; first < costs->layers; first++) /* it is the output matrix too */
            *range_cost(costs, first, costs->layers) += t->size;
    return next >= 0 ||
           fail(err, "%s: tensor %s belongs to no stage, and would be lost", whole->file->path, t->name);
}

bool cuts_measure(range_costs *out, const model *whole, balance goal, arena *mem, error *err) {
    int layers = whole->shape.layers;
    *out = (range_costs){layers, ARENA_NEW(mem, uint64_t, (size_t)layers * (layers + 1)),
                         ARENA_NEW(mem, bool, layers)};
    if (!out->table || !out->may_cut)
        return fail_memory(err);
    for (size_t i = 0; i < whole->file->tensor_count; i++)
        if (!add_tensor(out, whole, &whole->file->tensors[i], goal, err))
            return false;
    for (int first = 0; first < layers; first++) {
        out->may_cut[first] = first == 0 || model_can_cut(whole, first);
        for (int end = first + 1; end <= layers; end++)
            *range_cost(out, first, end) += *range_cost(out, first, end - 1);
    }
    return true;
}

/* The best way to cover the first layers with the first stages. */
typedef struct cover {
    double score;
    int last_start;
} cover;

typedef struct search {
    const range_costs *costs;
    int stages;
    const uint64_t *shares;
    cover *covers;
} search;

static cover *cover_of(const search *s, int stages, int end) {
    return &s->covers[stages * (s->costs->layers + 1) + end];
}

/* Without a limit, a cover's score is its largest load. With one, it is a sum of squares that is least when
 * the loads are even. Returns the whole model's. */
static double find_covers(const search *s, double limit) {
    int layers = s->costs->layers;
    for (int end = 0; end <= layers; end++)
        cover_of(s, 0, end)->score = end ? INFINITY : 0;
    for (int stage = 0; stage < s->stages; stage++) {
        double share = s->shares ? (double)s->shares[stage] : 1;
        for (int end = 0; end <= layers; end++) {
            cover best = {INFINITY, 0};
            for (int first = 0; first < end; first++) {
                double load = (double)*range_cost(s->costs, first, end) / share;
                double before = cover_of(s, stage, first)->score;
                double score = isinf(limit) ? MAX(before, load) : before + load * load * share;
                if (s->costs->may_cut[first] && load <= limit && score < best.score)
                    best = (cover){score, first};
            }
            *cover_of(s, stage + 1, end) = best;
        }
    }
    return cover_of(s, s->stages, layers)->score;
}

bool cuts_choose(int *bounds, const range_costs *costs, int stages, const uint64_t *shares, error *err) {
    int most = 0;
    for (int layer = 0; layer < costs->layers; layer++)
        most += costs->may_cut[layer];
    if (stages < 1)
        return fail_as(err, ERROR_USAGE, "a split needs at least one stage");
    if (stages > most)
        return fail_as(err, ERROR_USAGE, "the model's %d layers make at most %d stages, not %d%s",
                       costs->layers, most, stages,
                       most < costs->layers ? ", because some layers must stay together" : "");
    search s = {costs, stages, shares, calloc((size_t)(stages + 1) * (costs->layers + 1), sizeof(cover))};
    if (!s.covers)
        return fail_memory(err);
    find_covers(&s, find_covers(&s, INFINITY));
    bounds[stages] = costs->layers;
    for (int stage = stages; stage > 0; stage--)
        bounds[stage - 1] = cover_of(&s, stage, bounds[stage])->last_start;
    free(s.covers);
    return true;
}
