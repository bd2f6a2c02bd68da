#include "engine/sampler.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>

#include "backend/sample.h"
#include "engine/dry.h"
#include "engine/xtc.h"

#define HELD_BACK 1e9f /* finite, so that an end token which a grammar forces can still be sampled */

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
    {"dry_multiplier", NULL, offsetof(sampling, dry_multiplier), 0, 100},
    {"xtc_probability", NULL, offsetof(sampling, xtc_probability), 0, 1},
    {"xtc_threshold", NULL, offsetof(sampling, xtc_threshold), 0, 1},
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
        .dry_base = 1.75f,
        .dry_allowed_length = 2,
        .xtc_threshold = 0.1f,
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
    if (how->dry_multiplier > 0 &&
        !(how->dry_base >= 1 && how->dry_allowed_length >= 1 && how->dry_window >= 0))
        return fail_as(err, ERROR_USAGE,
                       "dry_base and dry_allowed_length must be at least 1, and DRY's window at least 0");
    if (how->stop_token_count < 0 || how->stop_token_count > REQUEST_MAX_STOP_TOKENS)
        return fail_as(err, ERROR_USAGE, "stop_token_ids may have at most %d ids", REQUEST_MAX_STOP_TOKENS);
    for (int i = 0; i < how->stop_token_count; i++)
        if (how->stop_tokens[i] < 0 || how->stop_tokens[i] >= vocabulary)
            return fail_as(err, ERROR_USAGE, "stop_token_ids names token %d, but ids go from 0 to %d",
                           how->stop_tokens[i], vocabulary - 1);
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
           how->frequency_penalty != 0 || how->dry_multiplier > 0 || how->xtc_probability > 0 ||
           how->min_tokens > 0;
}

bool sampling_stops_at(const sampling *how, int32_t token) {
    for (int i = 0; i < how->stop_token_count; i++)
        if (how->stop_tokens[i] == token)
            return true;
    return false;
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
                   .scratch = calloc(2 * (size_t)vocabulary, sizeof *s->scratch),
                   .edits = calloc((size_t)vocabulary, sizeof *s->edits),
                   .edit_numbers = calloc((size_t)vocabulary, sizeof *s->edit_numbers)};
    return (s->scratch && s->edits && s->edit_numbers) || fail_memory(err);
}

bool sampler_find_end_tokens(sampler *s, const tokenizer *tok, error *err) {
    for (int32_t token = 0; token < s->vocabulary; token++)
        if (tokenizer_is_end(tok, token) && !array_push(&s->end_tokens, token))
            return fail_memory(err);
    return true;
}

void sampler_free(sampler *s) {
    free(s->end_tokens.items);
    free(s->scratch);
    free(s->edits);
    free(s->edit_numbers);
}

static logit_edit *edit_of(sampler *s, int32_t token, int *count) {
    if (!s->edit_numbers[token]) {
        s->edits[*count] = (logit_edit){.token = token, .repetition = 1};
        s->edit_numbers[token] = ++*count;
    }
    return &s->edits[s->edit_numbers[token] - 1];
}

typedef struct edit_list {
    sampler *owner;
    int count;
} edit_list;

static void note_repeat(void *context, int32_t token, int length) {
    edit_list *list = context;
    logit_edit *edit = edit_of(list->owner, token, &list->count);
    edit->bias = fmaxf(edit->bias, (float)length); /* only the longest repeat so far */
}

/* These are the first edits. Returns how many there are. */
static int list_dry_edits(sampler *s, const sampling *how, history past) {
    edit_list list = {s, 0};
    dry_find_repeats(how, past, note_repeat, &list);
    for (logit_edit *edit = s->edits; edit < s->edits + list.count; edit++)
        edit->bias = -dry_penalty(how, (int)edit->bias);
    return list.count;
}

static void hold_back(sampler *s, const int32_t *tokens, size_t token_count, int *count) {
    for (size_t i = 0; i < token_count; i++)
        edit_of(s, tokens[i], count)->bias -= HELD_BACK;
}

int sampler_list_edits(sampler *s, const sampling *how, history past) {
    int count = how->dry_multiplier > 0 ? list_dry_edits(s, how, past) : 0,
        size = past.size + past.draft_size;
    if (size - past.prompt_size < how->min_tokens) {
        hold_back(s, s->end_tokens.items, s->end_tokens.count, &count);
        hold_back(s, how->stop_tokens, (size_t)how->stop_token_count, &count);
    }
    for (size_t i = 0; i < how->bias_count; i++)
        edit_of(s, how->biases[i].token, &count)->bias += how->biases[i].bias;
    int window = how->repetition_window ? MIN(how->repetition_window, size) : size;
    int repeats_from = how->repetition_penalty != 1 ? size - window : size;
    int counts_from = how->presence_penalty != 0 || how->frequency_penalty != 0 ? past.prompt_size : size;
    for (int at = MIN(repeats_from, counts_from); at < size; at++) {
        int32_t token = history_token(past, at);
        if (token < 0) /* an image */
            continue;
        logit_edit *edit = edit_of(s, token, &count);
        edit->repetition = at >= repeats_from ? how->repetition_penalty : edit->repetition;
        edit->penalty += (float)(at >= counts_from); /* only a count so far */
    }
    for (logit_edit *edit = s->edits; edit < s->edits + count; edit++) {
        if (edit->penalty != 0)
            edit->penalty = how->presence_penalty + how->frequency_penalty * edit->penalty;
        s->edit_numbers[edit->token] = 0;
    }
    return count;
}

int32_t sampler_sample(sampler *s, const sampling *how, int index, const sample_request *request,
                       const float *logits, token_scores *scores) {
    sample_params params = sampling_at(how, index);
    sample_request chosen = *request;
    if (!request->has_token && !isnan(logits[0]) && xtc_applies(how, index)) {
        float *edited = s->scratch + s->vocabulary;
        for (int i = 0; i < s->vocabulary; i++)
            edited[i] = request->mask && !(request->mask[i / 64] >> i % 64 & 1) ? -INFINITY : logits[i];
        for (const logit_edit *edit = request->edits; edit < request->edits + request->edit_count; edit++)
            edited[edit->token] = edited_logit(edited[edit->token], *edit);
        xtc_remove(how->xtc_threshold, &params, edited, s->vocabulary);
        chosen.token = sample_token(&params, edited, s->vocabulary, s->scratch);
        chosen.has_token = true;
    }
    return sample_as_requested(&params, &chosen, logits, s->vocabulary, s->scratch, scores);
}
