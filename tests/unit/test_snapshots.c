/* Where a model with recurrent or window state, or a prompt with images, resumes. fake_check() also proves
 * each answer right. */
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "fake_engine.h"

static const fake_setup recurrent = {.states = 32}, windowed = {.states = 32, .rewind = 10};

/* Messages of 100 tokens, each with its end, then a template's header of 6 that opens the thinking. */
static int32_t *conversation(int messages, int size) {
    int32_t *tokens = fake_prompt(1, size);
    for (int i = 1; i <= messages; i++) {
        tokens[100 * i - 1] = FAKE_END;
        tokens[100 * i + 1] = FAKE_CONTROL;
    }
    tokens[100 * messages + 4] = FAKE_CONTROL;
    return tokens;
}

static engine_request turn(int messages) {
    return fake_request(conversation(messages, 100 * messages + 6), 100 * messages + 6, 40);
}

static void a_turn_that_drops_the_thinking_resumes_at_the_last_message(void **state) {
    (void)state;
    const engine_request requests[] = {turn(2), turn(2), turn(4), turn(6), turn(1)};
    fake_assert_reuse(recurrent, "turns", requests, (int[]){0, 205, 200, 400, 100}, COUNT_OF(requests));
}

static void a_turn_that_keeps_the_reply_resumes_after_it(void **state) {
    (void)state;
    engine_request requests[] = {turn(2), turn(4)};
    fake_engine *fake = fake_open(recurrent);
    transcript reply = fake_finish(fake_submit(fake, &requests[0]));
    fake_close(fake);
    int32_t *next = conversation(4, 406);
    memcpy(next, requests[0].prompt, 206 * sizeof *next);
    memcpy(next + 206, reply.tokens, 40 * sizeof *next);
    requests[1].prompt = next;
    fake_assert_reuse(recurrent, "reply", requests, (int[]){0, 245}, 2);
}

static int after_parting_at(fake_engine *fake, int position, int32_t token) {
    int32_t *prompt = fake_prompt(1, 1500);
    prompt[position] = token;
    return fake_check(fake, fake_request(prompt, 1500, 2));
}

static void a_text_without_messages_resumes_at_an_interval_and_then_where_it_parted(void **state) {
    (void)state;
    fake_engine *fake = fake_open(recurrent);
    assert_int_equal(fake_check(fake, fake_request(fake_prompt(1, 1500), 1500, 2)), 0);
    assert_in_range(after_parting_at(fake, 1400, FAKE_WORD), 1024, 1024 + 2 * 64);
    assert_int_equal(after_parting_at(fake, 1400, (fake_prompt(1, 1500)[1400] + 1) % 256), 1400);
    fake_close(fake);
}

static void a_window_is_wound_back_only_as_far_as_it_allows(void **state) {
    (void)state;
    for (int back = 10; back <= 11; back++) {
        fake_engine *fake = fake_open(windowed);
        fake_check(fake, fake_request(fake_prompt(1, 200), 200, 1));
        int32_t *prompt = fake_prompt(1, 200);
        prompt[199 - back] = FAKE_WORD;
        assert_int_equal(fake_check(fake, fake_request(prompt, 200, 1)), back == 10 ? 189 : 0);
        fake_close(fake);
    }
}

static void prompts_in_flight_share_their_common_start(void **state) {
    (void)state;
    for (int parting = 150; parting <= 299; parting += 149) {
        fake_setup setup = recurrent;
        setup.options.no_ngram_draft = true;
        fake_engine *fake = fake_open(setup);
        engine_request requests[4];
        for (int i = 0; i < 4; i++) {
            int32_t *prompt = fake_prompt(1, 300);
            prompt[parting] = i;
            requests[i] = fake_request(prompt, 300, 10);
        }
        fake_check_together(fake, requests, 4);
        assert_int_equal(fake->rows, 1 + parting + 4 * (309 - parting));
        fake_close(fake);
    }
}

static void a_preempted_sequence_goes_on_from_its_own_state(void **state) {
    (void)state;
    fake_engine *fake =
        fake_open((fake_setup){.states = 8, .options = {.max_running = 1, .no_ngram_draft = true}});
    engine_request stalled = fake_request(fake_prompt(1, 100), 100, 400);
    generation *gen = fake_submit(fake, &stalled);
    fake_check(fake, fake_request(fake_prompt(2, 400), 400, 100));
    transcript got = fake_finish(gen);
    assert_correct(fake, &stalled, &got);
    assert_int_equal(engine_get_stats(fake->engine).preemptions, 1);
    assert_int_equal(fake->rows, 499 + 499);
    fake_close(fake);
}

static void a_small_budget_keeps_what_saves_most(void **state) {
    (void)state;
    fake_setup setup = recurrent;
    setup.options.snapshot_memory = 1;
    fake_engine *fake = fake_open(setup);
    for (int messages = 2; messages <= 18; messages += 2) {
        assert_in_range(fake_check(fake, turn(messages)), 100 * MAX(messages - 3, 0), 100 * (messages - 2));
        fake_check(fake, fake_request(fake_prompt(100 + (uint64_t)messages, 10), 10, 3));
        assert_int_equal(engine_get_stats(fake->engine).snapshots, 3);
    }
    fake_close(fake);
}

