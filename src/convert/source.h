/* A model to convert, as its GGUF would hold it: metadata, and tensors that read as rows of f32 whether they
 * come from a GGUF or from safetensors, through codes and scales or an adapter. */
#pragma once

#include "convert/lora.h"
#include "format/gguf.h"
#include "hub/hub.h"

typedef struct source_tensor {
    tensor info;                  /* `data` is set if it is stored as GGUF stores it; else `type` is f32 */
    const tensor_spec *spec;      /* NULL in a GGUF without an adapter */
    stored_matrix matrix;         /* where the values are, unless `info.data` is set */
    const stored_matrix *experts; /* NULL, or one for each expert or shard, of which `matrix` is the first */
    stored_matrix right;          /* with RULE_SIDE_BY_SIDE: the right half, beside `matrix` */
    lora_change change;
} source_tensor;

typedef ARRAY(const char *) path_list;

typedef struct source {
    model_source origin;
    const char *name; /* for default output names: the model's, and its adapter's */
    metadata meta;
    const family *family;         /* NULL in a GGUF without an adapter */
    size_t vocabulary;            /* set if `family` is */
    bool pooled;                  /* a folder whose model gives embeddings or scores */
    bool gguf_only;               /* its family cannot be written as MLX */
    ARRAY(source_tensor) tensors; /* in file order */
    path_list files;              /* all that the model is read from */
    gguf *file;                   /* NULL for a folder, whose weights are in `checkpoint` */
    safetensors checkpoint;
    tensor_specs specs;
    const char *adapter_folder; /* NULL if there is no adapter */
    lora adapter;
    path_list adapter_files; /* all that is read from that folder */
    arena mem;
} source;

/* hub_resolve(), but a model that could not be converted is refused before its weights are downloaded.
 * `quant` is NULL or overrides a repository's `:quant`. */
bool source_locate(model_source *out, const char *reference, const char *quant, arena *mem, error *err);

/* output_check() for a model: a folder's files, or every part of a GGUF. */
bool source_check_output(const model_source *origin, const char *output, error *err);

/* `adapter` is a PEFT folder, whose tokenizer and chat template replace the model's. With NULL, an adapter
 * saved in the model's own folder is merged, as transformers does. The strings must outlive the source. */
source *source_open(const model_source *origin, const char *adapter, error *err);
void source_close(source *src);

/* What to call a model: its repository, folder or file without the path. A trainer's checkpoint-N gets the
 * name of its run in front. NULL when memory runs out. */
char *source_name(const model_source *origin, arena *mem);
/* The same, followed by the name of the adapter's folder unless that is NULL. */
char *source_name_with(const model_source *origin, const char *adapter, arena *mem);
uint64_t source_parameter_count(const source *src);
/* NULL if there is none. Takes linear time. */
const source_tensor *source_find(const source *src, const char *name);

/* The adapter's folder unless that is the model's own. NULL if there is none. */
static inline const char *source_separate_adapter(const source *src) {
    return src->adapter_folder == src->origin.path ? NULL : src->adapter_folder;
}

/* Whether the bytes at `info.data` are the tensor's final values. */
static inline bool source_is_verbatim(const source_tensor *t) {
    return t->info.data && !t->change.right.values && !t->change.tokens.values;
}

/* Consecutive rows of one stored matrix. */
typedef struct stored_run {
    const stored_matrix *matrix;
    size_t first, count;
} stored_run;

/* Where a checkpoint has the tensor's rows from `first` on: at least one of them, and at most `count`. */
stored_run source_stored_run(const source_tensor *t, size_t first, size_t count);
/* Reads whole rows of a tensor whose type can be decoded. Safe from any thread that has its own scratch. */
bool source_read_rows(const source_tensor *t, size_t first, size_t count, float *out, read_scratch *scratch,
                      error *err);
/* Puts the tensor's file and its name there before the message in *err. Always false. */
bool source_blame(const source_tensor *t, error *err);
