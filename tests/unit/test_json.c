#include "support.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/util.h"

static void assert_rewritten(const char *text, const char *expected) {
    error err;
    json_t *value = json_parse(text, strlen(text), "text", &err);
    assert_ok(value, &err);
    buffer out = {0};
    json_write(&out, value, 0);
    assert_string_equal(out.data, expected);
    buffer_free(&out);
    json_decref(value);
}

static void accepts_what_jansson_refuses(void **state) {
    (void)state;
    assert_rewritten("[1000000000000000019884624838656, 9223372036854775807, -9223372036854775809]",
                     "[1000000000000000019884624838656,9223372036854775807,-9223372036854775809]");
    assert_rewritten("{\"a\\u0000b\" : [\"\\u0000\", {\"\\u0000\": 1}]}",
                     JSON_KEYS_HOLD_NUL ? "{\"a\\u0000b\":[\"\\u0000\",{\"\\u0000\":1}]}"
                                        : "{\"a\ufdd0\ufdefb\":[\"\\u0000\",{\"\ufdd0\ufdef\":1}]}");
    assert_rewritten("\"\\ud83d \\ude00 \\ud83d\\ude00 \\\\ud83d\"",
                     "\"\ufffd \ufffd \U0001F600 \\\\ud83d\"");
}

static void integers_of_any_size_stay_exact(void **state) {
    (void)state;
    const char *mixed = "{\"a\":[12345678901234567891,\"12345678901234567891\",1.2345678901234567e+19,0.0]}";
    assert_rewritten(mixed, mixed);
    error err;
    json_t *kept = json_parse("18446744073709551615", 20, "text", &err);
    /* So many come and go that the table of digits is swept, and addresses are used again. */
    buffer text = {0};
    for (int i = 0; i < 500; i++) {
        buffer_printf(&text, "%d", 1 + i * 7 % 9);
        assert_rewritten(text.data, text.data);
        assert_rewritten("1e+30", "1e+30");
    }
    buffer_free(&text);
    assert_string_equal(json_big_digits(kept), "18446744073709551615");
    require(json_number_value(kept) == 0x1p64);
    json_decref(kept);
    const char *invalid[] = {"{12345678901234567891: 1}", "012345678901234567891", "-012345678901234567891"};
    for (size_t i = 0; i < COUNT_OF(invalid); i++)
        assert_fails(json_parse(invalid[i], strlen(invalid[i]), "text", &err), &err, "not valid JSON");
}

static void python_words_are_for_files_only(void **state) {
    (void)state;
    const char text[] = "\xef\xbb\xbf{\"a\": NaN,\r\n\"b\": -Infinity, \"c\": \"NaN\"}";
    error err;
    assert_fails(json_parse(text + 3, strlen(text + 3), "body", &err), &err,
                 "body: not valid JSON at line 1");
    json_t *value = json_read_object(scratch_file("config.json", text, strlen(text)), &err);
    assert_ok(value, &err);
    assert_string_equal(json_member_string(value, "a"), "NaN");
    assert_true(json_real_value(json_member(value, "b")) == -DBL_MAX);
    assert_string_equal(json_member_string(value, "c"), "NaN");
    json_decref(value);
}

static void nesting_is_limited(void **state) {
    (void)state;
    char text[JSON_DEPTH_LIMIT + 1];
    memset(text, '[', sizeof text);
    error err;
    assert_fails(json_parse(text, sizeof text, "body", &err), &err, "nested");
}

static void reals_print_as_in_python(void **state) {
    (void)state;
    assert_rewritten("[0.1, 1.0, -0.0, 1e15, 1e16, 0.0001, 0.00001, 123.456, 5e-324]",
                     "[0.1,1.0,-0.0,1000000000000000.0,1e+16,0.0001,1e-05,123.456,5e-324]");
    uint64_t seed = 1;
    for (int i = 0; i < 2000; i++) {
        double value = ldexp((double)(random_next(&seed) >> 11), (int)(random_next(&seed) % 200) - 150);
        buffer out = {0};
        json_write_real(&out, value);
        assert_true(strtod(out.data, NULL) == value);
        buffer_free(&out);
    }
}

static void every_cut_of_a_document_is_an_error(void **state) {
    (void)state;
    const char text[] = "{\"k\\u0000\": [\"\\ud83d\\ude00\\\\\", 12345678901234567890123, -1.5e3]}";
    for (size_t size = 1; size < strlen(text); size++) {
        char *exact = malloc(size); /* no terminator, so that the sanitizer sees any read past the end */
        require(exact);
        memcpy(exact, text, size);
        error err;
        assert_fails(json_parse(exact, size, "cut", &err), &err, "not valid JSON");
        free(exact);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(accepts_what_jansson_refuses),
        cmocka_unit_test(integers_of_any_size_stay_exact),
        cmocka_unit_test(python_words_are_for_files_only),
        cmocka_unit_test(nesting_is_limited),
        cmocka_unit_test(reals_print_as_in_python),
        cmocka_unit_test(every_cut_of_a_document_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