static void one_state_is_enough(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.states = 1});
    assert_int_equal(fake_check(fake, fake_request(fake_prompt(1, 100), 100, 1)), 0);
    assert_int_equal(fake_check(fake, fake_request(fake_prompt(1, 200), 200, 1)), 100);
    fake_check_together(fake, (engine_request[]){turn(1), turn(2), turn(3)}, 3);
    fake_close(fake);
}

static void any_damaged_file_is_a_miss(void **state) {
    (void)state;
    fake_setup setup = recurrent;
    setup.options.cache_dir = scratch_path("damaged");
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/states/*.state", setup.options.cache_dir);
    fake_after_restart(setup, turn(2));
    glob_t files;
    require(glob(pattern, 0, NULL, &files) == 0);
    int misses = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        require(truncate(files.gl_pathv[i], 500) == 0);
        misses += fake_after_restart(setup, turn(2)) == 0;
        assert_int_equal(fake_after_restart(setup, turn(2)), 205);
    }
    assert_int_equal(misses, 4); /* three pages and a snapshot */
    globfree(&files);
}

typedef struct illustrated {
    fake_image images[2];
    image_span spans[2];
    int32_t prompt[400];
} illustrated;

/* The first image fills positions 50 to 110, and the second 200 to 320. */
static engine_request with_images(illustrated *page, uint8_t first, uint8_t second) {
    memcpy(page->prompt, fake_prompt(1, 400), sizeof page->prompt);
    page->spans[0] = fake_image_at(&page->images[0], first, 50, 6, 10);
    page->spans[1] = fake_image_at(&page->images[1], second, 200, 15, 8);
    for (int i = 0; i < 400; i++)
        if ((i >= 50 && i < 110) || (i >= 200 && i < 320))
            page->prompt[i] = FAKE_CONTROL;
    engine_request request = fake_request(page->prompt, 400, 10);
    request.images = page->spans;
    request.image_count = 2;
    return request;
}

static void images_share_state_only_with_themselves(void **state) {
    (void)state;
    static illustrated pages[6];
    engine_request requests[] = {with_images(&pages[0], 1, 2), with_images(&pages[1], 1, 2),
                                 with_images(&pages[2], 1, 3), with_images(&pages[3], 4, 2),
                                 with_images(&pages[4], 1, 2), with_images(&pages[5], 1, 2)};
    requests[4].image_count = 0;
    pages[5].spans[1].height = 8;
    pages[5].spans[1].width = 15;
    const int in_memory[] = {0, 399, 200, 50, 50, 200}, from_disk[] = {0, 399, 192, 0, 0, 192};
    fake_engine *fake = fake_open((fake_setup){0});
    for (size_t i = 0; i < COUNT_OF(requests); i++) {
        assert_int_equal(fake_check(fake, requests[i]), in_memory[i]);
        for (size_t image = 0; image < requests[i].image_count; image++) {
            assert_int_equal(pages[i].images[image].slices,
                             in_memory[i] > pages[i].spans[image].start ? 0 : 3);
            assert_int_equal(pages[i].images[image].users, 0);
        }
    }
    fake_close(fake);
    for (size_t i = 0; i < COUNT_OF(requests); i++)
        assert_int_equal(
            fake_after_restart((fake_setup){.options.cache_dir = scratch_path("images")}, requests[i]),
            from_disk[i]);
    assert_int_equal(pages[1].images[0].slices + pages[1].images[1].slices, 0);

    fake = fake_open((fake_setup){.states = 6, .pages = 14, .depth = 2, .max_rows = 23});
    fake_check_together(fake, requests, COUNT_OF(requests));
    fake_close(fake);
}

static void a_bad_image_fails_only_its_request(void **state) {
    (void)state;
    static illustrated page;
    fake_engine *fake = fake_open(recurrent);
    engine_request request = with_images(&page, 1, 2);
    error err;
    page.spans[1].start = 109;
    assert_fails(engine_submit(fake->engine, &request, &err), &err, "after the one before it");
    page.spans[1].start = 281;
    assert_fails(engine_submit(fake->engine, &request, &err), &err, "within the prompt");
    page.spans[1].start = 200;
    page.images[1].broken = true;
    generation *gen = fake_submit(fake, &request);
    engine_event event;
    require(generation_read(gen, 100, &event) && event.finish == FINISH_FAILED);
    assert_string_equal(event.failure, "the image is torn");
    assert_int_equal(page.images[0].users + page.images[1].users, 0);
    generation_release(gen);
    fake_check(fake, with_images(&page, 1, 2));
    fake_close(fake);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_turn_that_drops_the_thinking_resumes_at_the_last_message),
        cmocka_unit_test(a_turn_that_keeps_the_reply_resumes_after_it),
        cmocka_unit_test(a_text_without_messages_resumes_at_an_interval_and_then_where_it_parted),
        cmocka_unit_test(a_window_is_wound_back_only_as_far_as_it_allows),
        cmocka_unit_test(prompts_in_flight_share_their_common_start),
        cmocka_unit_test(a_preempted_sequence_goes_on_from_its_own_state),
        cmocka_unit_test(a_small_budget_keeps_what_saves_most),
        cmocka_unit_test(one_state_is_enough),
        cmocka_unit_test(any_damaged_file_is_a_miss),
        cmocka_unit_test(images_share_state_only_with_themselves),
        cmocka_unit_test(a_bad_image_fails_only_its_request),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
