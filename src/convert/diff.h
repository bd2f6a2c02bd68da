/* How two GGUF files differ. They are read a piece at a time, so memory does not grow with the weights. */
#pragma once

#include "format/gguf.h"

typedef struct byte_count {
    uint64_t differing, total;
    size_t tensors, differing_tensors;
} byte_count;

typedef enum tensor_verdict {
    TENSORS_EQUAL,
    TENSORS_DIFFER, /* in their bytes */
    TENSORS_OTHER_TYPE,
    TENSORS_OTHER_SHAPE,
    TENSOR_ONLY_IN_A,
    TENSOR_ONLY_IN_B,
} tensor_verdict;

typedef struct tensor_diff {
    const tensor *a, *b; /* one may be NULL */
    tensor_verdict verdict;
    uint64_t differing_bytes;
    bool has_values;     /* values were asked for, the shapes agree and both types hold real numbers */
    double rmse, cosine; /* not finite if a value is not */
} tensor_diff;

typedef struct key_diff {
    const meta_entry *a, *b; /* one may be NULL */
    size_t first;            /* the first element that differs */
} key_diff;

/* Points into the two files. */
typedef struct gguf_diff {
    ARRAY(tensor_diff) tensors;              /* every tensor of A, then those that only B has */
    byte_count by_type[TYPE_LIMIT], overall; /* of the tensors that agree in type and shape */
    ARRAY(key_diff) keys;                    /* those that differ, apart from how the files are split */
    bool same_tensors;
} gguf_diff;

/* Free `out` whether this succeeds or not. */
bool diff_files(gguf_diff *out, const gguf *a, const gguf *b, bool with_values, error *err);
void diff_free(gguf_diff *diff);
