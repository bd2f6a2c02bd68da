#include "support.h"

#include <math.h>
#include <string.h>

#include "base/util.h"
#include "cluster/cuts.h"
#include "cluster/place.h"
#include "cluster/rpc.h"

enum {
    MOST_LAYERS = 9,
    WIDTH = 5,
};

static void every_spelling_of_a_reference_has_one_identity(void **state) {
    (void)state;
    const char *spellings[] = {"hf://acme/tiny@main/model.gguf", "hf:///acme/tiny/@main//model.gguf"};
    arena mem = {0};
    error err;
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        split_place place;
        assert_ok(place_find(&place, spellings[i], NULL, &mem, &err), &err);
        assert_string_equal(place.wanted.model_digest, "cb6a60ceede5e577");
        assert_string_equal(place.wanted.split_id, "split-4f70024f1c76fa01");
    }
    arena_free(&mem);
}

static double load_of(const range_costs *costs, int first, int end, uint64_t share) {
    return costs->may_cut[first] ? (double)*range_cost(costs, first, end) / (double)share : INFINITY;
}

/* The least that the largest load can be, from trying every way. */
static double best_load(const range_costs *costs, int first, int stages, const uint64_t *shares) {
    if (stages == 1)
        return load_of(costs, first, costs->layers, *shares);
    double best = INFINITY;
    for (int end = first + 1; end < costs->layers; end++)
        best = fmin(best,
                    fmax(load_of(costs, first, end, *shares), best_load(costs, end, stages - 1, shares + 1)));
    return best;
}

static void cuts_are_the_best_legal_ones(void **state) {
    (void)state;
    uint64_t seed = 1, bytes[MOST_LAYERS * (MOST_LAYERS + 1)], shares[MOST_LAYERS];
    bool may_cut[MOST_LAYERS];
    error err;
    for (int trial = 0; trial < 500; trial++) {
        range_costs costs = {1 + (int)(random_next(&seed) % MOST_LAYERS), bytes, may_cut};
        int stages = 1 + (int)(random_next(&seed) % costs.layers), bounds[MOST_LAYERS + 1];
        for (int layer = 0; layer < costs.layers; layer++) {
            uint64_t size = 1 + random_next(&seed) % 100;
            may_cut[layer] = layer == 0 || random_next(&seed) % 4;
            shares[layer] = trial % 2 ? 1 : 1 + random_next(&seed) % 4;
            *range_cost(&costs, layer, layer) = 0;
            for (int first = 0; first <= layer; first++)
                *range_cost(&costs, first, layer + 1) = *range_cost(&costs, first, layer) + size;
        }
        double best = best_load(&costs, 0, stages, shares), worst = 0;
        if (isinf(best)) {
            assert_fails(cuts_choose(bounds, &costs, stages, shares, &err), &err, "must stay together");
            continue;
        }
        assert_ok(cuts_choose(bounds, &costs, stages, trial % 2 ? NULL : shares, &err), &err);
        assert_true(bounds[0] == 0 && bounds[stages] == costs.layers);
        for (int i = 0; i < stages; i++) {
            require(bounds[i] < bounds[i + 1]);
            worst = fmax(worst, load_of(&costs, bounds[i], bounds[i + 1], shares[i]));
        }
        assert_true(worst == best);
    }
}

static void a_batch_survives_the_trip_and_no_part_of_one_does(void **state) {
    (void)state;
    const row_sizes sizes = {WIDTH, 7, WIDTH};
    const int32_t pages[] = {4, 9, 2}, tokens[] = {1, 2, 3}, outputs[] = {2};
    const int32_t mrope_positions[3 * ROPE_AXES] = {[1] = 8, [3 * ROPE_AXES - 1] = 6};
    const float residual[3 * WIDTH] = {[0] = -1, [3 * WIDTH - 1] = 0.5f};
    const segment segments[] = {{2, PAGE_TOKENS - 1, pages, 3, 900}, {1, 0, pages + 2, 5, 0}};
    batch sent = {.segments = segments,
                  .segment_count = 2,
                  .rows = 3,
                  .tokens = tokens,
                  .residual = residual,
                  .mrope_positions = mrope_positions,
                  .outputs = outputs,
                  .output_count = 1,
                  .sampling_params = &(sample_params){.key = 77}},
          got;
    buffer message = {0};
    error err;
    rpc_put_batch(&message, &sent, sizes);
    assert_ok(rpc_get_batch(&got, &message, sizes, &err), &err);
    assert_true(got.rows == 3 && got.segment_count == 2 && got.output_count == 1 && got.outputs[0] == 2);
    assert_true(got.segments[0].position == PAGE_TOKENS - 1 && got.segments[1].state == 5);
    assert_int_equal(got.segments[0].length, 900);
    assert_true(got.segments[1].pages[0] == 2 && got.sampling_params->key == 77);
    assert_memory_equal(got.segments[0].pages, pages, 2 * sizeof *pages);
    assert_memory_equal(got.tokens, tokens, sizeof tokens);
    assert_memory_equal(got.mrope_positions, mrope_positions, sizeof mrope_positions);
    assert_memory_equal(got.residual, residual, sizeof residual);
    buffer unsound = {0};
    sent.sampling_params = &(sample_params){.temperature = -1, .top_p = 0.9f};
    rpc_put_batch(&unsound, &sent, sizes);
    assert_fails(rpc_get_batch(&got, &unsound, sizes, &err), &err, "malformed");
    buffer_free(&unsound);
    while (message.size--)
        assert_fails(rpc_get_batch(&got, &message, sizes, &err), &err, "malformed");
    buffer_free(&message);
}

static bool result_passes(const batch *answered, const batch *asked, int32_t token) {
    const row_sizes sizes = {WIDTH, 7, WIDTH};
    buffer message = {0};
    batch_result sent = {.sampled = (int32_t[]){0, token}, .logits = (float[2 * 7]){0}}, got;
    rpc_put_result(&message, answered, &sent, sizes);
    bool passes = rpc_get_result(&got, &message, rpc_form_of(asked), sizes, NULL);
    buffer_free(&message);
    return passes;
}

static void a_result_must_answer_its_batch(void **state) {
    (void)state;
    const batch sampling = {.output_count = 2, .sampling_params = &(sample_params){0}},
                plain = {.output_count = 2};
    assert_true(result_passes(&sampling, &sampling, 6) &&
                result_passes(&sampling, &sampling, SAMPLE_DAMAGED));
    assert_true(result_passes(&plain, &plain, 0));
    assert_false(result_passes(&sampling, &sampling, 7) || result_passes(&sampling, &sampling, -2));
    assert_false(result_passes(&sampling, &plain, 0) || result_passes(&plain, &sampling, 0));
    assert_false(result_passes(&(batch){.output_count = 1}, &plain, 0));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_spelling_of_a_reference_has_one_identity),
        cmocka_unit_test(cuts_are_the_best_legal_ones),
        cmocka_unit_test(a_batch_survives_the_trip_and_no_part_of_one_does),
        cmocka_unit_test(a_result_must_answer_its_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
