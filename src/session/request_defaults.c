#include "session/request_defaults.h"

#include "base/util.h"

static void choose_real(float *value, double chosen) {
    *value = isnan(chosen) ? *value : (float)chosen;
}

static void choose_int(int *value, int chosen) {
    *value = chosen == INT_MIN ? *value : chosen;
}

void sampling_set_windows(sampling *how, int repetition_window, int dry_window) {
    if (repetition_window != INT_MIN)
        how->repetition_window = MAX(repetition_window, 0);
    if (repetition_window == 0)
        how->repetition_penalty = 1;
    if (dry_window != INT_MIN)
        how->dry_window = MAX(dry_window, 0);
    if (dry_window == 0)
        how->dry_multiplier = 0;
}

void request_defaults_apply(const request_defaults *chosen, engine_request *settings) {
    sampling *how = &settings->sampling;
    choose_real(&how->temperature, chosen->temperature);
    choose_real(&how->top_p, chosen->top_p);
    choose_real(&how->min_p, chosen->min_p);
    choose_real(&how->repetition_penalty, chosen->repetition_penalty);
    choose_real(&how->presence_penalty, chosen->presence_penalty);
    choose_real(&how->frequency_penalty, chosen->frequency_penalty);
    choose_real(&how->dry_multiplier, chosen->dry_multiplier);
    choose_real(&how->dry_base, chosen->dry_base);
    choose_real(&how->xtc_probability, chosen->xtc_probability);
    choose_real(&how->xtc_threshold, chosen->xtc_threshold);
    choose_int(&how->top_k, chosen->top_k);
    choose_int(&how->dry_allowed_length, chosen->dry_allowed_length);
    sampling_set_windows(how, chosen->repetition_window, chosen->dry_window);
    choose_int(&settings->max_tokens, chosen->max_tokens == -1 ? INT_MAX : chosen->max_tokens);
    if (chosen->seed >= 0)
        how->seed = (uint64_t)chosen->seed;
}

json_t *request_defaults_complete(const request_defaults *chosen, reply_options *wanted, bool has_budget,
                                  const json_t *variables) {
    const reply_options *usual = &chosen->thinking;
    bool has_switch = wanted->thinking != THINKING_UNSET || wanted->effort;
    json_t *all = chosen->variables ? json_copy((json_t *)chosen->variables) : json_object();
    /* A template's variables override the fields that ask for thinking, and a default must not. */
    if (has_switch) {
        json_object_del(all, "enable_thinking");
        json_object_del(all, "thinking");
    }
    if (wanted->effort)
        json_object_del(all, "reasoning_effort");
    bool wants_thought =
        wanted->thinking == THINKING_ON || json_is_true(json_member(variables, "enable_thinking"));
    if (!has_budget && !wanted->effort && (usual->thinking_budget || !wants_thought)) {
        wanted->limits_thinking = usual->limits_thinking;
        wanted->thinking_budget = usual->thinking_budget;
    }
    bool forbids = usual->effort && effort_rank(usual->effort) == EFFORT_NONE;
    if (!wanted->effort && wanted->thinking != THINKING_OFF && !(wants_thought && forbids))
        wanted->effort = usual->effort;
    if (!has_switch)
        wanted->thinking = usual->thinking;
    if (!variables || json_object_update(all, (json_t *)variables) == 0)
        return all;
    json_decref(all);
    return NULL;
}
