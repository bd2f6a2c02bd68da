/* Masks against trying every token, along random walks. */
#include "support.h"

#include <string.h>

#include "base/util.h"
#include "grammar/matcher.h"
#include "tokenizer/keys.h"

/* The tokens below these are bytes, and those after them are made of `fragments`. */
enum {
    END = 256,
    CONTROL,
    THINK,
    UNUSED,
    LONG_PLAIN,
    SIZE = 700,
    WORDS = CEIL_DIV(SIZE, 64),
};

static const char *const fragments[] = {
    "a",  "b",  "ab",  "\"", "\"",  "\":",  ",",    " ",        "\n",       "{",
    "}",  "[",  "]",   "\\", "\\u", "1",    "0",    "7.",       "-",        "e",
    "00", "d8", "</p", ">",  "é",   "\xc3", "\xa9", "\xf0\x9f", "\x98\x80", "\xe2\x80\xa8",
};

static error err;
static tokenizer *tok;
static token_trie *trie;

static int make_vocabulary(void **state) {
    (void)state;
    static const char *const named[] = {"</s>", "<|tool|>", "<think>", "[PAD]",
                                        "abababababababababababababababababab"};
    metadata meta = {0};
    meta_string tokens[SIZE];
    int32_t kinds[SIZE];
    uint64_t seed = 1;
    for (int id = 0; id < SIZE; id++) {
        const char *text = id < END           ? arena_printf(&meta.mem, "<0x%02X>", id)
                           : id <= LONG_PLAIN ? named[id - END]
                                              : "";
        for (uint64_t parts = id > LONG_PLAIN ? 1 + random_next(&seed) % 4 : 0; parts; parts--)
            text = arena_printf(&meta.mem, "%s%s", text, fragments[random_next(&seed) % COUNT_OF(fragments)]);
        tokens[id] = (meta_string){text, strlen(text)};
        kinds[id] = id < END ? TOKEN_BYTE : TOKEN_NORMAL;
    }
    kinds[END] = kinds[CONTROL] = TOKEN_CONTROL;
    kinds[THINK] = TOKEN_USER_DEFINED;
    kinds[UNUSED] = TOKEN_UNUSED;
    meta_set_string(&meta, KEY_MODEL, MODEL_SENTENCEPIECE);
    meta_set_array(&meta, KEY_TOKENS, META_STRING, tokens, SIZE);
    meta_set_array(&meta, KEY_KINDS, META_I32, kinds, SIZE);
    meta_set_array(&meta, KEY_SCORES, META_F32, (float[SIZE]){0}, SIZE);
    meta_set_u32(&meta, KEY_EOS, END);
    tok = tokenizer_load(&meta, &err);
    meta_free(&meta);
    assert_ok(tok && (trie = token_trie_create(tok, &err)), &err);
    return 0;
}

static int free_vocabulary(void **state) {
    (void)state;
    token_trie_free(trie);
    tokenizer_free(tok);
    return 0;
}

/* No grammar allows the byte 0xff, so a token followed by it is tried without being accepted. */
static bool fits(matcher *m, int32_t id) {
    if (id == END || id == CONTROL || id == UNUSED)
        return id == END && matcher_may_end(m);
    char text[64];
    meta_string bytes = tokenizer_bytes(tok, id);
    memcpy(text, bytes.data, bytes.size);
    text[bytes.size] = (char)0xff;
    size_t fitting;
    assert_false(matcher_accept_bytes(m, text, bytes.size + 1, &fitting, NULL));
    return fitting == bytes.size;
}

static int32_t sample_params(const uint64_t *mask, uint64_t *seed) {
    for (int tries = 0;; tries++) {
        int32_t id = (int32_t)(random_next(seed) % SIZE);
        if (mask_allows(mask, id) && (id >= END || tries > 20))
            return id;
    }
}

static void check_walks(grammar *rules) {
    assert_ok(rules, &err);
    for (uint64_t walk = 0; walk < 12; walk++) {
        uint64_t seed = mix64(walk), mask[WORDS];
        matcher *m = matcher_create(rules, trie, &err);
        assert_ok(m, &err);
        for (int32_t id = 0, step = 0; id != END && step < 40; step++) {
            assert_ok(matcher_fill_mask(m, mask, &err), &err);
            bool more = false;
            for (id = 0; id < SIZE; id++) {
                if (mask_allows(mask, id) != fits(m, id))
                    fail_msg("walk %d, step %d: the mask is wrong about token %d", (int)walk, step, id);
                more |= id != END && mask_allows(mask, id);
            }
            assert_int_equal(matcher_must_end(m), !more);
            id = sample_params(mask, &seed);
            assert_ok(matcher_accept_token(m, id, &err), &err);
        }
        matcher_free(m);
    }
    grammar_free(rules);
}

