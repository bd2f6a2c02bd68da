/* When a state is reused, from memory and from disk. fake_check() also proves each answer right. */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/atomic_file.h"
#include "base/report.h"
#include "base/util.h"
#include "fake_engine.h"
#include "kvcache/cache_folder.h"

static char last_warning[1024];

static void keep_warning(log_level level, const char *line) {
    if (level == LOG_WARN)
        snprintf(last_warning, sizeof last_warning, "%s", line);
}

static engine_request prompt_of(uint64_t seed, int size) {
    return fake_request(fake_prompt(seed, size), size, 4);
}

static void reuse_is_exact_to_the_token(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){0});
    assert_int_equal(fake_check(fake, prompt_of(1, 200)), 0);
    const int positions[] = {0, 1, 63, 64, 65, 127, 128, 191, 192, 198, 199};
    for (size_t i = 0; i < COUNT_OF(positions); i++) {
        int32_t *prompt = fake_prompt(1, 200);
        prompt[positions[i]] = FAKE_WORD;
        assert_int_equal(fake_check(fake, fake_request(prompt, 200, 4)), positions[i]);
        assert_int_equal(fake_check(fake, prompt_of(1, positions[i] + 1)), positions[i]);
    }
    int pages = engine_get_stats(fake->engine).pages_cached;
    assert_int_equal(fake_check(fake, prompt_of(1, 200)), 199);
    assert_int_equal(engine_get_stats(fake->engine).pages_cached, pages);
    fake_close(fake);

    fake = fake_open((fake_setup){.options.no_prefix_cache = true});
    assert_int_equal(fake_check(fake, prompt_of(1, 200)) + fake_check(fake, prompt_of(1, 200)), 0);
    fake_close(fake);
}

static void the_least_recently_used_goes_first_and_from_its_end(void **state) {
    (void)state;
    fake_engine *fake = fake_open((fake_setup){.pages = 7});
    fake_check(fake, prompt_of(1, 150));
    fake_check(fake, prompt_of(2, 150));
    assert_int_equal(fake_check(fake, prompt_of(1, 150)), 149);
    fake_check(fake, prompt_of(3, 150));
    assert_int_equal(fake_check(fake, prompt_of(1, 60)), 59);
    assert_int_equal(fake_check(fake, prompt_of(2, 150)), 0);
    assert_int_equal(fake_check(fake, prompt_of(1, 150)), 64);
    fake_close(fake);
}

static fake_setup with_folder(const char *name) {
    return (fake_setup){.options.cache_dir = scratch_path(name)};
}

static void a_next_turn_reuses_the_reply(void **state) {
    (void)state;
    int32_t *conversation = fake_prompt(1, 300);
    engine_request first = fake_request(conversation, 100, 70);
    fake_engine *fake = fake_open((fake_setup){0});
    transcript reply = fake_finish(fake_submit(fake, &first));
    fake_close(fake);
    memcpy(conversation + 100, reply.tokens, 70 * sizeof *conversation);
    const engine_request requests[] = {first, first, fake_request(conversation, 300, 4), prompt_of(1, 128)};
    fake_assert_reuse((fake_setup){0}, "turns", requests, (int[]){0, 99, 169, 100}, 4);
}

static void salts_keep_tenants_apart(void **state) {
    (void)state;
    engine_request requests[] = {prompt_of(1, 128), prompt_of(1, 128), prompt_of(1, 128), prompt_of(1, 128)};
    requests[0].salt = requests[3].salt = "a";
    requests[1].salt = "b";
    fake_assert_reuse((fake_setup){0}, "salts", requests, (int[]){0, 0, 0, 127}, 4);
}

static void inputs_must_be_declared_and_equal_in_full(void **state) {
    (void)state;
    static const uint8_t pixels[4000], same_pixels[4000], other_pixels[4000] = {[3999] = 1};
    const tensor image = {"image", TYPE_F32, 2, {10, 100}, sizeof pixels, .data = pixels};
    tensor inputs[9][2];
    engine_request requests[9];
    for (int i = 0; i < 9; i++) {
        inputs[i][0] = inputs[i][1] = image;
        requests[i] = prompt_of(1, 100);
        requests[i].inputs = inputs[i];
        requests[i].input_count = 1;
    }
    inputs[1][0].data = same_pixels;
    inputs[2][0].data = other_pixels;
    inputs[3][0].type = TYPE_I32;
    inputs[4][0].dims[0] = 100;
    inputs[4][0].dims[1] = 10;
    requests[5].input_count = requests[6].input_count = 0;
    requests[7].input_count = requests[8].input_count = 2;
    inputs[7][1].name = inputs[8][1].name = "adapter";
    fake_setup setup = {.input_names = (const char *[]){"image"}, .input_count = 1};
    fake_assert_reuse(setup, "inputs", requests, (int[]){0, 99, 0, 0, 0, 0, 0}, 7);
    assert_non_null(strstr(last_warning, "'image' is missing"));
    fake_assert_reuse(setup, "inputs", requests + 7, (int[]){0, 0}, 2);
    assert_non_null(strstr(last_warning, "'adapter' is not one that the model declares"));
}

