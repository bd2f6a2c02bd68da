/* Drafts save steps and change nothing: assert_correct() compares with sampling that has no engine. */
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "chat/plan.h"
#include "engine/speculative/ngram_draft.h"
#include "engine/speculative/speculation.h"
#include "fake_engine.h"

enum {
    PERIOD = 37,
    REPLY = 120,
};

static const int32_t *refrain(void) {
    static int32_t tokens[FAKE_CONTEXT];
    for (int i = 0; i < FAKE_CONTEXT; i++)
        tokens[i] = 'A' + i % PERIOD;
    return tokens;
}

static const fake_setup kinds[] = {{0},
                                   {.states = 8},
                                   {.states = 8, .rewind = 3},
                                   {.states = 8, .depth = 2},
                                   {.overlaps = true},
                                   {.states = 8, .overlaps = true}};

/* Returns the counts of a request that was checked. */
static token_counts counts_of(fake_engine *fake, engine_request request) {
    transcript got = fake_finish(fake_submit(fake, &request));
    assert_correct(fake, &request, &got);
    return got.end.counts;
}

static void ngram_drafts_change_no_token_whatever_the_sampling(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.script = refrain();
        setup.script_logit = 14;
        setup.options.min_draft = 6;
        fake_engine *fake = fake_open(setup);
        uint64_t drafted = 0;
        for (int way = 0; way < 4; way++) {
            engine_request request = fake_request(refrain(), 2 * PERIOD, REPLY);
            request.salt = (const char *[]){"a", "b", "c", "d"}[way]; /* or one reply drafts the next */
            request.logprobs = way == 1;
            request.sampling.repetition_penalty = way == 2 ? 1.05f : 1;
            request.sampling.frequency_penalty = way == 3 ? 0.3f : 0;
            int steps = fake->entered;
            token_counts counts = counts_of(fake, request);
            assert_in_range(counts.accepted, REPLY / 4, counts.drafted - 1);
            assert_true(fake->entered - steps <= REPLY - counts.accepted + 3);
            drafted += (uint64_t)counts.drafted;
        }
        assert_int_equal(engine_get_stats(fake->engine).drafted_tokens, drafted);
        fake_close(fake);
    }
}

static void a_stop_inside_a_draft_ends_the_reply_there(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.script = refrain();
        setup.options.min_draft = 16;
        fake_engine *fake = fake_open(setup);
        engine_request request = fake_request(refrain(), 2 * PERIOD, REPLY);
        request.stops = &(meta_string){"GH", 2};
        request.stop_count = 1;
        transcript got = fake_finish(fake_submit(fake, &request));
        assert_string_equal(got.text, "ABCDEF");
        assert_true(got.end.counts.generated == 8 && got.end.counts.accepted >= 5);
        assert_in_range(fake_check(fake, fake_request(refrain(), 200, 5)), 2 * PERIOD, 2 * PERIOD + 8);
        fake_close(fake);
    }
}

/* The drafter errs at one position in seven, and at others only if the engine has fed it wrongly. */
static void a_second_model_or_a_head_stays_in_step(void **state) {
    (void)state;
    for (int i = 0; i < 3 * (int)COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i / 3];
        setup.drafts = i % 3 == 2 && !setup.depth ? FAKE_DRAFT_HEAD : FAKE_DRAFT_MODEL;
        setup.draft_has_states = i % 3 == 1;
        setup.options = (engine_options){.no_ngram_draft = true, .min_draft = 3, .max_draft = 3};
        fake_engine *fake = fake_open(setup);
        for (int size = 100; size <= 200; size += 100) {
            token_counts counts = counts_of(fake, fake_request(fake_prompt(1, size), size, REPLY));
            assert_in_range(counts.accepted, REPLY * 4 / 7, counts.drafted - 1);
            assert_true(size == 100 || counts.cached >= 99);
        }
        fake_close(fake);
    }
}

