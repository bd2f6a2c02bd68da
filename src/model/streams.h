/* A residual of several streams, which each sublayer reads and writes through gates: see gate_form. */
#pragma once

#include "model/builder.h"

extent extent_streams, extent_stream_rank, extent_all_streams, extent_mixing_gates, extent_mixing_scales;

bool streams_check(const model_shape *shape, error *err);

/* out = each stream of the residual, normed by its own part of the weight, and times `factor`. */
void emit_stream_norm(builder *b, const char *name, float factor, slot out);
/* Takes the place of emit_norm(), with the tensors PREFIX_norm, _down, _up and perhaps _inject. */
void emit_read_streams(builder *b, const char *prefix);
/* The same in a family that mixes_streams, with the tensors PREFIX_fn, _scale and _base, and then a norm. */
void emit_mix_streams(builder *b, const char *prefix, const char *norm_name);
/* Adds SLOT_BRANCH to each stream, by the gates that the last of those two left. */
void emit_write_streams(builder *b);
