/* How near a workload comes to the device's ceilings. A shared machine's ceilings move within seconds, so
 * they are measured before and after every timed run, and each run is compared with the higher of its two. */
#pragma once

#include "eval/speed.h"

typedef struct ceiling_share {
    /* "bandwidth" or the ceilings' arithmetic, whichever the workload is nearer to. NULL if the workload beat
     * the measurements beside it, which shows only that they were disturbed. */
    const char *bound;
    double share; /* at most 1 */
    double rate;  /* that ceiling beside the median run, in bytes or operations a second */
} ceiling_share;

/* speed_measure() for a backend that has measure_ceilings. `best` is raised to the highest ceilings seen. */
bool speed_measure_share(model *m, backend *runner, cache_type cache, const workload *load, int runs,
                         speed *out, ceiling_share *share, ceilings *best, error *err);
