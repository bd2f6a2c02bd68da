#include "support.h"

#include "base/spelling.h"
#include "base/util.h"

static void sizes_are_read(void **state) {
    (void)state;
    const struct {
        const char *text;
        uint64_t bytes;
    } good[] = {{"0", 0},           {"1500", 1500},        {"7B", 7},           {"90M", 90000000},
                {"4.1k", 4100},     {"24gb", 24000000000}, {"1.5Gi", 3u << 29}, {".5KiB", 512},
                {"2TI", 2ull << 40}};
    const char *bad[] = {"",    "M",     ".",    "-1", " 1",  "1e3",     "0x10",
                         "inf", "1.2.3", "1,5G", "1i", "1Mx", "9999999T"};
    error err;
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_ok(parse_size(good[i].text, &bytes, &err), &err);
        assert_int_equal(bytes, good[i].bytes);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_fails(parse_size(bad[i], &bytes, &err), &err, "is not a size");
        assert_int_equal(err.kind, ERROR_USAGE);
    }
}

static void sizes_are_printed(void **state) {
    (void)state;
    char text[16];
    assert_string_equal(format_size(999, text), "999 B");
    assert_string_equal(format_size(1000, text), "1.0 kB");
    assert_string_equal(format_size(999960, text), "1.0 MB");
    assert_string_equal(format_size(807690000, text), "807.7 MB");
    assert_string_equal(format_size(UINT64_MAX, text), "18.4 EB");
}

static const char *suggest(const char *typed) {
    const char *names[] = {"run", "serve", "select", "convert", "-t"};
    suggestion state = {.typed = typed};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        suggestion_offer(&state, names[i]);
    return state.best ? state.best : "";
}

static void only_near_misses_are_suggested(void **state) {
    (void)state;
    assert_string_equal(suggest("rnu"), "run");
    assert_string_equal(suggest("RNU"), "run");
    assert_string_equal(suggest("server"), "serve");
    assert_string_equal(suggest("covnret"), "convert");
    assert_string_equal(suggest("-T"), "-t");
    assert_string_equal(suggest("-x"), "");
    assert_string_equal(suggest("download"), "");
    assert_string_equal(suggest("convertconvertconvertconvertconvertconvertconvertconvertconvertconvert"),
                        "");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_are_read),
        cmocka_unit_test(sizes_are_printed),
        cmocka_unit_test(only_near_misses_are_suggested),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