static void a_model_may_need_the_whole_input_equal(void **state) {
    (void)state;
    const engine_request requests[] = {prompt_of(1, 200), prompt_of(1, 201), prompt_of(1, 199),
                                       prompt_of(1, 200)};
    fake_assert_reuse((fake_setup){.needs_whole_input = true}, "whole", requests, (int[]){0, 0, 0, 199}, 4);
}

static glob_t files_in(fake_setup setup) {
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/states/*" STATE_SUFFIX, setup.options.cache_dir);
    glob_t found = {0};
    glob(pattern, 0, NULL, &found);
    return found;
}

static uint64_t bytes_in(fake_setup setup) {
    glob_t files = files_in(setup);
    uint64_t total = 0;
    struct stat status;
    for (size_t i = 0; i < files.gl_pathc; i++)
        if (stat(files.gl_pathv[i], &status) == 0) {
            assert_int_equal(status.st_mode & 0777, 0600);
            total += (uint64_t)status.st_size;
        }
    globfree(&files);
    return total;
}

static void other_weights_layouts_and_profiles_miss(void **state) {
    (void)state;
    fake_setup setups[] = {{0},
                           {.weights = 1},
                           {.profile = "fake avx2"},
                           {.page_padding = 8},
                           {.drafts = FAKE_DRAFT_MODEL},
                           {.drafts = FAKE_DRAFT_MODEL, .draft_profile = "fake gpu"}};
    for (int round = 0; round < 2; round++)
        for (size_t i = 0; i < COUNT_OF(setups); i++) {
            setups[i].options.cache_dir = scratch_path("profiles");
            assert_int_equal(fake_after_restart(setups[i], prompt_of(1, 1000)), round ? 999 : 0);
        }
}

/* Leaves one file in the folder, and returns its contents and, in `path`, its name. */
static buffer save_one(fake_setup setup, engine_request request, char path[PATH_MAX]) {
    request.max_tokens = 1;
    fake_after_restart(setup, request);
    glob_t files = files_in(setup);
    require(files.gl_pathc == 1);
    snprintf(path, PATH_MAX, "%s", files.gl_pathv[0]);
    globfree(&files);
    buffer contents = {0};
    require(file_read(&contents, path, SIZE_MAX, NULL));
    return contents;
}

static void assert_miss_then_repair(fake_setup setup, const char *path, const buffer *contents,
                                    const char *words) {
    require(atomic_file_save(path, contents->data, contents->size, 0600, NULL));
    assert_int_equal(fake_after_restart(setup, prompt_of(1, 45)), 0);
    assert_non_null(strstr(last_warning, words));
    assert_int_equal(fake_after_restart(setup, prompt_of(1, 45)), 44);
}

/* A valid file of another state under the wanted name is what a collision of names would look like. */
static void a_hash_collision_is_a_miss(void **state) {
    (void)state;
    char path[PATH_MAX], other_path[PATH_MAX];
    fake_setup setup = with_folder("collision"), other = with_folder("collider");
    buffer contents = save_one(setup, prompt_of(1, 45), path);
    buffer_free(&contents);
    for (int difference = 0; difference < 4; difference++) {
        int32_t *prompt = fake_prompt(1, 45);
        prompt[20] ^= difference == 0;
        engine_request request = fake_request(prompt, 45, 1);
        request.salt = difference == 1 ? "a" : NULL;
        other.weights = difference == 2;
        other.profile = difference == 3 ? "other" : NULL;
        contents = save_one(other, request, other_path);
        unlink(other_path);
        assert_miss_then_repair(setup, path, &contents, "holds another state");
        buffer_free(&contents);
    }
}

static void a_damaged_file_is_a_miss(void **state) {
    (void)state;
    char path[PATH_MAX];
    fake_setup setup = with_folder("damage");
    buffer contents = save_one(setup, prompt_of(1, 45), path);
    for (size_t back = 1; back <= contents.size; back += 61) {
        contents.data[contents.size - back] ^= 4;
        assert_miss_then_repair(setup, path, &contents, "is damaged");
        contents.data[contents.size - back] ^= 4;
    }
    for (size_t size = contents.size - 1; size; size /= 16) {
        buffer_truncate(&contents, size);
        assert_miss_then_repair(setup, path, &contents, "wrong size");
    }
    buffer_free(&contents);
}

/* Saves one long prompt after another until it is killed. */
static pid_t start_saving(fake_setup setup, uint64_t first_seed) {
    pid_t child = fork();
    require(child >= 0);
    if (child)
        return child;
    alarm(200); /* in case the test fails first */
    for (uint64_t seed = first_seed;; seed++)
        fake_after_restart(setup, prompt_of(seed, 1000));
}

static void kill_and_wait(pid_t child) {
    int status;
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

static void a_writer_that_is_killed_leaves_only_whole_pages(void **state) {
    (void)state;
    fake_setup setup = with_folder("killed");
    setup.page_padding = 1 << 18;
    for (uint64_t seed = 1; seed <= 4; seed++) {
        uint64_t before = bytes_in(setup);
        pid_t child = start_saving(setup, seed * 50);
        while (bytes_in(setup) < before + seed * setup.page_padding)
            fake_pause_briefly();
        kill_and_wait(child);
        last_warning[0] = 0;
        assert_in_range(fake_after_restart(setup, prompt_of(seed * 50, 1000)), seed * PAGE_TOKENS, 999);
        assert_string_equal(last_warning, "");
    }
}

static void two_processes_share_a_small_folder(void **state) {
    (void)state;
    fake_setup setup = with_folder("shared");
    setup.options.cache_size = 100000;
    pid_t child = start_saving(setup, 1);
    for (uint64_t seed = 1; seed <= 8; seed++)
        fake_after_restart(setup, prompt_of(seed, 1000));
    kill_and_wait(child);
    assert_in_range(bytes_in(setup), 1, 100000 + 2 * 100000 / 16);
}

static void the_folder_is_capped_and_drops_the_least_recently_used(void **state) {
    (void)state;
    fake_setup setup = with_folder("capped");
    setup.page_padding = 100000;
    setup.options.cache_size = 1000000; /* nine pages, of which a prompt takes four */
    engine_request requests[] = {prompt_of(1, 250), prompt_of(2, 250), prompt_of(3, 250), prompt_of(4, 1000)};
    const int order[] = {0, 1, 0, 2, 0, 1, 3, 3}, expected[] = {0, 0, 249, 0, 249, 64, 0, 9 * 64};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        requests[order[i]].max_tokens = 1;
        assert_int_equal(fake_after_restart(setup, requests[order[i]]), expected[i]);
        assert_in_range(bytes_in(setup), 1, setup.options.cache_size);
    }
}

static void a_folder_that_others_can_reach_is_refused(void **state) {
    (void)state;
    fake_setup setup = with_folder("open");
    fake_after_restart(setup, prompt_of(1, 10));
    struct stat status;
    require(stat(scratch_path("open/states"), &status) == 0);
    assert_int_equal(status.st_mode & 0777, 0700);
    require(chmod(scratch_path("open/states"), 0750) == 0);
    error err;
    assert_fails(fake_try_open(setup, &err), &err, "mode 700");
}

static digest identity_of(const char *path) {
    mapped_file part;
    cache_folder folder;
    digest identity;
    error err;
    assert_ok(file_map(&part, path, &err) && cache_folder_open(&folder, scratch_path("identity"), 0, &err),
              &err);
    assert_ok(cache_folder_identify(&folder, &(gguf){.parts = &part, .part_count = 1}, &identity, &err),
              &err);
    file_unmap(&part);
    return identity;
}

static int hashes_started;

static void count_hashes(progress *job) {
    hashes_started += job->done == 0 && !job->finished;
}

static void weights_are_known_by_their_contents_and_hashed_once(void **state) {
    (void)state;
    const char *path = scratch_file("weights", "abcd", 4);
    digest first = identity_of(path), copy = identity_of(scratch_file("copy", "abcd", 4));
    assert_memory_equal(&first, &copy, sizeof first);
    usleep(2100000); /* only then is the hash remembered */
    identity_of(path);
    hashes_started = 0;
    digest recalled = identity_of(path);
    assert_memory_equal(&first, &recalled, sizeof first);
    assert_int_equal(hashes_started, 0);

    struct stat status;
    FILE *file = fopen(path, "r+");
    require(file && stat(path, &status) == 0 && fputc('x', file) == 'x' && fclose(file) == 0);
    cache_folder_touch(path, status.st_mtime * INT64_C(1000000000));
    digest edited = identity_of(path);
    assert_memory_not_equal(&first, &edited, sizeof first);
    assert_int_equal(hashes_started, 1);
}

int main(void) {
    report_install((reporter){.log = keep_warning, .progress = count_hashes});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reuse_is_exact_to_the_token),
        cmocka_unit_test(the_least_recently_used_goes_first_and_from_its_end),
        cmocka_unit_test(a_next_turn_reuses_the_reply),
        cmocka_unit_test(salts_keep_tenants_apart),
        cmocka_unit_test(inputs_must_be_declared_and_equal_in_full),
        cmocka_unit_test(a_model_may_need_the_whole_input_equal),
        cmocka_unit_test(other_weights_layouts_and_profiles_miss),
        cmocka_unit_test(a_hash_collision_is_a_miss),
        cmocka_unit_test(a_damaged_file_is_a_miss),
        cmocka_unit_test(a_writer_that_is_killed_leaves_only_whole_pages),
        cmocka_unit_test(two_processes_share_a_small_folder),
        cmocka_unit_test(the_folder_is_capped_and_drops_the_least_recently_used),
        cmocka_unit_test(a_folder_that_others_can_reach_is_refused),
        cmocka_unit_test(weights_are_known_by_their_contents_and_hashed_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
