/* A residual of several streams, which each sublayer reads and writes through gates: see gate_form. */
#pragma once

#include "model/builder.h"

extent extent_streams, extent_stream_rank, extent_all_streams, extent_mixing_gates, extent_mixing_scales;

bool streams_check(const model_shape *shape, error *err);

/* out = each stream of `in`, normed alone and times `factor`. The weight may have a part for each. */
void emit_stream_norm(builder *b, const char *name, float factor, slot in, slot out);
/* Takes the place of emit_norm(), with the tensors PREFIX_norm, _down, _up and perhaps _inject. */
void emit_read_streams(builder *b, const char *prefix);
/* The same in a family that mixes_streams, with the tensors PREFIX_fn, _scale and _base, and then a norm. */
void emit_mix_streams(builder *b, const char *prefix, const char *norm_name);
/* Either of those two before the head. Gated streams have no further norm. */
void emit_join_streams(builder *b, const char *prefix, const char *norm_name);
/* Leaves the streams in SLOT_BRANCH for an MTP layer. Only the head may follow. */
void emit_keep_streams(builder *b);
/* Adds SLOT_BRANCH to each stream, by the gates that the last reading left. */
void emit_write_streams(builder *b);
