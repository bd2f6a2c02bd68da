/* Carrying the codes of an already quantized checkpoint into a GGUF, so that nothing is rounded twice. */
#pragma once

#include "convert/source.h"

/* Whether the tensor's own codes can be written as this type. */
bool kept_fits(const source_tensor *t, tensor_type type);
/* The smallest type that holds the tensor's values with its own codes, or TYPE_LIMIT. A quantized tensor of a
 * GGUF has its own. */
tensor_type kept_type(const source_tensor *t);
/* As source_read_rows(), but gives blocks of a type that fits. */
bool kept_read_rows(const source_tensor *t, tensor_type type, size_t first, size_t count, void *out,
                    read_scratch *scratch, error *err);
/* Multiplies each of `factors`, one a matrix, by the scale that the blocks of a type_has_factor() leave out.
 */
bool kept_apply_factors(const source_tensor *t, float *factors, error *err);

/* Tells the user which of the `planned` tensors keep their codes, and why the others do not. */
void kept_report(const source *src, const tensor *planned);
/* GGUF's general.file_type for the kept type that has the most weights, or `fallback`. */
uint32_t kept_file_type(const source *src, const tensor *planned, uint32_t fallback);
