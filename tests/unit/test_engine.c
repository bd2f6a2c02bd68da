/* Scheduling, events and limits. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "fake_engine.h"

static void output_is_the_same_alone_among_others_and_after_preemption(void **state) {
    (void)state;
    engine_request requests[16];
    for (int i = 0; i < 16; i++)
        requests[i] = fake_request(fake_prompt((uint64_t)i, 20 + 9 * i), 20 + 9 * i, 120);
    for (int pages = 256; pages >= 8; pages /= 32) {
        fake_engine *fake = fake_open((fake_setup){.pages = pages});
        fake_check(fake, requests[5]);
        fake_check_together(fake, requests, 16);
        engine_stats stats = engine_get_stats(fake->engine);
        assert_int_equal(stats.preemptions > 0, pages == 8);
        assert_int_equal(stats.generated_tokens, 17 * 120 + 1);
        assert_int_equal(stats.pages_in_use + stats.running + stats.waiting, 0);
        fake_close(fake);
    }
}

static void equal_prompts_in_flight_are_computed_once(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){0});
    engine_request requests[4];
    for (int i = 0; i < 4; i++) {
        requests[i] = fake_request(fake_prompt(1, 300), 300, 10);
        requests[i].sampling.seed = (uint64_t)i;
    }
    fake_check_together(fake, requests, 4);
    assert_int_equal(fake->rows, 1 + 299 + 4 * 10);
    fake_close(fake);
}

static void a_long_prompt_holds_up_neither_streams_nor_short_prompts(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.max_rows = 16});
    generation *blocker = fake_block(fake);
    engine_request lengthy = fake_request(fake_prompt(1, 2000), 2000, 1);
    engine_request brief = fake_request(fake_prompt(2, 24), 24, 20);
    generation *first = fake_submit(fake, &lengthy), *second = fake_submit(fake, &brief);
    fake_run_until(fake, 22); /* two steps for the short prompt, then one a token */
    transcript got = fake_finish(second);
    assert_correct(fake, &brief, &got);
    for (int step = 1; step < 22; step++)
        assert_true(fake->steps[step].rows == 16 && fake->steps[step].segments == 2);

    generation_release(first);
    fake_run_on(fake);
    while (engine_get_stats(fake->engine).running)
        fake_pause_briefly();
    assert_int_equal(fake->entered, 23);
    assert_int_equal(engine_get_stats(fake->engine).pages_in_use, 0);
    fake_finish(blocker);
    fake_close(fake);
}

static void a_reader_that_stalls_pauses_only_itself_and_gives_up_its_pages(void **state) {
    (void)state;
    const fake_setup scarce[] = {{.pages = 8}, {.options.max_running = 1}};
    for (size_t i = 0; i < COUNT_OF(scarce); i++) {
        fake_engine *fake = fake_open(scarce[i]);
        engine_request stalled = fake_request(fake_prompt(1, 100), 100, 400);
        generation *gen = fake_submit(fake, &stalled);
        fake_check(fake, fake_request(fake_prompt(2, 400), 400, 100));
        engine_stats stats = engine_get_stats(fake->engine);
        assert_int_equal(stats.preemptions, 1);
        assert_int_equal(stats.generated_tokens, 128 + 100);
        transcript got = fake_finish(gen);
        assert_correct(fake, &stalled, &got);
        fake_close(fake);
    }
}

