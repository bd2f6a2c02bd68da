/* output_check.h. */
#include "support.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/output_check.h"

static void an_input_is_known_under_any_name(void **state) {
    (void)state;
    error err;
    const char *corpus = scratch_file("corpus.txt", "text", 4);
    require(symlink(corpus, scratch_path("soft")) == 0 && link(corpus, scratch_path("hard")) == 0);
    const char *names[] = {corpus, scratch_path("./corpus.txt"), scratch_path("soft"), scratch_path("hard")};
    for (int i = 0; i < 16; i++)
        assert_fails(output_check(names[i / 4], names[i % 4], &err), &err, "is one of the inputs");
    assert_ok(output_check(scratch_file("copy.txt", "text", 4), corpus, &err), &err);
    assert_ok(output_check(scratch_path("new"), corpus, &err), &err);
    assert_ok(output_check(corpus, NULL, &err), &err);
}

static void a_folder_stands_for_its_model_files(void **state) {
    (void)state;
    error err;
    const char *model = scratch_path("model"), *blob = scratch_file("blob", "{}", 2);
    require(mkdir(model, 0777) == 0 && mkdir(scratch_path("model/1_Pooling"), 0777) == 0);
    require(symlink(blob, scratch_path("model/config.json")) == 0);
    const char *pooling = scratch_file("model/1_Pooling/config.json", "{}", 2);
    assert_fails(output_check(blob, model, &err), &err, "config.json");
    assert_fails(output_check(pooling, model, &err), &err, "is one of the inputs");
    assert_ok(output_check(scratch_file("model/earlier.gguf", "GGUF", 4), model, &err), &err);

    assert_fails(output_check_folder(model, model, &err), &err, "holds the input");
    assert_fails(output_check_folder(model, pooling, &err), &err, "holds the input");
    assert_fails(output_check_folder(model, scratch_path("model/config.json"), &err), &err,
                 "holds the input");
    assert_ok(output_check_folder(model, blob, &err), &err);
    assert_ok(output_check_folder(scratch_path("model/1_Pooling"), model, &err), &err);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_input_is_known_under_any_name),
        cmocka_unit_test(a_folder_stands_for_its_model_files),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
