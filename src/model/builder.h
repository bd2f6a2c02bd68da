/* The words in which a family writes one layer. Names are those of its layer table. */
#pragma once

#include "model/family.h"

/* SLOT_NORMED = norm(stream). In an encoder, the stream itself stands for SLOT_NORMED, here and below. */
void emit_norm(builder *b, const char *name);
/* stream += output(attention(projections(SLOT_NORMED))). `projections` lists the matrices that give queries,
 * keys and values. Heads are normed if the layer has attn_q_norm and attn_k_norm. */
void emit_attention(builder *b, const char *projections, const char *output);
/* stream += FFN(SLOT_NORMED), gated if the layer has ffn_gate, and a mixture of experts if it has
 * ffn_gate_inp. */
void emit_ffn(builder *b, activation function);
