/* The parts of reading a config.json. */
#pragma once

#include "model/family.h"

/* The keys' offsets count from `fields`. */
bool config_read_keys(void *fields, const json_t *object, const config_key *keys, error *err);

/* Reads the RoPE settings. What the shape holds already serves as the default. */
/* The object that holds the RoPE's type and its factors, in either spelling; NULL if there is none. */
const json_t *config_rope_scaling(const json_t *config);
bool config_read_rope(model_shape *shape, const json_t *config, error *err);
/* LongRoPE's lists, whose length is known once the shape is complete. */
bool config_read_long_rope(model_shape *shape, const json_t *config, error *err);
