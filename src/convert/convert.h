/* From a source to one or more GGUF files, in one pass. */
#pragma once

#include "convert/plan.h"
#include "convert/provenance.h"
#include "convert/text_record.h"
#include "format/gguf_writer.h"

/* One model to write. */
typedef struct conversion_output {
    const mix *mix;
    tensor *tensors; /* one for each of the source's, and then the `.scale` tensors that kept codes need */
    size_t count;
    gguf_writer *writer;
} conversion_output;

/* A zeroed one is closed. */
typedef struct conversion {
    const source *src;
    imatrix importance; /* without entries if there is none */
    provenance inputs;
    ARRAY(conversion_output) outputs;
    metadata text_records; /* the ids of those of the source and of the importance matrix */
    arena mem;
} conversion;

/* `imatrix_path` may be NULL. Close the conversion whether this succeeds or not. */
bool conversion_open(conversion *c, const source *src, const char *imatrix_path, error *err);
void conversion_close(conversion *c);

/* Plans one more output. Its types and exact size are then known, but the disk is not touched. */
bool conversion_add(conversion *c, const recipe *r, const char *path, gguf_split split, error *err);
/* Takes back the latest conversion_add(). */
void conversion_drop_last(conversion *c);

static inline uint64_t conversion_output_size(const conversion_output *out) {
    return gguf_writer_size(out->writer);
}

/* Writes them all. 0 threads means all. */
bool conversion_run(conversion *c, int threads, error *err);

/* A whole tensor, in the type that was planned for it. */
typedef struct encoded_tensor {
    size_t index; /* among the source's tensors */
    const void *data;
} encoded_tensor;

/* Tensors that were fitted to a text. The writer reads all of one output's before those of the next. */
typedef struct tensor_source {
    /* Gives one more tensor, valid until the next call, or NULL data when the output has no more. One
     * that is given again replaces the earlier. */
    bool (*next)(void *context, size_t output, encoded_tensor *out, error *err);
    void *context;
    const window_list *text; /* for its private record */
} tensor_source;

/* conversion_run() for outputs whose recipes have `calibration`. Tensors that `given` lacks are rounded
 * plainly. */
bool conversion_run_from(conversion *c, const tensor_source *given, int threads, error *err);
