/* Scheduling, events and limits. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "fake_engine.h"

/* Holds the engine in a step of its own, so that what is submitted next arrives together. */
static generation *block(fake_engine *fake) {
    int step = fake->entered;
    fake->gate = step;
    engine_request request = fake_request((int32_t[]){FAKE_WORD}, 1, 1);
    generation *gen = fake_submit(fake, &request);
    fake_run_until(fake, step);
    return gen;
}

/* Submits them at once, reads them side by side and checks each. */
static void check_together(fake_engine *fake, const engine_request *requests, int count) {
    generation *gens[16], *blocker = block(fake);
    transcript *got = calloc((size_t)count, sizeof *got);
    require(got);
    for (int i = 0; i < count; i++)
        gens[i] = fake_submit(fake, &requests[i]);
    fake_run_on(fake);
    fake_finish(blocker);
    for (int ended = 0; ended < count;) {
        engine_event event;
        int index = generation_read_any(gens, count, 100, &event);
        require(index >= 0);
        transcript_add(&got[index], &event);
        ended += event.kind == EVENT_END;
    }
    assert_int_equal(generation_read_any(gens, count, 0.001, &(engine_event){0}), -1);
    for (int i = 0; i < count; i++) {
        assert_correct(fake, &requests[i], &got[i]);
        generation_release(gens[i]);
    }
    free(got);
}

static void output_is_the_same_alone_among_others_and_after_preemption(void **state) {
    (void)state;
    engine_request requests[16];
    for (int i = 0; i < 16; i++)
        requests[i] = fake_request(fake_prompt((uint64_t)i, 20 + 9 * i), 20 + 9 * i, 120);
    for (int pages = 256; pages >= 8; pages /= 32) {
        fake_engine *fake = fake_open((fake_setup){.pages = pages});
        fake_check(fake, requests[5]);
        check_together(fake, requests, 16);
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
    check_together(fake, requests, 4);
    assert_int_equal(fake->rows, 1 + 299 + 4 * 10);
    fake_close(fake);
}

static void a_long_prompt_holds_up_neither_streams_nor_short_prompts(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.max_rows = 16});
    generation *blocker = block(fake);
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

static void the_backend_draws_unless_logits_are_needed(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){0});
    engine_request request = fake_request(fake_prompt(1, 5), 5, 1);
    fake_check(fake, request);
    request.logprobs = false;
    fake_check(fake, request);
    request.sampling.presence_penalty = 1;
    fake_check(fake, request);
    assert_true(!fake->steps[0].drew && fake->steps[1].drew && !fake->steps[2].drew);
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
                 "has 129 tokens but the context holds 128");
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
    generation *gens[] = {block(fake), fake_submit(fake, &request)};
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
} client;

/* Prompts from a few families, which branch at random places. */
static void start_client(fake_engine *fake, client *c, uint64_t *random) {
    int size = 1 + (int)(random_next(random) % COUNT_OF(c->prompt));
    memcpy(c->prompt, fake_prompt(random_next(random) % 3, size), (size_t)size * sizeof *c->prompt);
    c->prompt[random_next(random) % COUNT_OF(c->prompt)] = 0;
    c->request = fake_request(c->prompt, size, (int)(random_next(random) % 200));
    c->request.sampling.seed = random_next(random) % 2;
    c->request.sampling.frequency_penalty = random_next(random) % 8 ? 0 : 0.5f;
    c->request.logprobs = random_next(random) % 4 == 0;
    c->request.prompt_logprobs = random_next(random) % 8 == 0;
    c->request.salt = random_next(random) % 4 ? NULL : "tenant";
    c->got = (transcript){0};
    c->gen = fake_submit(fake, &c->request);
}

static void random_traffic_never_gets_a_wrong_answer(void **state) {
    (void)state;
    static client clients[12];
    for (uint64_t round = 0, random = 1; round < 12; round++) {
        fake_engine *fake =
            fake_open((fake_setup){.pages = 6 + (int)(random_next(&random) % 30),
                                   .max_rows = 8 + (int)(random_next(&random) % 200),
                                   .max_outputs = 2 + (int)(random_next(&random) % 20),
                                   .options.cache_dir = round % 4 ? NULL : scratch_path("traffic"),
                                   .options.cache_size = 100000});
        for (int checked = 0; checked < 60;) {
            client *c = &clients[random_next(&random) % COUNT_OF(clients)];
            if (!c->gen)
                start_client(fake, c, &random);
            engine_event event;
            for (int left = (int)(random_next(&random) % 150); left && c->got.end.kind != EVENT_END; left--) {
                require(generation_read(c->gen, 100, &event));
                transcript_add(&c->got, &event);
            }
            if (c->got.end.kind == EVENT_END) {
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
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(output_is_the_same_alone_among_others_and_after_preemption),
        cmocka_unit_test(equal_prompts_in_flight_are_computed_once),
        cmocka_unit_test(a_long_prompt_holds_up_neither_streams_nor_short_prompts),
        cmocka_unit_test(a_reader_that_stalls_pauses_only_itself_and_gives_up_its_pages),
        cmocka_unit_test(prompt_logprobs_and_no_reply),
        cmocka_unit_test(the_backend_draws_unless_logits_are_needed),
        cmocka_unit_test(text_is_whole_characters_up_to_the_first_stop),
        cmocka_unit_test(lengths_are_limited_by_the_context_and_the_pool),
        cmocka_unit_test(bad_values_are_named),
        cmocka_unit_test(a_full_queue_is_busy_and_a_broken_backend_fails_everyone),
        cmocka_unit_test(random_traffic_never_gets_a_wrong_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
