/* How far a model's predictions are from a teacher's. */
#pragma once

#include "base/json.h"
#include "eval/teacher/file.h"

/* The "quality" object of docs/measuring.md. Fails if the model is not the teacher's. The options' context,
 * pool and outputs are set here. */
json_t *quality_measure(model *m, const teacher *t, backend_options options, error *err);

/* The "leakage" object. `calibration_path`, unless it is NULL, is text that the model was calibrated on. */
json_t *quality_leakage(const model *m, const teacher *t, const char *calibration_path, error *err);
