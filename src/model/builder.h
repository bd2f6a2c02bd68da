/* The words in which a family writes one layer. Names are those of its layer table. */
#pragma once

#include "model/family.h"

bool layer_has(const builder *b, const char *name);

/* SLOT_NORMED = norm(stream). In an encoder, the stream itself stands for SLOT_NORMED, here and below. */
void emit_norm(builder *b, const char *name);
/* stream += output(attention(projections(SLOT_NORMED))). `projections` lists the matrices that give queries,
 * keys and values; those that the layer lacks are passed over, and one that borrows its cache takes only the
 * first. Heads are normed if the layer has attn_q_norm and attn_k_norm. */
void emit_attention(builder *b, const char *projections, const char *output);
/* The same with the delta rule, whose other weights are the layer's ssm_ tensors. */
void emit_delta(builder *b, const char *projections, const char *output);
/* stream += FFN(SLOT_NORMED), gated if the layer has ffn_gate or a double ffn_up. If it has ffn_gate_inp, a
 * mixture of experts instead, and its shared expert if there is one. */
void emit_ffn(builder *b, activation function);

/* For a layer that does more with a result than add it. These set `out`, unless that is the stream. */
void emit_attention_into(builder *b, const char *projections, const char *output, slot out);
void emit_dense_into(builder *b, activation function, slot out);
void emit_experts_into(builder *b, activation function, slot out);
/* out = norm(in), and out += norm(in) */
void set_norm(builder *b, const char *name, slot in, slot out);
void add_norm(builder *b, const char *name, slot in, slot out);
/* SLOT_BRANCH = output(function(gate(stream)) * the layer's own input) */
void emit_side_input(builder *b, const char *gate, activation function, const char *output);
/* stream *= the tensor's one value */
void emit_scale(builder *b, const char *name);