/* The reply is random, so nothing but an earlier one can foretell it. */
static void an_earlier_request_drafts_only_for_its_own_salt(void **state) {
    (void)state;
    static const struct {
        const char *salt;
        bool is_drafted;
    } turns[] = {{"ours", false}, {"theirs", false}, {NULL, false}, {"ours", true}, {NULL, true}};
    for (int i = 0; i < 4; i++) {
        bool shares = i < 2;
        fake_engine *fake = fake_open(
            (fake_setup){.overlaps = i % 2, .options = {.min_draft = 8, .no_prefix_cache = !shares}});
        for (size_t turn = 0; turn < COUNT_OF(turns); turn++) {
            engine_request request = fake_request(fake_prompt(1, 50), 50, REPLY);
            request.salt = turns[turn].salt;
            int accepted = counts_of(fake, request).accepted;
            assert_true(shares && turns[turn].is_drafted ? accepted > REPLY * 3 / 4 : accepted == 0);
        }
        fake_close(fake);
    }
}

static void the_corpus_forgets_its_oldest_requests_and_never_runs_into_another(void **state) {
    (void)state;
    ngram_corpus corpus = {0};
    const int32_t text[] = {1, 2, 3, 4, 5};
    ngram_corpus_add(&corpus, 1, text, 5);
    ngram_corpus_add(&corpus, 1, text, 4);
    corpus_match found = ngram_corpus_find(&corpus, 1, text, 4, 32);
    assert_int_equal(found.length, 4);
    assert_int_equal(ngram_corpus_token(&corpus, 1, found.end), 5);
    assert_int_equal(ngram_corpus_token(&corpus, 1, found.end + 1), -1);
    assert_int_equal(ngram_corpus_find(&corpus, 2, text, 4, 32).length, 0);
    for (int i = 0; i < CORPUS_TOKENS / 5; i++)
        ngram_corpus_add(&corpus, 2, text, 5);
    assert_int_equal(ngram_corpus_token(&corpus, 1, found.end), -1);
    assert_int_equal(ngram_corpus_find(&corpus, 1, text, 4, 32).length, 0);
    assert_int_equal(ngram_corpus_find(&corpus, 2, text, 4, 32).length, 4);
    ngram_corpus_free(&corpus);
}

/* No pair of its characters comes twice, so n-grams draft none of it. */
static void text_that_a_grammar_forces_is_drafted(void **state) {
    (void)state;
    static const char pattern[] = "[0-9]ABCDEFGHIJKLMNOPQRSTUVWXYZ[0-9]abcdefghijklmnopqrstuvwxyz";
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        fake_setup setup = kinds[i];
        setup.options.min_draft = 16;
        fake_engine *fake = fake_open(setup);
        chat_format *format = chat_format_create(fake->tok, NULL, NULL);
        reply_options options = {.answer = {CONSTRAINT_REGEX, "regex", .source = {pattern, strlen(pattern)}}};
        engine_request request = fake_request(fake_prompt(1, 5), 5, REPLY);
        require(format && (request.plan = reply_plan_create(format, &options, (reply_setting){0}, NULL)));
        transcript got = fake_finish(fake_submit(fake, &request));
        assert_string_equal(got.text + 28, "abcdefghijklmnopqrstuvwxyz");
        assert_in_range(got.end.counts.accepted, 36, 52);
        assert_in_range(got.end.counts.drafted - got.end.counts.accepted, 0, 1);
        reply_plan_release(request.plan);
        chat_format_free(format);
        fake_close(fake);
    }
}

static float first_chance(ngram_draft *l, const int32_t *tokens, int size, int32_t *draft) {
    float chances[4] = {0};
    return ngram_draft_propose(l, tokens, size, FAKE_CONTEXT, 4, draft, chances) ? chances[0] : 0;
}

