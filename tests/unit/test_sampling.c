#include <stdlib.h>
#include <string.h>

#include "backend/sample.h"
#include "engine/dry.h"
#include "engine/stops.h"
#include "engine/xtc.h"
#include "support.h"

enum {
    MOST_TOKENS = 700,
};

static int descending(const void *a, const void *b) {
    return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

/* The definition in backend/sample.h, word for word. */
static int32_t sample_by_sorting(const sample_params *how, const float *logits, int count) {
    float sorted[MOST_TOKENS];
    memcpy(sorted, logits, (size_t)count * sizeof *logits);
    qsort(sorted, (size_t)count, sizeof *sorted, descending);
    float largest = sorted[0];
    int kept = how->top_k && how->top_k < count ? how->top_k : count;
    while (kept < count && sorted[kept] == sorted[kept - 1])
        kept++;
    double total = 0, held = 0;
    for (int i = 0; i < kept; i++)
        total += expf((sorted[i] - largest) / how->temperature);
    int last = 0;
    while (last < kept - 1 && (how->top_p == 1 || (held += expf((sorted[last] - largest) /
                                                                how->temperature)) < how->top_p * total))
        last++;
    int32_t winner = -1;
    float record = -INFINITY;
    for (int token = 0; token < count; token++) {
        float s = (logits[token] - largest) / how->temperature, score = s + gumbel_noise(how->key, token);
        if (logits[token] >= sorted[last] && expf(s) >= how->min_p && score > record) {
            winner = token;
            record = score;
        }
    }
    return winner;
}

static void samples_follow_the_definition(void **state) {
    (void)state;
    uint64_t random = 1;
    float logits[MOST_TOKENS], scratch[MOST_TOKENS];
    for (int round = 0; round < 6000; round++) {
        int count = 1 + (int)(random_next(&random) % MOST_TOKENS);
        float spread = (float[]){0.1f, 4, 40}[round % 3];
        for (int i = 0; i < count; i++) {
            logits[i] = spread * (random_unit(&random) + random_unit(&random)) - 20;
            logits[i] = round % 5 ? logits[i] : roundf(logits[i]);
            logits[i] = i && random_next(&random) % 50 == 0 ? -INFINITY : logits[i];
        }
        sample_params how = {.temperature = 0.01f + 2 * random_unit(&random),
                             .top_p = random_next(&random) % 2 ? 1 : random_unit(&random),
                             .min_p = random_next(&random) % 3 ? 0 : random_unit(&random),
                             .top_k = random_next(&random) % 2 ? 0 : (int)(random_next(&random) % 100),
                             .key = random_next(&random)};
        assert_int_equal(sample_token(&how, logits, count, scratch), sample_by_sorting(&how, logits, count));
    }
}

static void odd_logits_give_a_valid_token(void **state) {
    (void)state;
    float scratch[4];
    for (int i = 0; i < 100; i++) {
        sample_params how = {
            .temperature = (float)(i % 2), .top_p = 0.9f, .top_k = i % 4, .key = (uint64_t)i};
        assert_int_equal(sample_token(&how, (float[]){-INFINITY, NAN, -5, NAN}, 4, scratch), 2);
        assert_int_equal(sample_token(&how, (float[]){1, INFINITY, 2, INFINITY}, 4, scratch), 1);
        assert_int_equal(sample_token(&how, (float[]){NAN, -INFINITY, NAN, NAN}, 4, scratch), SAMPLE_DAMAGED);
    }
    assert_int_equal(sample_token(&(sample_params){.top_p = 1}, (float[]){1, 3, 3, 2}, 4, scratch), 1);
}

static void successive_samples_follow_the_softmax(void **state) {
    (void)state;
    const float shares[] = {0.5f, 0.3f, 0.15f, 0.05f};
    float logits[4], scratch[4];
    for (int i = 0; i < 4; i++)
        logits[i] = 0.7f * logf(shares[i]);
    sampling how = {.temperature = 0.7f, .top_p = 0.9f};
    int counts[4] = {0}, sampling_params = 40000;
    for (int i = 0; i < sampling_params; i++) {
        sample_params next = sampling_at(&how, i);
        counts[sample_token(&next, logits, 4, scratch)]++;
    }
    for (int i = 0; i < 3; i++)
        assert_float_equal((float)counts[i] / (float)sampling_params, shares[i] / 0.95f, 0.01);
    assert_int_equal(counts[3], 0);
}

/* Leaves the edited logits in the second half of the scratch space. */
static int32_t pick(sampler *s, const sampling *how, history past, const float *logits) {
    sample_request request = {.edits = s->edits, .edit_count = sampler_list_edits(s, how, past)};
    return sample_as_requested(&(sample_params){0}, &request, logits, s->vocabulary, s->scratch, NULL);
}

static void penalties_and_biases_adjust_a_copy(void **state) {
    (void)state;
    sampler s;
    require(sampler_init(&s, 5, NULL));
    const float logits[] = {4, -1, 3, 2, 0};
    history past = {(int32_t[]){0, 1, 0, 2}, 3, 4, (int32_t[]){2, 3}, 2};
    sampling how = {.top_p = 1,
                    .repetition_penalty = 2,
                    .presence_penalty = 0.5f,
                    .frequency_penalty = 0.25f,
                    .biases = &(token_bias){4, 2.5f},
                    .bias_count = 1};
    assert_int_equal(pick(&s, &how, past, logits), 4);
    const float all_counted[] = {2, -2, 0.5f, 0.25f, 2.5f}, last_counted[] = {4, -1, 2, 0.25f, 2.5f};
    assert_memory_equal(s.scratch + 5, all_counted, sizeof all_counted);
    how.repetition_window = 1;
    assert_int_equal(pick(&s, &how, past, logits), 0);
    assert_memory_equal(s.scratch + 5, last_counted, sizeof last_counted);
    sampler_free(&s);
}

/* The definition in engine/dry.h, by comparing at every earlier place. */
static int longest_repeat_before(const sampling *how, const int32_t *text, int size, int32_t token) {
    int first = how->dry_window ? MAX(size - how->dry_window, 0) : 0, longest = 0;
    for (int at = first + 1; at < size && !(*how->dry_breakers >> token & 1); at++) {
        int length = 0;
        while (text[at] == token && length < DRY_LONGEST_REPEAT && at - 1 - length >= first &&
               text[at - 1 - length] == text[size - 1 - length] &&
               !(*how->dry_breakers >> text[size - 1 - length] & 1))
            length++;
        longest = MAX(longest, length);
    }
    return longest;
}

static void dry_penalises_each_token_for_its_longest_repeat(void **state) {
    (void)state;
    sampler s;
    require(sampler_init(&s, 4, NULL));
    uint64_t random = 1;
    int penalised = 0, capped = 0;
    for (int round = 0; round < 600; round++) {
        int32_t text[MOST_TOKENS];
        int size = 4 + (int)(random_next(&random) % (MOST_TOKENS - 4)), period = 1 + round % 7;
        for (int i = 0; i < size; i++)
            text[i] = i >= period && random_next(&random) % (1 + round) ? text[i - period]
                                                                        : (int32_t)(random_next(&random) % 4);
        sampling how = {.repetition_penalty = 1,
                        .dry_multiplier = 0.8f,
                        .dry_base = 1.02f,
                        .dry_allowed_length = 1 + round % 3,
                        .dry_window = round % 4 ? 0 : 1 + round % 50,
                        .dry_breakers = &(uint64_t){round % 5 ? 0 : 8}};
        float penalties[4] = {0};
        for (int i = sampler_list_edits(&s, &how, (history){text, 1, size - 3, text + size - 3, 3}); i-- > 0;)
            penalties[s.edits[i].token] = -edited_logit(0, s.edits[i]);
        for (int32_t token = 0; token < 4; token++) {
            int length = longest_repeat_before(&how, text, size, token),
                excess = length - how.dry_allowed_length;
            assert_float_equal(penalties[token], excess < 0 ? 0 : 0.8f * powf(1.02f, (float)excess), 1e-4);
            penalised += excess >= 0;
            capped += length == DRY_LONGEST_REPEAT;
        }
    }
    assert_true(penalised > 400 && capped > 20);
    sampler_free(&s);
}

static void check_xtc_shares(sampling how, const float *expected) {
    enum {
        SAMPLES = 20000
    };
    const float logits[] = {logf(0.15f), logf(0.5f), logf(0.25f), logf(0.08f), logf(0.02f)};
    sampler s;
    require(sampler_init(&s, 5, NULL));
    int counts[5] = {0};
    how.temperature = how.top_p = 1;
    for (int i = 0; i < SAMPLES; i++) {
        token_scores scores;
        int32_t token =
            sampler_sample(&s, &how, i, &(sample_request){.edits = s.edits, .scores = true}, logits, &scores);
        assert_float_equal(scores.logprob, logits[token], 1e-5);
        counts[token]++;
    }
    for (int i = 0; i < 5; i++)
        assert_float_equal((float)counts[i] / SAMPLES, expected[i], expected[i] ? 0.012 : 0);
    sampler_free(&s);
}

static void xtc_leaves_the_least_likely_top_choice_and_lets_in_nothing_new(void **state) {
    (void)state;
    sampling how = {.xtc_probability = 1, .xtc_threshold = 0.1f};
    check_xtc_shares(how, (float[]){0.6f, 0, 0, 0.32f, 0.08f});
    how.min_p = 0.1f;
    check_xtc_shares(how, (float[]){15 / 23.f, 0, 0, 8 / 23.f, 0});
    how.top_k = 2;
    check_xtc_shares(how, (float[]){0, 0, 1, 0, 0});
    check_xtc_shares((sampling){.xtc_probability = 0.5f, .xtc_threshold = 0.1f},
                     (float[]){0.375f, 0.25f, 0.125f, 0.2f, 0.05f});
    check_xtc_shares((sampling){.xtc_probability = 1, .xtc_threshold = 0.3f},
                     (float[]){0.15f, 0.5f, 0.25f, 0.08f, 0.02f});
}

static void logprobs_are_the_log_softmax(void **state) {
    (void)state;
    const float shares[] = {0.1f, 0.4f, 0.1f, 0.25f, 0.15f};
    float logits[5];
    for (int i = 0; i < 5; i++)
        logits[i] = 50 + logf(shares[i]);
    token_scores event;
    sample_score(logits, 5, 2, 4, &event);
    assert_float_equal(event.logprob, logf(0.1f), 1e-5);
    assert_int_equal(event.top_count, 4);
    for (int i = 0; i < 4; i++) {
        int32_t token = (int32_t[]){1, 3, 4, 0}[i];
        assert_int_equal(event.top[i].token, token);
        assert_float_equal(event.top[i].logprob, logf(shares[token]), 1e-5);
    }
}

static void defaults_come_from_the_model_if_they_are_valid(void **state) {
    (void)state;
    metadata meta = {0};
    meta_set_f32(&meta, "general.sampling.temp", 0.5f);
    meta_set_f32(&meta, "general.sampling.top_p", 7);
    meta_set_u32(&meta, "general.sampling.top_k", 20);
    sampling how = sampling_defaults(&meta);
    assert_true(how.temperature == 0.5f && how.top_p == 1 && how.top_k == 20 && !sampling_adjusts(&how));
    meta_free(&meta);
}

static void stops_do_not_depend_on_where_the_text_is_cut(void **state) {
    (void)state;
    uint64_t random = 1;
    for (int round = 0; round < 5000; round++) {
        char letters[40];
        for (size_t i = 0; i < sizeof letters; i++)
            letters[i] = (char)('a' + random_next(&random) % 2);
        meta_string stops[] = {{letters + 24, 1 + random_next(&random) % 8},
                               {letters + 32, 1 + random_next(&random) % 8}};
        size_t sent = 0, arrived = 0, size = 24;
        stop_result whole = stops_search(stops, 2, letters, size), piece = {.index = -1};
        while (arrived < size && piece.index < 0) {
            arrived += 1 + random_next(&random) % 4;
            piece = stops_search(stops, 2, letters + sent, MIN(arrived, size) - sent);
            sent += piece.clear;
        }
        assert_int_equal(piece.index, whole.index);
        assert_int_equal(sent, whole.clear);
        for (size_t i = 0; i < COUNT_OF(stops); i++)
            assert_null(memmem(letters, whole.index < 0 ? size : sent, stops[i].data, stops[i].size));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_follow_the_definition),
        cmocka_unit_test(odd_logits_give_a_valid_token),
        cmocka_unit_test(successive_samples_follow_the_softmax),
        cmocka_unit_test(penalties_and_biases_adjust_a_copy),
        cmocka_unit_test(dry_penalises_each_token_for_its_longest_repeat),
        cmocka_unit_test(xtc_leaves_the_least_likely_top_choice_and_lets_in_nothing_new),
        cmocka_unit_test(logprobs_are_the_log_softmax),
        cmocka_unit_test(defaults_come_from_the_model_if_they_are_valid),
        cmocka_unit_test(stops_do_not_depend_on_where_the_text_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
