/* Importance matrices, as llama.cpp stores them: how large each input of each weight matrix was on some text.
 */
#pragma once

#include <stdint.h>

#include "format/metadata.h"

#define IMATRIX_DATASETS_KEY "imatrix.datasets"

typedef struct imatrix_entry {
    const char *name;         /* the weight's: "blk.0.attn_q.weight" */
    size_t columns, matrices; /* one matrix an expert; a .dat file runs them together as one */
    float *sums;              /* [matrices][columns] of squared inputs */
    float *counts;            /* [matrices]: how many inputs were summed */
} imatrix_entry;

/* A zeroed one is empty. */
typedef struct imatrix {
    ARRAY(imatrix_entry) entries; /* sorted by name after imatrix_read() */
    uint32_t chunk_count, chunk_size;
    metadata notes; /* further keys for imatrix_write() */
    arena mem;
} imatrix;

/* Reads the GGUF form or the older .dat. Free `out` whether this succeeds or not. */
bool imatrix_read(imatrix *out, const char *path, error *err);
/* Writes the GGUF form. */
bool imatrix_write(const imatrix *matrix, const char *path, error *err);
void imatrix_free(imatrix *matrix);
/* llama.cpp requires the name of a data set. The real one may be private, so this sets a fixed word. */
void imatrix_set_datasets(metadata *meta);

/* Appends an entry of zeros; NULL when memory runs out. The entry moves on the next call, its arrays don't.
 */
imatrix_entry *imatrix_add(imatrix *matrix, const char *name, size_t columns, size_t matrices);
/* In a matrix that was read. */
const imatrix_entry *imatrix_find(const imatrix *matrix, const char *name);
/* The means of `count` sums from `first` on, as encoders take them. An expert that saw no input gets ones. */
void imatrix_means(const imatrix_entry *entry, size_t first, size_t count, float *out);