static void schema_masks_equal_brute_force(void **state) {
    (void)state;
    static const char *const schemas[] = {
        "{\"type\": \"string\", \"pattern\": \"^.{0,7}$\", \"minLength\": 2}",
        "{\"type\": \"string\", \"pattern\": \"^([^ ]+ ){0,2}[^ ]+$\"}",
        "{}",
        "{\"type\": \"array\", \"items\": {\"type\": \"string\", \"minLength\": 2, \"maxLength\": 5}}",
        "{\"type\": \"string\", \"pattern\": \"b$\", \"maxLength\": 50}",
        "{\"type\": \"string\", \"pattern\": \"^(é|a.)*$\", \"minLength\": 3, \"maxLength\": 6}",
        ("{\"type\": \"array\", \"items\": {\"type\": \"number\", \"minimum\": -7.1, \"exclusiveMaximum\": "
         "100}}"),
        ("{\"type\": \"object\", \"properties\": {\"a\": {\"enum\": [\"é\", \"😀\"]}, \"ab\": {\"$ref\": "
         "\"#\"}},"
         "\"patternProperties\": {\"^b\": {\"type\": \"integer\"}}, \"maxProperties\": 3}"),
        "{\"type\": \"object\", \"oneOf\": [{\"required\": [\"a\"]}, {\"required\": [\"b\"]}]}",
    };
    for (size_t i = 0; i < COUNT_OF(schemas); i++) {
        json_t *schema = json_parse(schemas[i], strlen(schemas[i]), "the schema", &err);
        check_walks(grammar_from_schema(schema, (schema_options){0}, &err));
        json_decref(schema);
    }
}

static void other_masks_equal_brute_force(void **state) {
    (void)state;
    static const char *const grammars[] = {
        "root ::= (\"\\\"\" char{0,3} \"\\\"\" [ ,]?)+\nchar ::= [^\"\\\\] | \"\\\\\" [\"u]",
        "root ::= .{0,3} \"ab\" [^\\n]* \"\\n\" root?",
        "root ::= ([^\"] | \"ab\"){0,2} \"\\\"\"",
        "root ::= \"[\" root* \"]\" | [a-z0-9]+ | [^a] root \"a\"",
    };
    for (size_t i = 0; i < COUNT_OF(grammars); i++)
        check_walks(grammar_from_gbnf(grammars[i], strlen(grammars[i]), NULL, &err));
    check_walks(grammar_from_regex("(\\d+\\.|[^\\d]{2})*é", strlen("(\\d+\\.|[^\\d]{2})*é"), &err));
    grammar_builder *b = grammar_begin();
    check_walks(grammar_finish(b,
                               PIECE_SEQUENCE(b, piece_text_without(b, &(meta_string){"</p>", 4}, 1, false),
                                              piece_literal(b, "</p>1")),
                               &err));
}

static void tokens_can_be_named(void **state) {
    (void)state;
    const char *text = "root ::= <think> !<[97-98,257]>* <|tool|> \"a\"";
    grammar *rules = grammar_from_gbnf(text, strlen(text), tok, &err);
    assert_ok(rules, &err);
    matcher *m = matcher_create(rules, trie, &err);
    grammar_free(rules);
    uint64_t mask[WORDS];
    assert_ok(m && matcher_fill_mask(m, mask, &err), &err);
    for (int32_t id = 0; id < SIZE; id++)
        assert_int_equal(mask_allows(mask, id), id == THINK);
    assert_ok(matcher_accept_token(m, THINK, &err) && matcher_fill_mask(m, mask, &err), &err);
    for (int32_t id = 0; id < SIZE; id++)
        assert_int_equal(mask_allows(mask, id), id != 'a' && id != 'b' && id != END && id != UNUSED);
    const int32_t refused[] = {'a', END, UNUSED, -1, SIZE};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_fails(matcher_accept_token(m, refused[i], &err), &err, "does not allow token");
    assert_true(matcher_accept_token(m, 'c', &err) && matcher_accept_token(m, CONTROL, &err));
    assert_true(matcher_accept_token(m, 'a', &err) && matcher_must_end(m));
    matcher_free(m);

    grammar_builder *b = grammar_begin();
    rules = grammar_finish(b, piece_repeat(b, piece_token(b, CONTROL), 0, 1), &err);
    assert_ok(rules && (m = matcher_create(rules, trie, &err)), &err);
    assert_true(matcher_may_end(m) && !matcher_must_end(m));
    assert_true(matcher_accept_token(m, END, &err) && matcher_must_end(m));
    matcher_free(m);
    grammar_free(rules);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(schema_masks_equal_brute_force),
        cmocka_unit_test(other_masks_equal_brute_force),
        cmocka_unit_test(tokens_can_be_named),
    };
    return cmocka_run_group_tests(tests, make_vocabulary, free_vocabulary);
}
