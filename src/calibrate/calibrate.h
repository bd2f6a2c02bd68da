/* Calibrated conversion: each matrix gets the type that buys the least KL for its bytes, and is rounded so
 * that the model's outputs, rather than its weights, stay close to the source's.
 *
 *     calibration_open(), then for each file or group of files:
 *     conversion_open(), calibration_add() for each, calibration_run(), conversion_close()
 *
 * The first calibration_add() with a size measures every matrix. Later ones reuse that and take no time, so a
 * search over sizes can plan many and run few. Running costs about eight forward passes over the tokens for
 * each file. */
#pragma once

#include "backend/backend.h"
#include "calibrate/resume.h"
#include "convert/convert.h"
#include "corpus/sequences.h"

/* Mean KL from the source on the held-out text of one kind, in nats a token. */
typedef struct kind_result {
    /* Less those that repeat or were fitted too. If that leaves none, no KL is measured. */
    int tokens;
    double kl, kl_error;  /* of the file, and its standard error */
    double plain_kl;      /* of the same types, rounded plainly with an importance matrix of the same text */
    double calibrated_kl; /* equals `kl` unless the file was rounded plainly */
    double unrefined_kl;  /* of calibrated rounding, before its scales and norms were refined */
} kind_result;

typedef struct calibration_result {
    double predicted_kl; /* see calibration_predict() */
    kind_result kinds[TEXT_KINDS];
    /* NULL, or the name of the kind on which calibrated rounding lost, so that the file was rounded plainly.
     */
    const char *rejected_on;
    bool is_refined; /* see refine.h */
    /* [layer][expert]: the fitted tokens that went to each; all 0 in a dense layer. It lasts as long as the
     * calibration. */
    const uint32_t *expert_tokens;
    int layers, experts;
} calibration_result;

/* The report's "experts": their count, and those that no token reached. NULL for a dense model. */
json_t *calibration_describe_experts(const calibration_result *result);

typedef struct calibration calibration;

/* Does no heavy work yet. The source, the tokens and the store must outlive it. Of `where`, it reads the
 * device, the threads and the GPU's memory. */
calibration *calibration_open(const source *src, calibration_text text, resume_store *store,
                              const backend_options *where, error *err);
/* One without text, on which calibration_add() only checks that a file can be that small. */
calibration *calibration_open_for_checks(const source *src, error *err);
void calibration_close(calibration *cal);

/* conversion_add() for a calibrated file of at most `size` bytes, in which only the types that the recipe
 * names are fixed and `r->mix` is ignored. With a size of 0, the recipe decides every type. */
bool calibration_add(calibration *cal, conversion *c, const recipe *r, uint64_t size, const char *path,
                     gguf_split split, error *err);
/* calibration_add() for a file whose tensors take at most this many bits a weight. */
bool calibration_add_bits(calibration *cal, conversion *c, const recipe *r, double bits, const char *path,
                          gguf_split split, error *err);
/* What the choice of types minimises: the sum of each matrix's own effect on KL, on the fitted text. NaN
 * until some output was planned by size. */
double calibration_cost(const calibration *cal, const conversion_output *out);
/* The same sum on the corpus's held-out tokens that neither repeat nor were fitted too. Also NaN if there are
 * none, or if a tensor was given a type that calibration does not measure. */
double calibration_predict(const calibration *cal, const conversion_output *out);
/* conversion_run() for outputs that calibration_add() planned. `results` has room for one an output. */
bool calibration_run(calibration *cal, conversion *c, calibration_result *results, error *err);
