/* Which mmproj file goes with a model, by their names.
 *
 * A projector's stem is its name without "mmproj", its type and ".gguf". It goes with a model whose name
 * starts with that stem: mmproj-Qwen3-VL-2B-F16.gguf with Qwen3-VL-2B-Q4_K_M.gguf, and mmproj-F16.gguf with
 * any.
 */
#pragma once

#include "model/model.h"

/* Both are names without a folder. 0 if the first is no projector of that model; else more is better: the
 * longer stem, and then the preferred type. */
int companion_rank(const char *projector_name, const char *model_name);
/* How much of the path names the folder above the model's, if the model's own is named for its quant, as in
 * Q8_0/M-Q8_0-00001-of-00002.gguf. The projector then lies above, for all quants. Else the model's own. */
size_t companion_outer_folder(const char *model_path);
/* The best file in the model's folder, or else in that outer one, whose tower fits it. NULL if there is none.
 * The path lives in `mem`. */
const char *companion_find(const model *m, arena *mem);
/* Where to write the projector of a model that is written to `model_path` in `quant`. NULL without memory. */
const char *companion_path(const char *model_path, const char *quant, tensor_type type, arena *mem);
