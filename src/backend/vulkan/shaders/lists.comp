/* One workgroup sorts the routes into lists by expert. Their order within a list changes no result. */
#version 460
#include "common.glsl"

layout(local_size_x = ROW_THREADS) in;
JOB(list_job);

shared int counts[EXPERTS_MAX], first_lists[EXPERTS_MAX + 1];

ints list_at(int index) {
    return ints(item_at(job.lists, index, 4 * (2 + job.list_rows)));
}

void main() {
    int thread = int(gl_LocalInvocationID.x);
    route_array routes = route_array(job.routes);
    for (int i = thread; i < job.experts; i += ROW_THREADS)
        counts[i] = 0;
    barrier();
    for (int i = thread; i < job.route_count; i += ROW_THREADS)
        atomicAdd(counts[routes.at[i].expert], 1);
    barrier();
    if (thread == 0) {
        int lists = first_lists[0] = 0;
        for (int i = 0; i < job.experts; i++)
            first_lists[i + 1] = lists += ceil_div(counts[i], job.list_rows);
    }
    barrier();
    for (int i = thread; i < job.experts; i += ROW_THREADS) {
        for (int list = first_lists[i], left = counts[i]; left > 0; list++, left -= job.list_rows) {
            list_at(list).at[0] = i;
            list_at(list).at[1] = min(left, job.list_rows);
        }
        counts[i] = 0;
    }
    for (int list = first_lists[job.experts] + thread; list < job.list_count; list += ROW_THREADS)
        list_at(list).at[0] = list_at(list).at[1] = 0;
    barrier();
    for (int i = thread; i < job.route_count; i += ROW_THREADS) {
        int expert = routes.at[i].expert, at = atomicAdd(counts[expert], 1);
        list_at(first_lists[expert] + at / job.list_rows).at[2 + at % job.list_rows] = i;
    }
}
