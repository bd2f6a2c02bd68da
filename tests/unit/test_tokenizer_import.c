#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/keys.h"
#include "tokenizer/tokenizer.h"

static error err;

/* JSON is written with ' for ". */
static const char pipeline[] =
    "{'added_tokens': [{'id': 3, 'content': '<s>', 'special': true, 'rstrip': true},"
    "                  {'id': 4, 'content': '<stop>', 'special': true},"
    "                  {'id': 6, 'content': '<think>', 'normalized': true}],"
    " 'normalizer': {'type': 'NFC'},"
    " 'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'Digits', 'individual_digits': true},"
    "                   {'type': 'ByteLevel', 'add_prefix_space': false}]},"
    " 'post_processor': {'type': 'TemplateProcessing', 'special_tokens': {'<s>': {'ids': [3]}},"
    "                    'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {}}]},"
    " 'model': {'type': 'BPE', 'vocab': {'a': 0, 'b': 1, 'ab': 2}, 'merges': [['a', 'b']]}}";

/* Five pieces, then the trainer's and the normalizer's settings. */
static const char proto[] = "\x0a\x09\x0a\x05<unk>\x18\x02"
                            "\x0a\x07\x0a\x03<s>\x18\x03"
                            "\x0a\x08\x0a\x04</s>\x18\x03"
                            "\x0a\x0a\x0a\x03\xe2\x96\x81\x15\x00\x00\x80\xbf"
                            "\x0a\x08\x0a\x04\xe2\x96\x81x\x18\x04"
                            "\x12\x05\x18\x02\x98\x02\x01"
                            "\x1a\x02\x20\x00";

static void write_json(const char *name, const char *text) {
    buffer json = {0};
    for (; *text; text++)
        buffer_putc(&json, *text == '\'' ? '"' : *text);
    scratch_file(name, buffer_text(&json), json.size);
    buffer_free(&json);
}

