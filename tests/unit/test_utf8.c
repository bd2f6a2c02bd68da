#include "support.h"

#include <string.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "base/util.h"

#define BAD "\ufffd"

/* The results are those of Python's bytes.decode(errors="replace"). */
static const char *const repairs[][2] = {
    {"a\u00e9\u20ac\U0001F600", "a\u00e9\u20ac\U0001F600"},
    {"\x80\xbf", BAD BAD},
    {"\xc0\xaf", BAD BAD},
    {"\xe0\x9f\xbf", BAD BAD BAD},
    {"\xf0\x8f\xbf\xbf", BAD BAD BAD BAD},
    {"\xed\xa0\x80", BAD BAD BAD},
    {"\xf4\x90\x80\x80", BAD BAD BAD BAD},
    {"\xf5\xff", BAD BAD},
    {"x\xf1\x80\x80\xe1\x80\xc2y\x80z", "x" BAD BAD BAD "y" BAD "z"},
    {"x\xf0\x9f\x98", "x" BAD},
};

static void every_character_is_written_as_utf8proc_does_and_read_back(void **state) {
    (void)state;
    buffer text = {0};
    for (int32_t code = 0; code <= 0x110000; code++) {
        int32_t expected = utf8proc_codepoint_valid(code) ? code : UTF8_REPLACEMENT, decoded;
        uint8_t bytes[4];
        size_t size = (size_t)utf8proc_encode_char(expected, bytes);
        buffer_truncate(&text, 0);
        utf8_append(&text, code);
        require(text.size == size && memcmp(text.data, bytes, size) == 0);
        require(utf8_decode(text.data, size, &decoded) == size && decoded == expected);
        require(size == 1 ||
                (utf8_decode(text.data, size - 1, &decoded) == size - 1 && decoded == UTF8_INCOMPLETE));
    }
    buffer_free(&text);
}

static void bad_bytes_are_replaced_the_same_wherever_the_text_is_cut(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(repairs); i++) {
        const char *text = repairs[i][0];
        for (size_t size = strlen(text), cut = 0; cut <= size; cut++) {
            buffer out = {0};
            size_t used = utf8_append_repaired(&out, text, cut, false);
            assert_int_equal(utf8_valid_prefix(out.data, out.size), out.size);
            assert_int_equal(utf8_append_repaired(&out, text + used, size - used, true), size - used);
            assert_string_equal(buffer_text(&out), repairs[i][1]);
            buffer_free(&out);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_character_is_written_as_utf8proc_does_and_read_back),
        cmocka_unit_test(bad_bytes_are_replaced_the_same_wherever_the_text_is_cut),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
