/* What `convert` says of the files that it wrote, or would write. */
#pragma once

#include "calibrate/calibrate.h"
#include "convert/mlx.h"

typedef struct projector_file {
    const char *path; /* NULL if the model has none */
    tensor_type type;
    uint64_t bytes;
    bool repeated; /* an earlier output has the same */
} projector_file;

/* Both arrays have an item for each output; `results` is NULL without calibration. */
bool convert_report(const conversion *c, const calibration_result *results, const projector_file *projectors,
                    bool dry_run, bool as_json, error *err);
bool convert_report_mlx(const source *src, const mlx_options *options, const char *folder,
                        const mlx_result *made, bool as_json, error *err);
