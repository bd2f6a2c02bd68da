#include "support.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "hub/hub.h"
#include "hub/names.h"
#include "hub/select.h"

static void references_have_one_canonical_form(void **state) {
    (void)state;
    const char *spellings[] = {"hf://acme/tiny@main/a/model.gguf", "hf:////acme/tiny//@main///a/model.gguf"};
    arena mem = {0};
    error err;
    hub_reference ref;
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        assert_ok(hub_parse_full(&ref, spellings[i], &mem, &err), &err);
        assert_string_equal(ref.revision, "main");
        assert_string_equal(ref.path, "a/model.gguf");
        assert_string_equal(hub_format(&ref, &mem), spellings[0]);
    }
    assert_ok(hub_parse(&ref, "acme/tiny:Q4_K_M", &mem, &err), &err);
    assert_string_equal(ref.quant, "q4_k_m");
    assert_string_equal(hub_format(&ref, &mem), "hf://acme/tiny@main");
    arena_free(&mem);
}

static void each_fault_of_a_reference_has_its_own_error(void **state) {
    (void)state;
    const char *cases[][2] = {
        {"s3://acme/tiny@main/x", "scheme"},
        {"acme/tiny", "scheme"},
        {"hf://@main/x", "repository is missing"},
        {"hf:////@main/x", "repository is missing"},
        {"hf://acme/tiny", "revision is missing"},
        {"hf://acme/tiny@/x", "revision is missing"},
        {"hf://acme/tiny@main", "path is missing"},
        {"hf://acme/tiny@main//", "path is missing"},
        {"hf://acme/tiny@../x", "not a branch"},
        {"hf://acme/tiny@main/a/../../x", "inside the repository"},
        {"hf://acme/..@main/x", "not a repository name"},
        {"hf://a/b/c@main/x", "not a repository name"},
        {"hf://a--b/c@main/x", "not a repository name"},
        {"hf://a/b?c@main/x", "not a repository name"},
    };
    arena mem = {0};
    error err;
    hub_reference ref;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_fails(hub_parse_full(&ref, cases[i][0], &mem, &err), &err, cases[i][1]);
        assert_int_equal(err.kind, ERROR_USAGE);
    }
    arena_free(&mem);
}

static void an_accepted_reference_stays_inside_and_reads_back(void **state) {
    (void)state;
    const char *pieces[] = {"a", "b", "/", "@", ".", "..", "-", ":", "\n", "a/b@c/"};
    uint64_t seed = 1;
    int accepted = 0;
    for (int round = 0; round < 20000; round++) {
        arena mem = {0};
        const char *text = "hf://";
        for (uint64_t count = random_next(&seed) % 7; count; count--)
            text = arena_printf(&mem, "%s%s", text, pieces[random_next(&seed) % COUNT_OF(pieces)]);
        hub_reference ref, again;
        if (hub_parse_full(&ref, text, &mem, NULL)) {
            const char *canonical = hub_format(&ref, &mem);
            require(!strstr(arena_printf(&mem, "/%s/%s/%s/", ref.repo, ref.revision, ref.path), "/../"));
            require(hub_parse_full(&again, canonical, &mem, NULL));
            assert_string_equal(hub_format(&again, &mem), canonical);
            accepted++;
        }
        arena_free(&mem);
    }
    assert_true(accepted > 100);
}

static void file_names_stay_inside(void **state) {
    (void)state;
    const char *good[] = {"a", "a/b c", "...", "..a/.b"},
               *bad[] = {"", "/a", "a/", ".", "a/..", "a//b", "a\n"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_true(name_is_inside(good[i], strlen(good[i])));
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(name_is_inside(bad[i], strlen(bad[i])));
}

static void a_quant_is_a_whole_word_and_brings_all_parts(void **state) {
    (void)state;
    json_t *files = json_pack("{sn sn sn sn}", "m-BF16.gguf", "mmproj-F16.gguf", "F16/m-00002-of-00002.gguf",
                              "F16/m-00001-of-00002.gguf");
    error err;
    const char *first = select_gguf(files, "", "f16", &err);
    assert_ok(first, &err);
    file_names parts = {0};
    assert_ok(select_parts(&parts, files, first, &err), &err);
    require(parts.count == 2);
    assert_string_equal(parts.items[0], "F16/m-00001-of-00002.gguf");
    assert_fails(select_gguf(files, "", "q8_0", &err), &err, "BF16, F16");
    assert_fails(select_gguf(files, "F16/", "bf16", &err), &err, "has no bf16");
    free(parts.items);
    json_decref(files);
}

static void our_cache_follows_the_environment(void **state) {
    (void)state;
    arena mem = {0};
    setenv("HOME", "/home/a", 1);
    setenv("XDG_CACHE_HOME", "", 1);
    unsetenv("INGOT_CACHE");
    assert_string_equal(hub_ingot_cache(&mem, NULL), "/home/a/.cache/ingot");
    setenv("XDG_CACHE_HOME", "/xdg", 1);
    assert_string_equal(hub_ingot_cache(&mem, NULL), "/xdg/ingot");
    setenv("INGOT_CACHE", "~/models", 1);
    assert_string_equal(hub_ingot_cache(&mem, NULL), "/home/a/models");
    arena_free(&mem);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(references_have_one_canonical_form),
        cmocka_unit_test(each_fault_of_a_reference_has_its_own_error),
        cmocka_unit_test(an_accepted_reference_stays_inside_and_reads_back),
        cmocka_unit_test(file_names_stay_inside),
        cmocka_unit_test(a_quant_is_a_whole_word_and_brings_all_parts),
        cmocka_unit_test(our_cache_follows_the_environment),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