static int empty_the_folder(void **state) {
    (void)state;
    static const char *const names[] = {"tokenizer.json",        "tokenizer.model", "tokenizer_config.json",
                                        "config.json",           "vocab.json",      "merges.txt",
                                        "generation_config.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        remove(scratch_path(names[i]));
    return 0;
}

static tokenizer *import(size_t vocab_size) {
    metadata meta = {0};
    err.message[0] = 0;
    tokenizer *tok =
        tokenizer_import(&meta, scratch_path("."), vocab_size, &err) ? tokenizer_load(&meta, &err) : NULL;
    meta_free(&meta);
    return tok;
}

/* The ids as digits. */
static void assert_encodes(const tokenizer *tok, const char *text, const char *digits) {
    token_list tokens = {0};
    encode_options options = {.add_special = true, .parse_special = true};
    assert_ok(tokenizer_encode(tok, text, strlen(text), options, &tokens, &err), &err);
    assert_int_equal(tokens.count, strlen(digits));
    for (size_t i = 0; i < tokens.count; i++)
        assert_int_equal(tokens.items[i], digits[i] - '0');
    free(tokens.items);
}

static void gaps_and_the_end_are_padded(void **state) {
    (void)state;
    write_json("tokenizer.json", pipeline);
    tokenizer *tok = import(9);
    assert_ok(tok, &err);
    assert_int_equal(tokenizer_size(tok), 9);
    for (int32_t id = 0; id < 9; id++)
        assert_int_equal(tokenizer_kind(tok, id) == TOKEN_UNUSED, id == 5 || id > 6);
    assert_encodes(tok, "aab<think><stop>", "30264");
    tokenizer_free(tok);
}

static void only_added_tokens_may_lie_past_the_model(void **state) {
    (void)state;
    write_json("tokenizer.json", pipeline);
    tokenizer *tok = import(3);
    assert_ok(tok, &err);
    assert_int_equal(tokenizer_size(tok), 3);
    assert_encodes(tok, "ab", "2");
    tokenizer_free(tok);
    assert_fails(import(2), &err, "has 7 tokens but the model only 2");
    assert_fails(import(SIZE_MAX), &err, "above the limit");
}

static void end_tokens_come_from_all_settings(void **state) {
    (void)state;
    write_json("tokenizer.json", pipeline);
    write_json("tokenizer_config.json", "{'eos_token': {'content': '<stop>'}, 'add_bos_token': false}");
    write_json("config.json", "{'text_config': {'eos_token_id': 1}}");
    write_json("generation_config.json", "{'eos_token_id': [4, 6, 99, -1, null]}");
    tokenizer *tok = import(0);
    assert_ok(tok, &err);
    assert_int_equal(tokenizer_eos(tok), 4);
    assert_true(tokenizer_adds_bos(tok)); /* tokenizer.json has the last word */
    for (int32_t id = 0; id < 7; id++)
        assert_int_equal(tokenizer_is_end(tok, id), id == 1 || id == 4 || id == 6);
    tokenizer_free(tok);
}

static void bare_lists_need_a_known_class(void **state) {
    (void)state;
    assert_fails(import(0), &err, "has no tokenizer.json");
    write_json("vocab.json", "{'a': 0, 'b': 1, 'ab': 2}");
    write_json("merges.txt", "\xef\xbb\xbf#version: 0.2\r\na b \r\n\r\n");
    assert_fails(import(0), &err, "names no tokenizer_class");
    write_json("tokenizer_config.json", "{'tokenizer_class': 'Qwen2TokenizerFast'}");
    tokenizer *tok = import(0);
    assert_ok(tok, &err);
    assert_encodes(tok, "abb", "21");
    tokenizer_free(tok);
    write_json("merges.txt", "a b\nb a\n");
    assert_fails(import(0), &err, "merges.txt: merge 2 does not join");
    write_json("merges.txt", "#version: 0.2\n");
    assert_fails(import(0), &err, "merges.txt: there are no merges");
    write_json("vocab.json", "{'a': 99999999999}");
    assert_fails(import(0), &err, "vocab.json: token 99999999999 needs an id");
}

static void a_cut_sentencepiece_model_is_refused(void **state) {
    (void)state;
    for (size_t size = 0; size < sizeof proto - 1; size++) {
        scratch_file("tokenizer.model", proto, size);
        assert_fails(import(0), &err, "tokenizer.model: not a SentencePiece model");
    }
    write_json("tokenizer.model", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n");
    assert_fails(import(0), &err, "LFS");
    scratch_file("tokenizer.model", proto, sizeof proto - 1);
    tokenizer *tok = import(0);
    assert_ok(tok, &err);
    assert_encodes(tok, "? x</s>", "13042");
    tokenizer_free(tok);
}

/* Each damaged file is refused with a message, or gives a tokenizer whose ids are in range. */
static void try_damaged(const char *name, const char *original, size_t size, const char *replacements) {
    uint64_t seed = 7;
    for (int round = 0; round < 300; round++) {
        char text[sizeof pipeline];
        memcpy(text, original, size + 1);
        size_t at = random_next(&seed) % size;
        if (replacements) {
            text[at] = replacements[random_next(&seed) % strlen(replacements)];
            write_json(name, text);
        } else {
            text[at] = (char)random_next(&seed);
            scratch_file(name, text, size);
        }
        tokenizer *tok = import(0);
        token_list tokens = {0};
        assert_true(tok ? tokenizer_encode(tok, "ab x<s> \xff", 9, (encode_options){.add_special = true},
                                           &tokens, &err)
                        : err.message[0]);
        for (size_t i = 0; i < tokens.count; i++)
            assert_in_range(tokens.items[i], 0, tokenizer_size(tok) - 1);
        free(tokens.items);
        tokenizer_free(tok);
    }
}

static void damaged_files_do_no_harm(void **state) {
    (void)state;
    try_damaged("tokenizer.model", proto, sizeof proto - 1, NULL);
    try_damaged("tokenizer.json", pipeline, sizeof pipeline - 1, "a -09");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(gaps_and_the_end_are_padded, empty_the_folder),
        cmocka_unit_test_setup(only_added_tokens_may_lie_past_the_model, empty_the_folder),
        cmocka_unit_test_setup(end_tokens_come_from_all_settings, empty_the_folder),
        cmocka_unit_test_setup(bare_lists_need_a_known_class, empty_the_folder),
        cmocka_unit_test_setup(a_cut_sentencepiece_model_is_refused, empty_the_folder),
        cmocka_unit_test_setup(damaged_files_do_no_harm, empty_the_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
