/* Measuring an importance matrix: the squared inputs of each weight matrix, summed over a corpus. */
#pragma once

#include "format/imatrix.h"
#include "model/model.h"

typedef struct importance_options {
    const char *const *corpora;
    size_t corpus_count;
    /* `context` is the size of a chunk. By default it is 512, or the model's own if that is shorter. */
    backend_options backend;
    int first_chunk, max_chunks; /* 0 chunks: all */
    bool parse_special;
    bool with_output; /* also measure the output matrix's input */
} importance_options;

/* Cuts the corpus into chunks as llama-imatrix does, and runs each from an empty cache. Within one numerical
 * profile the result has the same bits for any thread count and batch size. It also keeps the text's private
 * record. Free `out` whether this succeeds or not. */
bool importance_measure(imatrix *out, model *m, const importance_options *options, error *err);
