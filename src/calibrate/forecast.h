/* What a calibration will take, said before it starts. */
#pragma once

#include "backend/backend.h"
#include "convert/source.h"
#include "corpus/sequences.h"

typedef struct calibration_workload {
    calibration_text text; /* its tokens are not needed */
    bool writes_text, chooses_types;
    size_t files;          /* that are rounded; 0 in a dry run */
    uint64_t bytes;        /* of them all */
    backend_options where; /* see calibration_open() */
} calibration_workload;

/* Counts the work, times this machine for up to a second, and logs the time, the memory and the disk space.
 * It warns if less memory is free. */
bool forecast_log(const source *src, const calibration_workload *work, error *err);