/* The group takes every slot, or every page, and its replies are far from their end. */
static void a_group_makes_room_for_another_request_at_once(void **state) {
    (void)state;
    const fake_setup scarce[] = {{.options.max_running = 4}, {.pages = 9}};
    for (size_t i = 0; i < COUNT_OF(scarce); i++) {
        fake_engine *fake = fake_open(scarce[i]);
        engine_request choices[8], small = fake_request(fake_prompt(99, 5), 5, 1);
        generation *gens[COUNT_OF(choices)], *blocker = fake_block(fake);
        for (size_t k = 0; k < COUNT_OF(choices); k++) {
            choices[k] = fake_request(fake_prompt(k, 3), 3, 100);
            choices[k].group = 7;
            gens[k] = fake_submit(fake, &choices[k]);
        }
        fake_run_until(fake, 10);
        generation *gen = fake_submit(fake, &small);
        fake_run_until(fake, 12);
        assert_true(engine_get_stats(fake->engine).preemptions > 0);
        engine_event event;
        assert_true(generation_read(gen, 0, &event));
        fake_run_on(fake);
        generation_release(gen);
        generation_release(blocker);
        for (size_t k = 0; k < COUNT_OF(choices); k++) {
            transcript got = fake_finish(gens[k]);
            assert_correct(fake, &choices[k], &got);
        }
        fake_close(fake);
    }
}

static void choices_join_a_few_at_a_time_beside_another_request(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.options.no_ngram_draft = true});
    engine_request choices[13], other = fake_request(fake_prompt(99, 1), 1, 20);
    generation *gens[COUNT_OF(choices)], *blocker = fake_block(fake), *gen = fake_submit(fake, &other);
    for (size_t k = 0; k < COUNT_OF(choices); k++) {
        choices[k] = fake_request(fake_prompt(k, 1), 1, 20);
        choices[k].group = 7;
        gens[k] = fake_submit(fake, &choices[k]);
    }
    fake_run_until(fake, 5);
    for (int step = 1; step <= 3; step++)
        assert_int_equal(fake->steps[step].segments, 2 + 4 * step);
    fake_run_on(fake);
    fake_finish(gen);
    fake_finish(blocker);
    for (size_t k = 0; k < COUNT_OF(choices); k++) {
        transcript got = fake_finish(gens[k]);
        assert_correct(fake, &choices[k], &got);
    }
    fake_close(fake);
}

static void a_pipeline_is_kept_full_with_even_batches(void **state) {
    (void)state;
    engine_request requests[8];
    for (int i = 0; i < 8; i++)
        requests[i] = fake_request(fake_prompt((uint64_t)i, 2 + 3 * i), 2 + 3 * i, 60);
    for (int depth = 2; depth <= 4; depth += 2) {
        fake_engine *fake = fake_open((fake_setup){.depth = depth, .options.no_ngram_draft = true});
        fake_check_together(fake, requests, 8);
        for (int step = 24; step < FAKE_LOGGED_STEPS; step++)
            assert_true(fake->steps[step].rows == 8 / depth && fake->steps[step].in_flight == depth - 1);
        fake_close(fake);
    }
    fake_engine *fake = fake_open((fake_setup){.depth = 3});
    fake_check(fake, fake_request(fake_prompt(1, 1000), 1000, 1));
    for (int step = 0; step < 15; step++)
        assert_int_equal(fake->steps[step].in_flight, MIN(step, 2));
    fake_close(fake);
}

static void a_failure_with_batches_in_flight_ends_their_requests(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.depth = 3, .states = 4});
    fake->gate = 2;
    engine_request request = fake_request(fake_prompt(1, 1000), 1000, 1);
    generation *gen = fake_submit(fake, &request);
    fake_run_until(fake, 2);
    fake->broken = true;
    fake_run_on(fake);
    engine_event event;
    require(generation_read(gen, 100, &event));
    assert_true(event.kind == EVENT_END && event.finish == FINISH_FAILED);
    assert_non_null(strstr(event.failure, "fell off the bus"));
    engine_stats stats = engine_get_stats(fake->engine);
    assert_true(!stats.healthy && !stats.running && !stats.pages_in_use);
    generation_release(gen);
    fake_close(fake);
}

static void prompt_logprobs_and_no_reply(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.max_outputs = 5});
    engine_request request = fake_request(fake_prompt(1, 300), 300, 0);
    assert_int_equal(fake_check(fake, request), 0);
    assert_int_equal(fake_check(fake, request), 299);
    request.prompt_logprobs = true;
    assert_int_equal(fake_check(fake, request), 0);
    request.max_tokens = 4;
    fake_check(fake, request);
    request.prompt_size = 1;
    fake_check(fake, request);
    fake_close(fake);
}

