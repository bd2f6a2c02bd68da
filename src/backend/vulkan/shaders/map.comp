/* The ops that make each value of a row alone. */
#version 460
#include "common.glsl"

layout(local_size_x = ROW_THREADS) in;
JOB(map_job);

float source(int row, int i) {
    return floats(item_at(job.from, row, 4 * job.from_stride)).at[i];
}

/* The test comes last, because Mesa's software device would load what a route past the end points to. */
float combined(int row, int i) {
    float sum = 0;
    int at = row * job.used;
    do {
        route chosen = route_array(job.routes).at[at];
        if (int_or(0, job.places, chosen.expert, job.to) >= 0)
            sum = fma(chosen.weight, source(at, i), sum);
    } while (++at < (row + 1) * job.used);
    return sum;
}

void main() {
    int i = int(gl_GlobalInvocationID.x), row = int(gl_WorkGroupID.y);
    if (i >= job.width)
        return;
    floats to = floats(item_at(job.to, row, 4 * job.to_stride));
    float x;
    if (job.kind == MAP_SCALE) {
        x = to.at[i] * job.factor;
        x = job.cap != 0 ? job.cap * tanh(limited(x / job.cap, -15, 15)) : x;
    } else if (job.kind == MAP_GATE) {
        x = activate(job.function, to.at[i], source(row, i));
    } else if (job.kind == MAP_COMBINE) {
        x = combined(row, i);
    } else {
        x = source(int_or(row, job.picks, row, job.to), i);
    }
    to.at[i] = job.adds != 0 ? to.at[i] + x : x;
}
