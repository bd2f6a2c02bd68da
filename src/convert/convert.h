/* From a source to one or more GGUF files, in one pass. */
#pragma once

#include "convert/plan.h"
#include "convert/provenance.h"
#include "format/gguf_writer.h"

/* One model to write. */
typedef struct conversion_output {
    const mix *mix;
    tensor *tensors; /* one for each of the source's */
    bool *written;   /* likewise: set for those that the caller has put in the writer */
    gguf_writer *writer;
} conversion_output;

/* A zeroed one is closed. */
typedef struct conversion {
    const source *src;
    imatrix importance; /* without entries if there is none */
    provenance inputs;
    ARRAY(conversion_output) outputs;
    bool started;
    arena mem;
} conversion;

/* `imatrix_path` may be NULL. Close the conversion whether this succeeds or not. */
bool conversion_open(conversion *c, const source *src, const char *imatrix_path, error *err);
void conversion_close(conversion *c);

/* Plans one more output. Its types and exact size are then known, but the disk is not touched. */
bool conversion_add(conversion *c, const recipe *r, const char *path, gguf_split split, error *err);
/* Reserves the outputs' space, for a caller that writes some tensors itself. */
bool conversion_start(conversion *c, error *err);
/* Writes them all. 0 threads means all. */
bool conversion_run(conversion *c, int threads, error *err);
