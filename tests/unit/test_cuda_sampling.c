/* Sampling on the CUDA backend against the host's definition, and batches that overlap. Without a GPU every
 * test is skipped. */
#include <math.h>
#include <string.h>

#include "backend/sample.h"
#include "gpu_pair.h"
#include "support.h"

enum {
    LARGE_VOCABULARY = 140001, /* more than the kernel's groups hold in one round */
};

typedef struct head_recipe {
    int vocabulary;
    scale_op scale;
} head_recipe;

static const head_recipe usual = {VOCABULARY, {1, 0}}, large = {LARGE_VOCABULARY, {3, 0}};
/* Its logits are capped so hard that many of the best are equal. */
static const head_recipe tied = {VOCABULARY, {1e4f, 5}};

static void build_model(op_builder *p, const void *how) {
    const head_recipe *recipe = how;
    p->prog.width = 32;
    add_embedding(p, TYPE_F16, recipe->vocabulary, 0);
    add_attention(p, (attention_op){.heads = 2, .kv_heads = 1, .head_size = 64},
                  (rope_spec){.pairs = 32, .scale = 1});
    add_head(p, TYPE_F16, recipe->vocabulary);
    p->ops[p->prog.op_count++] = (op){OP_SCALE,           SLOT_LOGITS,        SLOT_LOGITS,
                                      recipe->vocabulary, recipe->vocabulary, .scale = recipe->scale};
}

static sample_params params_for(int row) {
    return (sample_params){
        .temperature = (float[]){0, 0.05f, 0.7f, 1, 30}[row % 5],
        .top_k = (int[]){0, 0, 1, 3, 40, 1900, LARGE_VOCABULARY + 1}[row % 7],
        .top_p = (float[]){1, 0.9f, 0.3f}[row % 3],
        .min_p = row % 4 ? 0 : 0.2f,
        .key = mix64((uint64_t)row),
    };
}

static const sample_request *give_requests(void *requests) {
    return requests;
}

/* Edits favour some tokens, the best among them, and masks leave from one token to most. */
static sample_request random_request(arena *mem, uint64_t *seed, int row, int32_t best, int vocabulary) {
    sample_request request = {
        .top_count = row % (SAMPLE_MAX_TOP + 1), .scores = row % 4, .wants_logits = row % 13 == 5};
    request.has_token = row % 11 == 3;
    request.token = (int32_t)(random_next(seed) % vocabulary);
    request.edit_count = (int[]){0, 1, 40, 1500}[row / 2 % 4];
    logit_edit *edits = ARENA_NEW(mem, logit_edit, request.edit_count + 1);
    uint64_t *mask = ARENA_NEW(mem, uint64_t, CEIL_DIV(vocabulary, 64));
    require(edits && mask);
    for (int i = 0; i < request.edit_count; i++)
        edits[i] = (logit_edit){(best + 3 * i) % vocabulary, i % 50 == 7 ? -INFINITY : 9 * random_unit(seed),
                                0.5f + random_unit(seed), 4 * random_unit(seed)};
    for (int i = 0; i < 1 << row % 14; i++) {
        int token = i ? (int)(random_next(seed) % vocabulary) : vocabulary - 1 - row % 2 * best;
        mask[token / 64] |= (uint64_t)1 << token % 64;
    }
    request.edits = edits;
    request.mask = row % 3 == 1 && !request.has_token ? mask : NULL;
    return request;
}

static void check_scores(const token_scores *got, const token_scores *wanted) {
    assert_float_equal(got->logprob, wanted->logprob, 1e-4);
    assert_int_equal(got->top_count, wanted->top_count);
    for (int i = 0; i < got->top_count; i++) {
        assert_int_equal(got->top[i].token, wanted->top[i].token);
        assert_float_equal(got->top[i].logprob, wanted->top[i].logprob, 1e-4);
    }
}

typedef sample_request request_maker(arena *mem, uint64_t *seed, int row, int32_t best, int vocabulary);

/* Runs a batch for its logits, and twice more to sample, which for a small one records a graph and replays
 * it. `make` may be NULL. */
static void check_batch(const head_recipe *recipe, const int counts[SEQUENCES], request_maker *make) {
    static runner r;
    static sample_params params[MAX_ROWS];
    static sample_request requests[MAX_ROWS];
    static float scratch[2 * LARGE_VOCABULARY];
    start(&r, true, (backend_options){.exact = true}, build_model, recipe);
    batch *work = next_batch(&r, counts, 1);
    size_t size = (size_t)recipe->vocabulary;
    float *logits = ARENA_NEW(&r.built.mem, float, work->rows *size);
    require(logits);
    memcpy(logits, run_batch(&r, work).logits, work->rows * size * sizeof *logits);
    uint64_t seed = 1;
    for (int i = 0; i < work->rows; i++) {
        params[i] = params_for(i + 1);
        int32_t best = sample_token(&(sample_params){0}, logits + i * size, (int)size, scratch);
        requests[i] = make ? make(&r.built.mem, &seed, i + 1, best, (int)size) : (sample_request){0};
    }
    work->sampling_params = params;
    work->make_requests = make ? give_requests : NULL;
    work->requests_context = requests;
    run_batch(&r, work);
    batch_result got = run_batch(&r, work);
    for (int i = 0; i < work->rows; i++) {
        if (requests[i].wants_logits) {
            assert_memory_equal(got.logits + i * size, logits + i * size, size * sizeof *logits);
            continue;
        }
        token_scores scores;
        int32_t token =
            sample_as_requested(&params[i], &requests[i], logits + i * size, (int)size, scratch, &scores);
        if (got.sampled[i] != token) {
            print_error("row %d of %zu logits: sampled %d, not %d\n", i, size, got.sampled[i], token);
            mismatches++;
        } else if (requests[i].scores) {
            check_scores(&got.scores[i], &scores);
        }
    }
    stop(&r);
}