static void the_backend_samples_unless_logits_are_needed(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){0});
    engine_request request = fake_request(fake_prompt(1, 5), 5, 1);
    fake_check(fake, request);
    request.logprobs = false;
    fake_check(fake, request);
    request.sampling.presence_penalty = 1;
    fake_check(fake, request);
    assert_true(!fake->steps[0].samples && fake->steps[1].samples && !fake->steps[2].samples);
    fake_close(fake);
}

static const int32_t script[] = {'>',          'a', 0xe2, 0x82, 0xac,     FAKE_WORD, ' ',
                                 FAKE_CONTROL, 'h', 'e',  'y',  FAKE_END, 'z',       0xe2};

static transcript recite(engine_request request, const char *stop, const char *other_stop) {
    fake_engine *fake = fake_open((fake_setup){.script = script});
    meta_string stops[] = {{stop, stop ? strlen(stop) : 0},
                           {other_stop, other_stop ? strlen(other_stop) : 0}};
    request.stops = stops;
    request.stop_count = !!stop + !!other_stop;
    generation *gen = fake_submit(fake, &request);
    transcript got = {0};
    for (engine_event event; got.end.kind != EVENT_END; transcript_add(&got, &event)) {
        require(generation_read(gen, 100, &event));
        assert_int_equal(utf8_valid_prefix(event.text.data, event.text.size), strlen(event.text.data));
    }
    generation_release(gen);
    fake_close(fake);
    return got;
}

static void text_is_whole_characters_up_to_the_first_stop(void **state) {
    (void)state;
    engine_request request = fake_request(script, 1, COUNT_OF(script) - 1);
    request.show_control = true;
    assert_string_equal(recite(request, NULL, NULL).text, "a€hello <|tool|>hey</s>z\xef\xbf\xbd");
    request.show_control = request.ignore_eos = false;

    transcript got = recite(request, "hey!", "hello!");
    assert_string_equal(got.text, "a€hello hey");
    assert_true(got.end.finish == FINISH_END_TOKEN && got.count == 10 && got.end.counts.generated == 11);

    got = recite(request, "never", "lo he");
    assert_string_equal(got.text, "a€hel");
    assert_true(got.end.finish == FINISH_STOP_STRING && got.end.stop_index == 1 &&
                got.end.counts.generated == 9);

    assert_string_equal(recite(request, "€hello", "el").text, "a€h");
    request.max_tokens = 5;
    assert_string_equal(recite(request, "hello hey", NULL).text, "a€hello");
}

static void lengths_are_limited_by_the_context_and_the_pool(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.pages = 2});
    error err;
    assert_int_equal(engine_context(fake->engine), 128);
    engine_request request = fake_request(fake_prompt(1, 129), 129, 1);
    assert_fails(engine_submit(fake->engine, &request, &err), &err,
                 "prompt is too long: 129 tokens > 128 maximum");
    assert_fails(engine_check_length(fake->engine, 128, 1, &err), &err, "the reply included");
    fake_check(fake, fake_request(request.prompt, 128, 0));
    fake_check(fake, fake_request(request.prompt, 100, 1000));
    fake_close(fake);
}

#define assert_refused(change, words)                                                                        \
    do {                                                                                                     \
        engine_request request = fake_request(script, 1, 1);                                                 \
        request.change; /* NOLINT(bugprone-macro-parentheses) */                                             \
        assert_fails(engine_submit(fake->engine, &request, &err), &err, words);                              \
        assert_int_equal(err.kind, ERROR_USAGE);                                                             \
    } while (0)

