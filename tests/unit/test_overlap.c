/* A step that starts before the last one's tokens are known changes nothing. test_engine.c's random traffic
 * and test_speculation.c run that way too. */
#include <string.h>

#include "base/util.h"
#include "chat/plan.h"
#include "fake_engine.h"
#include "overlapping.h"

enum {
    REPLY = 100,
};

static const fake_setup kinds[] = {
    {.overlaps = true}, {.overlaps = true, .states = 8}, {.overlaps = true, .states = 8, .rewind = 3}};

static void every_token_but_the_last_is_carried_whatever_the_request(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.options.no_ngram_draft = true;
        fake_engine *fake = fake_open(setup);
        for (int way = 0; way < 4; way++) {
            engine_request request = fake_request(fake_prompt((uint64_t)way, 60), 60, REPLY);
            request.logprobs = way == 1;
            request.prompt_logprobs = way == 2;
            request.sampling.frequency_penalty = way == 3 ? 2 : 0;
            int carried = overlapping_carried_rows(fake->device), rows = fake->rows;
            fake_check(fake, request);
            /* On a busy machine the prompt's step may seem too long to overlap. */
            assert_in_range(overlapping_carried_rows(fake->device) - carried, REPLY - 2, REPLY - 1);
            assert_int_equal(fake->rows - rows, 60 + REPLY - 1);
        }
        fake_close(fake);
    }
}

static const int32_t *alphabet(void) {
    static int32_t tokens[FAKE_CONTEXT];
    for (int i = 0; i < FAKE_CONTEXT; i++)
        tokens[i] = 'A' + i % 50;
    return tokens;
}

/* The row after the stop has run, and a recurrent state cannot forget it. */
static void a_next_turn_resumes_after_a_stop_that_came_too_late(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.script = alphabet();
        fake_engine *fake = fake_open(setup);
        engine_request request = fake_request(alphabet(), 3, REPLY);
        request.stops = &(meta_string){"GH", 2};
        request.stop_count = 1;
        transcript got = fake_finish(fake_submit(fake, &request));
        assert_string_equal(got.text, "DEF");
        assert_true(got.end.finish == FINISH_STOP_STRING && got.end.counts.generated == 5);
        assert_int_equal(engine_get_stats(fake->engine).generated_tokens, 5);
        assert_int_equal(fake_check(fake, fake_request(alphabet(), 40, 5)), 8);
        fake_close(fake);
    }
}

static void a_cancelled_reply_leaves_a_sound_state(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.script = alphabet();
        fake_engine *fake = fake_open(setup);
        engine_request request = fake_request(alphabet(), 3, REPLY);
        fake->gate = 10;
        generation *gen = fake_submit(fake, &request);
        fake_run_until(fake, 10);
        generation_release(gen);
        fake_run_on(fake);
        while (engine_get_stats(fake->engine).running)
            fake_pause_briefly();
        assert_int_equal(fake->entered, 11);
        int rows = fake->rows;
        assert_int_equal(fake_check(fake, fake_request(alphabet(), 40, 5)), rows);
        fake_close(fake);
    }
}

/* A sequence is always in flight, but must give way all the same. */
static void a_group_makes_room_a_step_later(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.overlaps = true, .options.max_running = 4});
    engine_request choices[4], small = fake_request(fake_prompt(99, 5), 5, 1);
    generation *gens[COUNT_OF(choices)];
    fake->gate = 0;
    for (size_t k = 0; k < COUNT_OF(choices); k++) {
        choices[k] = fake_request(fake_prompt(k, 3), 3, REPLY);
        choices[k].group = 7;
        gens[k] = fake_submit(fake, &choices[k]);
    }
    fake_run_until(fake, 10);
    generation *gen = fake_submit(fake, &small);
    fake_run_until(fake, 14);
    assert_true(generation_read(gen, 0, &(engine_event){0}));
    fake_run_on(fake);
    generation_release(gen);
    for (size_t k = 0; k < COUNT_OF(choices); k++) {
        transcript got = fake_finish(gens[k]);
        assert_correct(fake, &choices[k], &got);
    }
    fake_close(fake);
}

/* Three requests at once, one under a grammar, one with XTC and one with both. Returns a hash of all they
 * told. */
static uint64_t constrained_replies(fake_setup setup, uint64_t *accepted) {
    static const char pattern[] = "(hello, [a-c]{2} and (hello|help) again;){12}";
    error err;
    fake_engine *fake = fake_open(setup);
    chat_format *format = chat_format_create(fake->tok, NULL, &err);
    assert_ok(format, &err);
    reply_options options = {.answer = {CONSTRAINT_REGEX, "regex", .source = {pattern, strlen(pattern)}}};
    reply_plan *plan = reply_plan_create(format, &options, (reply_setting){0}, &err);
    assert_ok(plan, &err);
    generation *gens[3];
    for (int i = 0; i < 3; i++) {
        engine_request request = fake_request(fake_prompt((uint64_t)i, 30), 30, 120);
        request.plan = i == 1 ? NULL : plan;
        request.sampling.xtc_probability = i ? 0.3f : 0;
        request.sampling.xtc_threshold = 0.01f;
        request.sampling.presence_penalty = 0.5f;
        gens[i] = fake_submit(fake, &request);
    }
    uint64_t hash = 0;
    for (int i = 0; i < 3; i++)
        hash = mix64(hash + fake_finish(gens[i]).hash);
    *accepted = engine_get_stats(fake->engine).accepted_tokens;
    reply_plan_release(plan);
    chat_format_free(format);
    fake_close(fake);
    return hash;
}

static void grammars_and_xtc_give_the_same_with_overlap_and_drafts(void **state) {
    (void)state;
    uint64_t accepted, wanted = constrained_replies((fake_setup){.options.no_ngram_draft = true}, &accepted);
    for (int i = 0; i < 3 * (int)COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i / 3];
        setup.options = (engine_options){.no_ngram_draft = i % 3 == 0, .min_draft = i % 3 == 2 ? 8 : 0};
        assert_int_equal(constrained_replies(setup, &accepted), wanted);
        assert_true(i % 3 != 2 || accepted > 60);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_token_but_the_last_is_carried_whatever_the_request),
        cmocka_unit_test(a_next_turn_resumes_after_a_stop_that_came_too_late),
        cmocka_unit_test(a_cancelled_reply_leaves_a_sound_state),
        cmocka_unit_test(a_group_makes_room_a_step_later),
        cmocka_unit_test(grammars_and_xtc_give_the_same_with_overlap_and_drafts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
