/* The output side of a matrix's Hessian. With G from the gradients of its outputs, and H from its inputs, an
 * error E costs the whole model a KL of about trace(E' G E H) (Tseng et al., "Model-Preserving Adaptive
 * Rounding", 2025: YAQA). So rows can make up for each other's errors, as GPTQ's columns do.
 *
 * A tall matrix is cut into parts that are taken as independent. A part's rows are rounded in a few stages,
 * from the last to the first, and each stage takes on errors of those before it. */
#pragma once

#include "calibrate/hessian.h"
#include "corpus/sequences.h"

/* The rows of every part but perhaps the last, and the same for a part's stages. */
size_t feedback_part_rows(size_t rows);
size_t feedback_stage_rows(size_t part_rows);

/* What rounding needs of G, in host memory. */
typedef struct row_feedback {
    bool is_used;
    int32_t *order; /* for each part, its rows from the last to be rounded to the first, counted within it */
    /* bf16. For each part and then each stage, as they are rounded: [the stage's rows][the rows after it] */
    uint16_t *shares;
} row_feedback;

/* How many shares a matrix with this many rows has. */
size_t feedback_share_count(size_t rows);

typedef struct curvature_part {
    hessian G;
    matrix_view shares, norms; /* in the order of rounding */
    const int32_t *order;      /* on the device */
} curvature_part;

/* A zeroed one is closed. */
typedef struct curvature {
    size_t rows, part_count;
    curvature_part *parts;
    double with[TEXT_KINDS], without[TEXT_KINDS]; /* the cost on held-out text, with feedback and without */
    device_arena mem;
} curvature;

void curvature_open(curvature *G, compute *c, size_t rows);
void curvature_close(curvature *G);
/* Adds the direction of each row of gradients, with its weight. */
void curvature_add(curvature *G, matrix_view gradients, const float *weights);
/* Fills `out`. `norms` has the squared length of each row of weights, to which its error is in proportion.
 * *gain is the share of the cost that feedback is expected to leave. */
bool curvature_factor(curvature *G, const float *norms, row_feedback *out, double *gain, error *err);
/* After that: tries the feedback on gradients of held-out text. */
void curvature_try(curvature *G, matrix_view gradients, text_kind kind);
/* Whether it lowered the cost on every kind that was tried. */
bool curvature_wins(const curvature *G);

/* A copy of the rows, each with a mean square of 1, or of 0. */
matrix_view unit_rows(device_arena *mem, matrix_view rows);