static void ngram_drafts_take_the_longest_match_and_learn_their_rate(void **state) {
    (void)state;
    int32_t draft[4];
    ngram_draft l = {0};
    const int32_t text[] = {1, 2, 3, 4, 5, -7, 9, 2, 3, 8, 1, 2, 3};
    assert_int_equal(ngram_draft_propose(&l, text, COUNT_OF(text), FAKE_CONTEXT, 4, draft, (float[4]){0}), 2);
    assert_true(draft[0] == 4 && draft[1] == 5);
    ngram_draft_free(&l);

    /* A phrase of twelve that always goes on differently, and then a text that does repeat. */
    int32_t tokens[1000];
    for (int i = 0; i < 1000; i++)
        tokens[i] = i % 13 == 12 && i < 520 ? 100 + i : i % 13;
    l = (ngram_draft){0};
    float at_first = first_chance(&l, tokens, 25, draft), after_misses = first_chance(&l, tokens, 519, draft);
    assert_true(after_misses < at_first && first_chance(&l, tokens, 999, draft) > 0.98f);
    assert_true(draft[0] == 11 && draft[1] == 12 && draft[2] == 0);
    ngram_draft_free(&l);
}

/* The draft for a text whose last `match` tokens occurred before, when a plain step takes as long as `rows`
 * of a prompt, and a draft's row as long as `row_cost`.
 */
static int draft_length(int match, double rows, int decode_count, int prefill_rows, double row_cost) {
    int32_t tokens[200], pages[8];
    for (int i = 0; i < 200; i++)
        tokens[i] = i < 200 - match ? i : i - 100;
    sequence seq = {.tokens = tokens,
                    .size = 200,
                    .counts.prompt = 200,
                    .request.max_tokens = 100,
                    .room = 100,
                    .status = SEQUENCE_DECODING,
                    .rows = 1,
                    .table = {.pages = pages, .filled = 199}};
    page_pool pool;
    require(pages_init(&pool, 8, NULL));
    backend machine = {.max_rows = 512, .max_outputs = 64};
    scheduler s = {.device = &machine,
                   .store = &machine,
                   .pool = &pool,
                   .states = &(state_pool){0},
                   .list = &seq,
                   .step = {.rows = decode_count, .decode_count = decode_count, .prefill_rows = prefill_rows},
                   .work_seconds = 1};
    speculator policy = speculator_of(&(engine_options){0}, NULL, false);
    speculator_measure(&policy, &(step_plan){.rows = decode_count, .decode_count = decode_count}, rows);
    for (int i = 0; i < 10; i++)
        speculator_measure(&policy, &(step_plan){.rows = decode_count + 4, .decode_count = decode_count},
                           rows + 4 * row_cost);
    require(speculator_plan(&policy, &s, NULL));
    pages_free(&pool);
    ngram_draft_free(&seq.ngram_draft);
    return seq.draft_count;
}

static void drafts_are_as_long_as_pays(void **state) {
    (void)state;
    assert_in_range(draft_length(30, 5, 1, 0, 1), 4, 12);
    assert_int_equal(draft_length(30, 50, 1, 0, 1), 16);
    assert_int_equal(draft_length(2, 5, 1, 0, 1), 0);
    assert_int_equal(draft_length(30, 16, 16, 0, 1), 0);
    assert_int_equal(draft_length(30, 5, 1, 64, 1), 0);
    assert_int_equal(draft_length(30, 5, 1, 0, 5), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ngram_drafts_change_no_token_whatever_the_sampling),
        cmocka_unit_test(a_stop_inside_a_draft_ends_the_reply_there),
        cmocka_unit_test(a_second_model_or_a_head_stays_in_step),
        cmocka_unit_test(an_earlier_request_drafts_only_for_its_own_salt),
        cmocka_unit_test(the_corpus_forgets_its_oldest_requests_and_never_runs_into_another),
        cmocka_unit_test(text_that_a_grammar_forces_is_drafted),
        cmocka_unit_test(ngram_drafts_take_the_longest_match_and_learn_their_rate),
        cmocka_unit_test(drafts_are_as_long_as_pays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
