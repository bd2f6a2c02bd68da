/* How far a model's predictions are from a teacher's. */
#pragma once

#include "base/json.h"
#include "corpus/overlap.h"
#include "eval/teacher/file.h"

/* The "quality" object of docs/measuring.md, over the points that count. Fails if the model is not the
 * teacher's. The options' context, pool and outputs are set here. */
json_t *quality_measure(model *m, const teacher *t, const overlap *points, backend_options options,
                        error *err);

/* Of one row of logits from another. */
double quality_kl(const float *exact, const float *ours, size_t vocabulary);
