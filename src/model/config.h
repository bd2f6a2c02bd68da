/* The parts of reading a config.json. */
#pragma once

#include "model/family.h"

/* The keys' offsets count from `fields`. */
bool config_read_keys(void *fields, const json_t *object, const config_key *keys, error *err);

/* The object that holds the RoPE's type and its factors, in either spelling; NULL if there is none. */
const json_t *config_rope_scaling(const json_t *config);
/* These read the RoPE settings, from one such object or from a whole config. What is there already serves as
 * the default. */
bool config_read_rope_settings(rope_settings *r, const json_t *object, int context, error *err);
bool config_read_rope(model_shape *shape, const json_t *config, error *err);
/* LongRoPE's lists, whose length is known once the shape is complete. */
bool config_read_long_rope(model_shape *shape, const json_t *config, error *err);
