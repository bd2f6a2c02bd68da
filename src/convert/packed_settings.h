/* What the quantization_config of a config.json says. Tensors' names and shapes tell the rest. */
#pragma once

#include <string.h>

#include "base/json.h"

static inline bool json_member_is(const json_t *object, const char *key, const char *text) {
    const char *given = json_member_string(object, key);
    return given && strcmp(given, text) == 0;
}

/* The quantization_config, or NULL. Kimi K2.5 has it inside its text_config. */
const json_t *packed_settings_of(const json_t *config);
/* Fails for a method or a variant that cannot be read. `path` names config.json in messages. */
bool packed_check_config(const json_t *config, const char *path, error *err);

/* The others take the quantization_config, which may be NULL. */

/* How many rows (axis 0) or columns (axis 1) share a scale, if `length` of them have `count` scales. 0 if no
 * size fits. */
size_t packed_block_size(const json_t *settings, size_t axis, size_t length, size_t count);
/* Whether zero points are stored minus 1, as in GPTQ's first format. */
bool packed_zeros_are_less_one(const json_t *settings);
/* Whether one of compressed-tensors' groups of modules has weights of this many bits. */
bool packed_names_bits(const json_t *settings, size_t bits);
