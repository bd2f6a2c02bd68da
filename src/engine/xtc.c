#include "engine/xtc.h"

#include "backend/sample.h"

bool xtc_applies(const sampling *how, int index) {
    /* No token has the id -1, so this number is independent of the sample's noise. */
    return how->xtc_probability > 0 && sample_uniform(sampling_at(how, index).key, -1) < how->xtc_probability;
}

/* How likely the token of this rank is beside the best one, as min_p measures it. */
static float ratio_to_best(const token_scores *scores, int rank, float temperature) {
    return temperature > 0 ? expf((scores->top[rank].logprob - scores->top[0].logprob) / temperature) : 1;
}

void xtc_remove(float threshold, sample_params *params, float *logits, int count) {
    token_scores scores;
    sample_score(logits, count, 0, params->top_k ? MIN(params->top_k, SAMPLE_MAX_TOP) : SAMPLE_MAX_TOP,
                 &scores);
    int removed = 0;
    while (removed + 1 < scores.top_count && expf(scores.top[removed + 1].logprob) >= threshold &&
           ratio_to_best(&scores, removed + 1, params->temperature) >= params->min_p)
        logits[scores.top[removed++].token] = -INFINITY;
    if (removed && params->top_k)
        params->top_k -= removed;
    if (removed && params->min_p > 0)
        params->min_p /= ratio_to_best(&scores, removed, params->temperature);
}
