/* Which of a teacher's points a model may be measured on, given the text that it was calibrated on. */
#pragma once

#include "base/json.h"
#include "corpus/overlap.h"
#include "eval/teacher/file.h"

/* Calibration text beyond what the model's own records hold. A zeroed one is none. */
typedef struct known_text {
    const char *const *paths; /* corpora, or records from another machine */
    size_t path_count;
    const window_list *windows; /* NULL, or all the text of a file that the caller made */
} known_text;

/* Fills `points`, in `mem`, and returns the "leakage" object of docs/measuring.md. */
json_t *leakage_measure(const model *m, const teacher *t, const known_text *known, overlap *points,
                        arena *mem, error *err);
