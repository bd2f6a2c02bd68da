/* The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"): see delta_op. */
#pragma once

#include "model/builder.h"

extern const mixer delta_mixer;

extent extent_delta_head_size, extent_delta_taps;
/* Along these three, a checkpoint keeps the value heads of each key head together, while GGUF takes one value
 * head of each key head in turn, unless the family has grouped_value_heads. */
extent extent_delta_heads, extent_delta_values, extent_delta_qkv;

/* As emit_attention_into(). The rule's other weights are the layer's ssm_ tensors. */
void emit_delta(builder *b, const char *projections, const char *output, slot out);
