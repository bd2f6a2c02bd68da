/* Which type each tensor of a source gets. */
#pragma once

#include "convert/mix.h"
#include "convert/source.h"
#include "format/imatrix.h"

/* The options that choose the types. With only `mix` set, it is a plain `-q`. Types are named as the user
 * typed them. */
typedef struct recipe {
    const mix *mix;
    bool pure;                       /* the mix's base type everywhere */
    const char *const *tensor_types; /* "REGEX=TYPE"; the first that matches decides */
    size_t tensor_type_count;
    const char *output_type, *embedding_type; /* or NULL */
    bool allow_requantize;
    const tensor_type *measured; /* NULL, or each source tensor's type: it overrides all of the above */
    const char *calibration;     /* NULL, or the options that asked for calibration */
    const metadata *notes;       /* NULL, or more keys for the file */
    bool tentative;              /* the plan is only wanted for its size, so it logs nothing */
} recipe;

/* What to use when no quant is named. `weights` is a folder's, and empty for a GGUF. */
const mix *plan_default_mix(const safetensors *weights, uint64_t parameter_count);

/* Finds the mistakes that can be seen without a model; they are ERROR_USAGE. `mix` may still be NULL. */
bool recipe_check(const recipe *r, error *err);
/* Appends the options that ask for this recipe. */
void recipe_describe(const recipe *r, buffer *out);

/* Whether quantizing applies to a tensor at all. Vectors and small matrices such as expert routers stay as
 * they are. */
bool plan_is_quantizable(const tensor *t);
/* Fills `out` with the name, shape, type and size of each of the source's tensors. `importance` may be NULL.
 */
bool plan_tensors(const source *src, const recipe *r, const imatrix *importance, tensor *out, error *err);
/* Fills `out` with the type that the recipe names for each tensor, or TYPE_LIMIT where it leaves that to the
 * mix. */
bool plan_named_types(const source *src, const recipe *r, tensor_type *out, error *err);

/* Fails if the matrix, read from `path`, was computed on another model. */
bool plan_check_imatrix(const source *src, const imatrix *matrix, const char *path, error *err);
/* The entry to encode a tensor with, or NULL. */
const imatrix_entry *plan_importance(const imatrix *matrix, const tensor *t);
