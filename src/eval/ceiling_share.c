#include "eval/ceiling_share.h"

#include <stdlib.h>

#include "base/quantile.h"
#include "base/util.h"

static ceilings higher(ceilings a, ceilings b) {
    return (ceilings){MAX(a.bytes_per_second, b.bytes_per_second),
                      MAX(a.operations_per_second, b.operations_per_second), b.arithmetic};
}

/* Decode is bound by reading the weights until enough users share each reading. */
static ceiling_share share_of(const workload *load, const speed *run, ceilings top) {
    double arithmetic = run->median * run->operations / top.operations_per_second;
    double bandwidth = load->is_decode ? run->median * run->bytes / top.bytes_per_second : 0;
    return bandwidth > arithmetic ? (ceiling_share){"bandwidth", bandwidth, top.bytes_per_second}
                                  : (ceiling_share){top.arithmetic, arithmetic, top.operations_per_second};
}

static int compare_shares(const void *a, const void *b) {
    double first = ((const ceiling_share *)a)->share, second = ((const ceiling_share *)b)->share;
    return (first > second) - (first < second);
}

bool speed_measure_share(model *m, backend *runner, cache_type cache, const workload *load, int runs,
                         speed *out, ceiling_share *share, ceilings *best, error *err) {
    double rates[SPEED_MOST_RUNS];
    ceiling_share shares[SPEED_MOST_RUNS];
    ceilings before, after;
    expert_hits experts = {0};
    if (!runner->calls->measure_ceilings(runner, &before, err))
        return false;
    for (int i = 0; i < runs; i++, before = after) {
        /* With the same tokens again, a run would find its experts cached. */
        workload fresh = *load;
        fresh.seed = random_next(&(uint64_t){load->seed + (uint64_t)i});
        if (!speed_measure(m, runner, cache, &fresh, 1, out, err) ||
            !runner->calls->measure_ceilings(runner, &after, err))
            return false;
        experts = (expert_hits){experts.uses + out->experts.uses, experts.hits + out->experts.hits};
        rates[i] = out->median;
        shares[i] = share_of(load, out, higher(before, after));
        *best = higher(*best, higher(before, after));
    }
    out->median = quantile(rates, (size_t)runs, 0.5);
    out->experts = experts;
    out->slowest = rates[0];
    out->fastest = rates[runs - 1];
    qsort(shares, (size_t)runs, sizeof *shares, compare_shares);
    const ceiling_share *median = &shares[(runs - 1) / 2];
    *share = median->share <= 1 ? *median : (ceiling_share){0};
    return true;
}
