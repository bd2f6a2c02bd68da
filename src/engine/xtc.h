/* XTC ("exclude top choices"), p-e-w's sampler from text-generation-webui. At some positions, every token
 * whose probability reaches the threshold is removed, except the least likely of them. It needs the logits,
 * so those positions are sampled on the host. */
#pragma once

#include "engine/sampler.h"

/* Whether XTC acts on the generated token with this index. Like the sample, it depends on the seed alone. */
bool xtc_applies(const sampling *how, int index);
/* Removes the top choices from the logits, and changes top_k and min_p so that they let in no token that they
 * kept out before. Probabilities are taken at temperature 1, and only the SAMPLE_MAX_TOP largest count. */
void xtc_remove(float threshold, sample_params *params, float *logits, int count);
