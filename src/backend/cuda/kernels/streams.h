/* A residual of several streams side by side, and the gates of gate_form that read and write it (streams.cu).
 */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

typedef struct stream_rows {
    float *residual;
    int rows, streams;
    int size; /* of a stream; a multiple of 4 */
} stream_rows;

/* What a sublayer adds to the streams. */
typedef struct stream_write {
    const float *branch; /* NULL if there is nothing */
    const float *gates;  /* the first row's first */
    int gate_stride;
} stream_write;

/* GATE_WRITE, and then a norm of each stream by its own weights. Either may be absent. The norm can make an
 * operand only of streams that are whole tiles. */
void launch_write_streams(const gpu *on, const stream_rows *at, const stream_write *write,
                          const norm_job *norm);
/* GATE_LOW_RANK, and GATE_READ of at->residual. `operand` may be NULL. */
void launch_low_rank(const gpu *on, const float *in, int stride, int rows, int width, float *out,
                     half_bits *operand);
void launch_read_streams(const gpu *on, const stream_rows *at, const float *gates, float *out,
                         half_bits *operand);

enum {
    MOST_MIXED_STREAMS = 4,
    MIX_GATES = (2 + MOST_MIXED_STREAMS) * MOST_MIXED_STREAMS,
    MIX_SLICE = 32, /* columns of each stream that make one partial sum */
    MIX_SUMS = 32,  /* in a partial sum: the gates, the squares, and padding */
};

/* The norm and the product that give GATE_MIX_READ its input, as partial sums. */
typedef struct mix_scoring {
    /* NULL, or [MIX_GATES][MOST_MIXED_STREAMS][a stream's size], with zeros for padding. */
    const float *weights;
    float epsilon;
    float *partials; /* rows x slices x MIX_SUMS */
} mix_scoring;

typedef struct mix_reading {
    mix_scoring scored;
    float *gates; /* gets post and comb */
    int gate_count;
    const float *scales, *bias;
    int iterations;
    float epsilon;
    float *out;
} mix_reading;

/* GATE_MIX_WRITE, and then the scoring for the next read. Either may be absent. */
void launch_mix_write(const gpu *on, const stream_rows *at, const stream_write *write,
                      const mix_scoring *next);
/* GATE_MIX_READ, and then `norm` of its result if that has an input. */
void launch_mix_read(const gpu *on, const stream_rows *at, const mix_reading *work, const norm_job *norm);

END_C