static void bad_values_are_named(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){0});
    error err;
    const int32_t outside = FAKE_VOCABULARY;
    const token_bias bias = {-1, 1};
    const meta_string half_a_character = {"\xe2\x82", 2};
    assert_refused(prompt_size = 0, "empty");
    assert_refused(prompt = &outside, "token 259");
    assert_refused(max_tokens = -1, "max_tokens");
    assert_refused(top_logprobs = 21, "top_logprobs");
    assert_refused(sampling.temperature = NAN, "temperature");
    assert_refused(sampling.top_p = 1.5f, "top_p");
    assert_refused(sampling.top_k = -2, "top_k");
    assert_refused(sampling.biases = &bias; request.sampling.bias_count = 1, "logit_bias");
    assert_refused(stops = &half_a_character; request.stop_count = 1, "UTF-8");
    assert_refused(stop_count = 65, "at most 64");
    fake_close(fake);
}

static void a_full_queue_is_busy_and_a_broken_backend_fails_everyone(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.options = {.max_running = 1, .max_waiting = 1}});
    engine_request request = fake_request(fake_prompt(1, 10), 10, 10);
    generation *gens[] = {fake_block(fake), fake_submit(fake, &request)};
    error err;
    assert_fails(engine_submit(fake->engine, &request, &err), &err, "queue is full");
    assert_int_equal(err.kind, ERROR_BUSY);
    engine_stats stats = engine_get_stats(fake->engine);
    assert_true(stats.healthy && stats.running == 1 && stats.waiting == 1);

    fake->broken = true;
    fake_run_on(fake);
    for (size_t i = 0; i < COUNT_OF(gens); i++) {
        engine_event event;
        require(generation_read(gens[i], 100, &event));
        require(event.kind == EVENT_END && event.finish == FINISH_FAILED);
        assert_non_null(strstr(event.failure, "fell off the bus"));
        generation_release(gens[i]);
    }
    assert_false(engine_get_stats(fake->engine).healthy);
    assert_fails(engine_submit(fake->engine, &request, &err), &err, "fell off the bus");
    fake_close(fake);
}

typedef struct client {
    generation *gen;
    engine_request request;
    int32_t prompt[320];
    transcript got;
    image_span span;
} client;

static fake_image pictures[2];

static void add_picture(const fake_engine *fake, client *c, int which) {
    c->span = (image_span){60, 5, 10, .identity.bytes[0] = which, .source = &pictures[which].source};
    c->span.bidirectional = which && fake->base.max_rows >= c->span.height * c->span.width;
    for (int i = 0; i < c->span.height * c->span.width; i++)
        c->prompt[c->span.start + i] = FAKE_CONTROL;
    c->request.images = &c->span;
    c->request.image_count = 1;
}

/* Prompts from a few families, which branch at random places. */
static void start_client(fake_engine *fake, client *c, uint64_t *random) {
    int size = 1 + (int)(random_next(random) % COUNT_OF(c->prompt));
    memcpy(c->prompt, fake_prompt(random_next(random) % 3, size), (size_t)size * sizeof *c->prompt);
    for (int i = 50; i < size; i += 70)
        c->prompt[i] = FAKE_END;
    c->prompt[random_next(random) % COUNT_OF(c->prompt)] = 0;
    c->request = fake_request(c->prompt, size, (int)(random_next(random) % 200));
    c->request.sampling.seed = random_next(random) % 2;
    c->request.sampling.frequency_penalty = random_next(random) % 8 ? 0 : 0.5f;
    c->request.logprobs = random_next(random) % 4 == 0;
    c->request.prompt_logprobs = random_next(random) % 8 == 0;
    c->request.group = random_next(random) % 3;
    c->request.salt = random_next(random) % 4 ? NULL : "tenant";
    if (size >= 110 && !c->request.prompt_logprobs && random_next(random) % 3 == 0)
        add_picture(fake, c, (int)(random_next(random) % COUNT_OF(pictures)));
    c->got = (transcript){0};
    c->gen = fake_submit(fake, &c->request);
}

