/* What a converted file says about where it came from. Nothing in it depends on the clock or the machine. */
#pragma once

#include "convert/source.h"

typedef enum input_kind {
    INPUT_SOURCE,
    INPUT_LORA,
    INPUT_IMATRIX,
    INPUT_KINDS,
} input_kind;

typedef struct input_file {
    input_kind kind;
    mapped_file file;
    uint64_t hashed; /* bytes so far */
    sha256 hash;
    bool done;
    digest value; /* zeros until it is done */
} input_file;

/* Hashing a file is serial, so it is done in slices while other threads quantize. A zeroed one is closed. */
typedef struct provenance {
    const source *src;
    ARRAY(input_file) inputs;
    metadata card; /* the licence and the base models */
} provenance;

/* `imatrix_path` may be NULL. Close `p` whether this succeeds or not. */
bool provenance_open(provenance *p, const source *src, const char *imatrix_path, error *err);
void provenance_close(provenance *p);

/* Hashes one input up to a fraction of its size; 1 finishes it. Different inputs may go on different threads.
 */
bool provenance_advance(provenance *p, size_t input, double share, error *err);
/* Sets the ingot.* keys and the card's. They have their final size even before the hashes are done. */
void provenance_to_metadata(const provenance *p, metadata *meta);
/* Whether a path names one of the inputs. */
bool provenance_reads(const provenance *p, const char *path);
/* For an output whose name the user did not choose: fails if a file is there that was made from other
 * weights. If one exists, the inputs are hashed to their end. */
bool provenance_check_replaces_own(provenance *p, const char *path, error *err);

/* Whether a key, ours or another converter's, says where a model came from. */
bool provenance_is_key(const char *key);

/* A quick hash of the start of each tensor. Training and calibration change that as much as the rest, so it
 * tells models apart. */
bool provenance_sample_tensors(const gguf *file, digest *id, error *err);
