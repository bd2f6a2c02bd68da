/* Chooses a row's experts. An expert's rank is the count of those that beat it, so even scores of NaN give
 * valid routes. */
#version 460
#include "common.glsl"
#include "workgroup.glsl"

layout(local_size_x = ROW_THREADS) in;
JOB(route_job);

shared uint orders[EXPERTS_MAX], group_orders[EXPERTS_MAX];
shared int chosen[EXPERTS_MAX_USED];

uint order_of_group(int first, int size) {
    uint best = 0, next = 0;
    for (int i = first; i < first + size; i++) {
        next = max(next, min(best, orders[i]));
        best = max(best, orders[i]);
    }
    return job.sigmoid != 0 && size > 1 ? order_of(value_of(best) + value_of(next)) : best;
}

void close_weak_groups(int thread) {
    int size = job.experts / job.groups;
    for (int group = thread; group < job.groups; group += ROW_THREADS)
        group_orders[group] = order_of_group(group * size, size);
    barrier();
    for (int expert = thread; expert < job.experts; expert += ROW_THREADS) {
        int group = expert / size, rank = 0;
        for (int other = 0; other < job.groups; other++)
            rank += int(other < group ? group_orders[other] >= group_orders[group]
                                      : group_orders[other] > group_orders[group]);
        if (rank >= job.groups_used)
            orders[expert] = 0;
    }
    barrier();
}

void main() {
    int thread = int(gl_LocalInvocationID.x), row = int(gl_WorkGroupID.x);
    floats scores = floats(item_at(job.scores, row, 4 * job.experts));
    for (int i = thread; i < job.experts; i += ROW_THREADS) {
        float bias = float_or(0, job.selection_bias, i, job.scores);
        orders[i] = order_of(job.sigmoid != 0 ? sigmoid(scores.at[i]) + bias : scores.at[i]);
    }
    barrier();
    if (job.groups != 0)
        close_weak_groups(thread);
    for (int expert = thread; expert < job.experts; expert += ROW_THREADS) {
        uint mine = orders[expert];
        int rank = 0;
        for (int other = 0; other < job.experts; other++)
            rank += int(other < expert ? orders[other] >= mine : orders[other] > mine);
        if (rank < job.used)
            chosen[rank] = expert;
    }
    barrier();
    int expert = chosen[min(thread, job.used - 1)];
    float top = scores.at[chosen[0]];
    float weight = job.sigmoid != 0 ? sigmoid(scores.at[expert]) : exp(scores.at[expert] - top);
    float share = thread < job.used ? weight : 0;
    if (job.among_used == 0 && job.sigmoid == 0) {
        share = 0;
        for (int i = thread; i < job.experts; i += ROW_THREADS)
            share += exp(scores.at[i] - top);
    }
    if (job.among_used != 0 || job.sigmoid == 0)
        weight /= workgroup_sum(share) + 1e-20;
    if (thread < job.used)
        route_array(job.routes).at[row * job.used + thread] =
            route(expert, weight * float_or(1, job.scales, expert, job.scores));
}
