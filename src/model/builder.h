/* The functions with which a family emits the ops of one layer. Names are those of its tables of tensors. */
#pragma once

#include "model/family.h"

/* The `projections` for a layer whose file has either form. */
#define SEPARATE_OR_FUSED_QKV "attn_q attn_k attn_v attn_qkv"

const layer_spec *builder_layer(const builder *b);
bool layer_has(const builder *b, const char *name);

/* SLOT_NORMED = norm(residual). An encoder norms in place, so there the residual stands for SLOT_NORMED, here
 * and below. */
void emit_norm(builder *b, const char *name);
/* residual += output(attention(projections(SLOT_NORMED))). `projections` lists the matrices that give
 * queries, keys and values. Those that the layer lacks are skipped, and a layer that reads another's KV cache
 * takes only the first. Heads are normed if the layer has attn_q_norm and attn_k_norm. */
void emit_attention(builder *b, const char *projections, const char *output);
/* residual += FFN(SLOT_NORMED), gated if the layer has ffn_gate or an ffn_up of twice the width. In a layer
 * with experts, their mixture instead, and the shared expert if there is one. */
void emit_ffn(builder *b, activation function);

/* The same for a result that is processed further. These set `out`, but add to SLOT_RESIDUAL. */
void emit_attention_into(builder *b, const char *projections, const char *output, slot out);
void emit_ffn_into(builder *b, activation function, slot out);
void emit_dense_into(builder *b, activation function, slot out);
void emit_experts_into(builder *b, activation function, slot out);
/* out = norm(in), and out += norm(in) */
void set_norm(builder *b, const char *name, slot in, slot out);
void add_norm(builder *b, const char *name, slot in, slot out);
/* SLOT_BRANCH = output(function(gate(residual)) * this layer's per-layer embedding) */
void emit_side_input(builder *b, const char *gate, activation function, const char *output);
/* residual *= the tensor's one value */
void emit_scale(builder *b, const char *name);
