#include "backend/offload/division.h"

#include <stdlib.h>

enum {
    /* Up to here, waiting for the routing would cost more than the bus could take off the CPU. */
    FEW_ROWS = 16,
    /* With this many rows for the average expert, even a trained router leaves few of them unused. */
    ROWS_THAT_USE_ALL = 16,
    /* Where the CPU needs this many times as long as the bus, its help is worth less than streaming ahead. */
    USELESS_CPU = 4,
};

/* The CPU's time for a matrix with so many rows, in units of the time that the matrix takes on the bus. */
static double cpu_time(double rows, const offload_rates *rates) {
    return rates->bus * MAX(1 / rates->read, rows / rates->multiply);
}

offload_mode offload_choose_mode(const op *o, int rows, int cpu_rows, const offload_rates *rates) {
    bool may_use_cpu = rows <= cpu_rows;
    if (o->kind != OP_EXPERTS)
        return may_use_cpu && cpu_time(rows, rates) <= 1 ? OFFLOAD_ON_CPU : OFFLOAD_AHEAD;
    double each = (double)rows * o->experts.used / (double)o->experts.down->dims[2];
    if (may_use_cpu && rows <= FEW_ROWS && cpu_time(each, rates) <= 1)
        return OFFLOAD_ON_CPU;
    return each < ROWS_THAT_USE_ALL || (may_use_cpu && cpu_time(each, rates) < USELESS_CPU) ? OFFLOAD_ROUTED
                                                                                            : OFFLOAD_AHEAD;
}

typedef struct expert_load {
    int32_t expert, rows;
} expert_load;

static int most_rows_first(const void *a, const void *b) {
    const expert_load *x = a, *y = b;
    return x->rows != y->rows ? y->rows - x->rows : x->expert - y->expert;
}

int offload_divide_experts(const host_route *routes, int route_count, const int32_t *slots, int experts,
                           const offload_rates *rates, int32_t *streamed) {
    int32_t rows[EXPERTS_MAX] = {0};
    for (int i = 0; i < route_count; i++)
        rows[routes[i].expert] += slots[routes[i].expert] < 0;
    expert_load loads[EXPERTS_MAX];
    int missing = 0, count = 0;
    for (int expert = 0; expert < experts; expert++)
        if (rows[expert])
            loads[missing++] = (expert_load){expert, rows[expert]};
    qsort(loads, (size_t)missing, sizeof *loads, most_rows_first);
    /* The CPU takes the lightest expert for as long as it would finish before the bus could. */
    for (double on_cpu = 0; rates && missing; missing--) {
        on_cpu += cpu_time(loads[missing - 1].rows, rates);
        if (on_cpu > missing)
            break;
        rows[loads[missing - 1].expert] = 0;
    }
    for (int expert = 0; expert < experts; expert++)
        if (rows[expert])
            streamed[count++] = expert;
    return count;
}
