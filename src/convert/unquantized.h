/* The most exact form of a model that can be run. */
#pragma once

#include "convert/source.h"

/* The narrowest of f16, bf16 and f32 that holds all of a Hugging Face source's unquantized matrices. */
tensor_type source_float_type(const source *src);

/* As resolve_model(), but a Hugging Face model keeps its own precision unless it names a `:quant`. `adapter`
 * is a PEFT folder or NULL. Merged weights are f32, which holds them without rounding. */
char *resolve_unquantized(const char *model, const char *adapter, int threads, error *err);
