/* The modules of sentence-transformers that have weights: Dense, and a decoder's score. */
#pragma once

#include "model/family.h"

/* The folders that hold the Dense modules. Their tensors are named by the folder, a slash and their own name.
 */
extern const char *const dense_folders[MODEL_MAX_DENSE];
/* It lists nothing for a model without them. */
extern const tensor_rule dense_tensors[];
/* The `classifier_tensors` of a decoder. */
extern const tensor_rule decoder_classifier_tensors[];

/* The folder of the LogitScore module, which names the tokens whose logits give a score. */
#define LOGIT_SCORE_FOLDER "1_LogitScore"

void modules_to_metadata(const model_shape *shape, metadata *meta);
/* The shape has its pooling already. */
bool modules_from_metadata(model_shape *shape, const metadata *meta, error *err);
