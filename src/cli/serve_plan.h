/* What `ingot serve` is to run: its command line, its settings file and its folder of models, merged. A flag
 * overrides a model's section, and that overrides [*]. */
#pragma once

#include "cli/serve_options.h"

enum {
    SERVE_MAX_MODELS = 1024,
};

typedef struct planned_model {
    const char *source; /* a path or a hub reference */
    int line;           /* where the settings file names it, or 0 */
    model_arguments args;
    reply_config thinking;
    model_listing listing; /* without its path until it is resolved */
} planned_model;

/* A zeroed one is empty. */
typedef struct serve_plan {
    serve_arguments args;
    ARRAY(planned_model *) models; /* the operands, then the file's, then the folder's */
    arena mem;
} serve_plan;

/* Opens no model. Free the plan whatever the result. */
bool serve_plan_read(serve_plan *plan, const serve_arguments *typed, word_list operands, error *err);
/* Downloads and converts. A model that only the folder listed is dropped, with a warning, if that fails.
 * Returns a listing for each model that remains. */
model_listing *serve_plan_resolve(serve_plan *plan, error *err);
void serve_plan_free(serve_plan *plan);
