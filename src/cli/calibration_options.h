/* The calibration options of `convert`, and its report on the calibration. */
#pragma once

#include "base/json.h"
#include "calibrate/calibrate.h"
#include "calibrate/forecast.h"
#include "cli/command.h"

typedef struct calibration_options {
    word_list sizes, corpora;
    double bits;
    int tokens;
    bool named; /* calibrate the quants that -q names */
    bool corpus_only;
    bool ladder; /* unless `named`, the quants stand for their sizes */
    backend_options where;
} calibration_options;

extern const option calibration_option_group[];

static inline bool calibration_by_budget(const calibration_options *o) {
    return o->sizes.count || o->bits > 0 || (o->ladder && !o->named);
}

static inline bool calibration_wanted(const calibration_options *o) {
    return o->named || calibration_by_budget(o);
}

/* Finds the mistakes that can be seen without a model; they are ERROR_USAGE. */
bool calibration_check_options(const calibration_options *o, error *err);
/* Some chat templates write today's date, which would change a file from day to day and end a run that
 * resumes overnight. This gives them a fixed one. Call it before any other thread exists. */
void calibration_fix_date(void);
/* Sets `work->text` from the corpora, or has the model write its own, and mixes the varied text in. Before
 * anything slow it logs the forecast, and opens the zeroed `store`. The tokens go in `mem`. */
bool calibration_prepare(calibration_workload *work, resume_store *store, const calibration_options *o,
                         const source *src, arena *mem, error *err);

/* These leave out what was not predicted or not measured. */
json_t *calibration_json(const calibration_result *result);
void calibration_print(const calibration_result *result);
