#include "engine/sampler.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "backend/sample.h"

typedef struct real_setting {
    const char *name, *key; /* in a request, and in a model's metadata */
    size_t offset;
    float min, max;
} real_setting;

static const real_setting real_settings[] = {
    {"temperature", "general.sampling.temp", offsetof(sampling, temperature), 0, 100},
    {"top_p", "general.sampling.top_p", offsetof(sampling, top_p), 0, 1},
    {"min_p", "general.sampling.min_p", offsetof(sampling, min_p), 0, 1},
    {"repetition_penalty", "general.sampling.penalty_repeat", offsetof(sampling, repetition_penalty), 0.01f,
     100},
    {"presence_penalty", NULL, offsetof(sampling, presence_penalty), -100, 100},
    {"frequency_penalty", NULL, offsetof(sampling, frequency_penalty), -100, 100},
};

static int count_or_zero(const metadata *meta, const char *key) {
    int64_t value;
    return meta_get_int(meta, key, &value) && value > 0 && value <= INT_MAX ? (int)value : 0;
}

sampling sampling_defaults(const metadata *meta) {
    sampling how = {
        .temperature = 1,
        .top_k = count_or_zero(meta, "general.sampling.top_k"),
        .top_p = 1,
        .repetition_penalty = 1,
        .repetition_window = count_or_zero(meta, "general.sampling.penalty_last_n"),
    };
    for (const real_setting *row = real_settings; row < real_settings + COUNT_OF(real_settings); row++) {
        double value;
        if (row->key && meta_get_real(meta, row->key, &value) && value >= row->min && value <= row->max)
            *(float *)((char *)&how + row->offset) = (float)value;
    }
    return how;
}

bool sampling_check(const sampling *how, int vocabulary, error *err) {
    for (const real_setting *row = real_settings; row < real_settings + COUNT_OF(real_settings); row++) {
        float value = *(const float *)((const char *)how + row->offset);
        if (!(value >= row->min && value <= row->max))
            return fail_as(err, ERROR_USAGE, "%s is %g but must be from %g to %g", row->name, value, row->min,
                           row->max);
    }
    if (how->top_k < 0 || how->repetition_window < 0)
        return fail_as(err, ERROR_USAGE, "%s is negative; use 0 for no limit",
                       how->top_k < 0 ? "top_k" : "repetition_window");
    for (size_t i = 0; i < how->bias_count; i++) {
        token_bias entry = how->biases[i];
        if (entry.token < 0 || entry.token >= vocabulary)
            return fail_as(err, ERROR_USAGE, "logit_bias names token %d, but ids go from 0 to %d",
                           entry.token, vocabulary - 1);
        if (!(entry.bias < INFINITY))
            return fail_as(err, ERROR_USAGE, "logit_bias for token %d must be a finite number", entry.token);
    }
    return true;
}

bool sampling_adjusts(const sampling *how) {
    return how->bias_count || how->repetition_penalty != 1 || how->presence_penalty != 0 ||
           how->frequency_penalty != 0;
}

sample_params sampling_at(const sampling *how, int index) {
    return (sample_params){.temperature = how->temperature,
                           .top_p = how->top_p,
                           .min_p = how->min_p,
                           .top_k = how->top_k,
                           .key = mix64(mix64(how->seed) + (uint64_t)index + 1)};
}

bool sampler_init(sampler *s, int vocabulary, error *err) {
    *s = (sampler){.vocabulary = vocabulary,
                   .adjusted = calloc((size_t)vocabulary, sizeof *s->adjusted),
                   .scratch = calloc((size_t)vocabulary, sizeof *s->scratch),
                   .counts = calloc((size_t)vocabulary, sizeof *s->counts)};
    return (s->adjusted && s->scratch && s->counts) || fail_memory(err);
}

void sampler_free(sampler *s) {
    free(s->adjusted);
    free(s->scratch);
    free(s->counts);
}

/* Penalises each distinct token of a stretch once. */
static void penalise(sampler *s, const int32_t *tokens, int count, float factor, float presence,
                     float frequency) {
    for (int i = 0; i < count; i++)
        if (tokens[i] >= 0)
            s->counts[tokens[i]]++;
    for (int i = 0; i < count; i++) {
        if (tokens[i] < 0) /* an image */
            continue;
        int32_t *seen = &s->counts[tokens[i]];
        float *logit = &s->adjusted[tokens[i]];
        if (*seen)
            *logit = (*logit > 0 ? *logit / factor : *logit * factor) - (presence + frequency * (float)*seen);
        *seen = 0;
    }
}

int32_t sampler_pick(sampler *s, const sampling *how, history past, const float *logits) {
    int generated = past.size - past.prompt_size;
    if (sampling_adjusts(how)) {
        logits = memcpy(s->adjusted, logits, (size_t)s->vocabulary * sizeof *logits);
        for (size_t i = 0; i < how->bias_count; i++)
            s->adjusted[how->biases[i].token] += how->biases[i].bias;
        int window = how->repetition_window ? MIN(how->repetition_window, past.size) : past.size;
        if (how->repetition_penalty != 1)
            penalise(s, past.tokens + past.size - window, window, how->repetition_penalty, 0, 0);
        penalise(s, past.tokens + past.prompt_size, generated, 1, how->presence_penalty,
                 how->frequency_penalty);
    }
    sample_params next = sampling_at(how, generated);
    return sample_token(&next, logits, s->vocabulary, s->scratch);
}

/* Fills `top` with logits, the largest first, and returns how many it found. */
static int find_largest(const float *logits, int count, token_logprob *top, int wanted) {
    int found = 0;
    float least = -INFINITY;
    for (int token = 0; token < count; token++) {
        if (!(logits[token] > least))
            continue;
        int at = found < wanted ? found++ : found - 1;
        for (; at > 0 && top[at - 1].logprob < logits[token]; at--)
            top[at] = top[at - 1];
        top[at] = (token_logprob){token, logits[token]};
        if (found == wanted)
            least = top[found - 1].logprob;
    }
    return found;
}

void sampler_score(const sampler *s, const float *logits, int top_count, engine_event *event) {
    int found = find_largest(logits, s->vocabulary, event->top, MAX(top_count, 1));
    float largest = found ? event->top[0].logprob : 0;
    double sum = 0;
    for (int token = 0; token < s->vocabulary; token++)
        if (logits[token] > largest - 32) /* the rest can't change an f32 result */
            sum += expf(logits[token] - largest);
    float log_sum = (float)log(sum);
    event->logprob = logits[event->token] - largest - log_sum;
    event->top_count = MIN(found, top_count);
    for (int i = 0; i < found; i++)
        event->top[i].logprob = event->top[i].logprob - largest - log_sum;
}