static void random_traffic_never_gets_a_wrong_answer(void **state) {
    (void)state;
    static client clients[12];
    static int32_t refrain[FAKE_CONTEXT];
    for (size_t i = 0; i < COUNT_OF(refrain); i++)
        refrain[i] = (int32_t)(i % 11);
    for (size_t i = 0; i < COUNT_OF(pictures); i++)
        fake_image_at(&pictures[i], (uint8_t)i, 0, 0, 0);
    for (uint64_t round = 0, random = 1; round < 54; round++) {
        bool overlaps = round >= 36;
        fake_drafts drafts = overlaps ? FAKE_NO_DRAFTER : (fake_drafts)(round / 12);
        bool draft_has_states = drafts == FAKE_DRAFT_MODEL && random_next(&random) % 2;
        fake_engine *fake = fake_open(
            (fake_setup){.pages = 6 + (int)(random_next(&random) % 30),
                         .max_rows = 8 + (int)(random_next(&random) % 200),
                         .max_outputs = 2 + (int)(random_next(&random) % 20),
                         .script = refrain,
                         .script_logit = 13,
                         .states = round % 3 ? 1 + (int)(random_next(&random) % 20) : 0,
                         .rewind = round % 3 == 2 ? 5 : 0,
                         .overlaps = overlaps,
                         .depth = drafts == FAKE_DRAFT_HEAD || overlaps ? 0 : (int)(random_next(&random) % 4),
                         .drafts = drafts,
                         .draft_has_states = draft_has_states,
                         /* Rounds share saved states only if they have the same models. */
                         .weights = round % 3 + 3 * (draft_has_states + 2 * drafts),
                         .options.min_draft = (int)(random_next(&random) % 8),
                         .options.cache_dir = round % 7 ? NULL : scratch_path("traffic"),
                         .options.cache_size = 100000});
        for (int checked = 0; checked < 30;) {
            client *c = &clients[random_next(&random) % COUNT_OF(clients)];
            if (!c->gen)
                start_client(fake, c, &random);
            engine_event event;
            for (int left = (int)(random_next(&random) % 150); left && c->got.end.kind != EVENT_END; left--) {
                require(generation_read(c->gen, 100, &event));
                transcript_add(&c->got, &event);
            }
            if (c->got.end.kind == EVENT_END) {
                if (c->got.end.finish == FINISH_FAILED)
                    fail_msg("round %d: %s", (int)round, c->got.end.failure);
                assert_correct(fake, &c->request, &c->got);
                checked++;
            }
            if (c->got.end.kind == EVENT_END || random_next(&random) % 10 == 0) {
                generation_release(c->gen);
                c->gen = NULL;
            }
        }
        for (client *c = clients; c < clients + COUNT_OF(clients); c->gen = NULL, c++)
            generation_release(c->gen);
        fake_close(fake);
        assert_true(!pictures[0].users && !pictures[1].users);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(output_is_the_same_alone_among_others_and_after_preemption),
        cmocka_unit_test(equal_prompts_in_flight_are_computed_once),
        cmocka_unit_test(a_long_prompt_holds_up_neither_streams_nor_short_prompts),
        cmocka_unit_test(a_reader_that_stalls_pauses_only_itself_and_gives_up_its_pages),
        cmocka_unit_test(a_group_makes_room_for_another_request_at_once),
        cmocka_unit_test(choices_join_a_few_at_a_time_beside_another_request),
        cmocka_unit_test(a_pipeline_is_kept_full_with_even_batches),
        cmocka_unit_test(a_failure_with_batches_in_flight_ends_their_requests),
        cmocka_unit_test(prompt_logprobs_and_no_reply),
        cmocka_unit_test(the_backend_samples_unless_logits_are_needed),
        cmocka_unit_test(text_is_whole_characters_up_to_the_first_stop),
        cmocka_unit_test(lengths_are_limited_by_the_context_and_the_pool),
        cmocka_unit_test(bad_values_are_named),
        cmocka_unit_test(a_full_queue_is_busy_and_a_broken_backend_fails_everyone),
        cmocka_unit_test(random_traffic_never_gets_a_wrong_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