static void check_all_shapes(request_maker *make) {
    need_gpu();
    check_batch(&usual, (int[SEQUENCES]){MAX_ROWS}, make);
    check_batch(&usual, (int[SEQUENCES]){1, 1, 1, 1}, make);
    check_batch(&tied, (int[SEQUENCES]){60}, make);
    check_batch(&large, (int[SEQUENCES]){35}, make);
    assert_int_equal(mismatches, 0);
}

static void samples_follow_the_definition(void **state) {
    (void)state;
    check_all_shapes(NULL);
}

static void requested_samples_and_scores_follow_the_definition(void **state) {
    (void)state;
    check_all_shapes(random_request);
}

static sample_request edit_every_token(arena *mem, uint64_t *seed, int row, int32_t best, int vocabulary) {
    (void)row, (void)best;
    logit_edit *edits = ARENA_NEW(mem, logit_edit, vocabulary);
    require(edits);
    for (int32_t token = 0; token < vocabulary; token++)
        edits[token] = (logit_edit){token, 9 * random_unit(seed), 1.1f, 0};
    return (sample_request){.edits = edits, .edit_count = vocabulary, .top_count = 2, .scores = true};
}

static void more_edits_than_one_launch_takes_stay_on_the_device(void **state) {
    (void)state;
    need_gpu();
    check_batch(&large, (int[SEQUENCES]){17}, edit_every_token);
    assert_int_equal(mismatches, 0);
}

/* The graph of a shape must not serve another length. */
static void a_short_vocabulary_is_the_start_of_the_whole(void **state) {
    (void)state;
    need_gpu();
    static runner r;
    static float logits[2][VOCABULARY], scratch[2 * VOCABULARY];
    start(&r, true, (backend_options){.exact = true}, build_model, &usual);
    batch *work = next_batch(&r, (int[SEQUENCES]){1, 1}, 1);
    sample_params params[2] = {{0}, params_for(3)};
    sample_request requests[2] = {{.scores = true}, {.scores = true}};
    static const int sizes[] = {512, 512, 2304, 0, 512};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        r.tokens[0] = (int32_t)i;
        memcpy(logits, run_batch(&r, work).logits, sizeof logits);
        batch draft = *work, other = *work;
        other.tokens = (int32_t[]){77, 78}; /* leaves logits that are not the draft's */
        run_batch(&r, &other);
        draft.sampling_params = params;
        draft.make_requests = give_requests;
        draft.requests_context = requests;
        draft.short_vocabulary = sizes[i];
        batch_result got = run_batch(&r, &draft);
        for (int row = 0, size = sizes[i] ? sizes[i] : VOCABULARY; row < 2; row++) {
            token_scores scores;
            assert_int_equal(got.sampled[row], sample_as_requested(&params[row], &requests[row], logits[row],
                                                                   size, scratch, &scores));
            check_scores(&got.scores[row], &scores);
        }
    }
    stop(&r);
}

enum {
    STEPS = 12,
};

typedef struct sampled_step {
    int32_t tokens[SEQUENCES];
    float logprobs[SEQUENCES];
} sampled_step;

static sampled_step collect_step(backend *on) {
    batch_result result;
    error err;
    assert_ok(on->calls->collect(on, &result, &err), &err);
    sampled_step step;
    for (int i = 0; i < SEQUENCES; i++) {
        step.tokens[i] = result.sampled[i];
        step.logprobs[i] = result.scores[i].logprob;
    }
    return step;
}

/* Each sequence goes on with what its neighbour sampled. Without overlap that comes by way of the host. */
static void generate(bool overlaps, sampled_step steps[STEPS]) {
    static runner r;
    sample_params params[SEQUENCES];
    sample_request requests[SEQUENCES];
    error err;
    start(&r, true, (backend_options){.exact = true}, build_model, &usual);
    assert_true(backend_overlaps(r.on));
    for (int step = 0; step < STEPS; step++) {
        batch *work = next_batch(&r, (int[SEQUENCES]){1, 1, 1, 1}, 1);
        for (int i = 0, from = 1; i < SEQUENCES; i++, from = (from + 1) % SEQUENCES) {
            params[i] = (sample_params){.temperature = 1, .top_p = 1, .key = mix64(step * SEQUENCES + i)};
            requests[i] = (sample_request){.scores = true};
            if (step)
                r.tokens[i] = overlaps ? carried_token(from) : steps[step - 1].tokens[from];
        }
        work->carries_tokens = overlaps && step;
        work->sampling_params = params;
        work->make_requests = give_requests;
        work->requests_context = requests;
        assert_ok(r.on->calls->submit(r.on, work, &err), &err);
        if (step >= overlaps)
            steps[step - overlaps] = collect_step(r.on);
    }
    if (overlaps)
        steps[STEPS - 1] = collect_step(r.on);
    stop(&r);
}

static void carried_tokens_give_the_same_bits(void **state) {
    (void)state;
    need_gpu();
    sampled_step in_turn[STEPS], overlapped[STEPS];
    generate(false, in_turn);
    generate(true, overlapped);
    assert_memory_equal(in_turn, overlapped, sizeof in_turn);
}

/* An argument is a pattern for the tests to run. */
int main(int argc, char **argv) {
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_follow_the_definition),
        cmocka_unit_test(requested_samples_and_scores_follow_the_definition),
        cmocka_unit_test(more_edits_than_one_launch_takes_stay_on_the_device),
        cmocka_unit_test(a_short_vocabulary_is_the_start_of_the_whole),
        cmocka_unit_test(carried_tokens_give_the_same_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
