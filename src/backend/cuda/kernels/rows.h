/* Work on single rows (rows.cu). */
#pragma once

#include "backend/cuda/kernels/routing.h"

BEGIN_C

void launch_norm(const gpu *on, const norm_job *job, int rows);
void launch_round(const gpu *on, const float *in, int rows, int width, half_bits *operand);
void launch_pick(const gpu *on, const float *in, const int32_t *picks, int count, int width, float *out);
void launch_add_bias(const gpu *on, const float *bias, int count, float *out, int rows, int stride);
void launch_scale(const gpu *on, float factor, float cap, float *values, int rows, int width);
void launch_gate(const gpu *on, activation function, const float *side, int side_stride, float *values,
                 int rows, int width);
void launch_inject(const gpu *on, input_embed_rows input_embeds, const batch_row *rows, int count, int width,
                   float *out);

/* For a grouped matmul, whose groups count as experts that every row uses: fills the sources and the row
 * groups. The operand's rows are the batch's runs, and the product's are sorted by group. */
void launch_list_groups(const gpu *on, const routing *routed);
/* Puts that product's results back in the batch's order. Either form may be NULL. */
void launch_ungroup(const gpu *on, const routing *routed, const float *results, int width, float *out,
                    half_bits *operand);

END_C
