/* Which of a repository's files make up a model. `files` has their names as its keys, and the results point
 * at those. `folder` is empty or ends with a slash. */
#pragma once

#include "base/json.h"

typedef ARRAY(const char *) file_names;

bool select_has_folder(json_t *files, const char *folder);
bool select_has_safetensors(json_t *files, const char *folder);
bool select_has_gguf(json_t *files, const char *folder);

/* The one model of this quant, or the first of its parts. Without a quant (NULL), the only model there is, or
 * else the one in q4_k_m. Projectors, draft heads and importance matrices are not models. */
const char *select_gguf(json_t *files, const char *folder, const char *quant, error *err);
/* Adds a file, or if it is a part of a split GGUF then all the parts, in order. */
bool select_parts(file_names *out, json_t *files, const char *name, error *err);

/* Adds the configuration, tokenizer and template files. */
bool select_metadata(file_names *out, json_t *files, const char *folder, error *err);
/* The index of sharded weights, or NULL if none is needed. */
const char *select_index(json_t *files, const char *folder);
/* Adds the safetensors files. `index` is the contents of select_index()'s file, or NULL. */
bool select_weights(file_names *out, json_t *files, const char *folder, const json_t *index, error *err);
