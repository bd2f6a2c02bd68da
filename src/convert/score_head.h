/* The classifier of a decoder that reranks, as llama.cpp has it: a row for "yes" and a row for "no". */
#pragma once

#include "convert/source.h"

/* Makes that tensor, and drops the LM head. `logit_score` is the LogitScore module's settings, which name the
 * head's rows; NULL for a model whose classifier has one label. */
bool score_head_build(source *src, const json_t *logit_score, error *err);
