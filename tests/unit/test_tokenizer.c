#include "support.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "tokenizer/keys.h"
#include "tokenizer/tokenizer.h"

/* Both test vocabularies: 256 bytes, then these. */
enum {
    BEGIN = 256,
    IM_END,
    THINK,
    PAD,
    SPACE,
    A,
    B,
    AA,
    AB,
    AAAA,
    SPACE_A,
    TWO_SPACES,
    SIZE,
};

static error err;

static void spell_byte(buffer *out, int byte, bool byte_level) {
    if (!byte_level)
        buffer_printf(out, "<0x%02X>", byte);
    else if (byte == ' ' || byte == 'a' || byte == 'b') /* these have the ids above */
        buffer_printf(out, "spare%d", byte);
    else if (byte < ' ')
        utf8_append(out, 0x100 + byte);
    else if (byte >= 0x7f && byte <= 0xa0)
        utf8_append(out, 0x121 + byte - 0x7f);
    else
        utf8_append(out, byte == 0xad ? 0x143 : byte);
}

static meta_string string_of(const char *text) {
    return (meta_string){text, strlen(text)};
}

/* `pre` is NULL for SentencePiece. */
static metadata make_metadata(const char *pre) {
    const char *rest[] = {"<s>", "<|im_end|>", "<think>", "[PAD]", pre ? "Ġ" : "▁",   "a",
                          "b",   "aa",         "ab",      "aaaa",  pre ? "Ġa" : "▁a", pre ? "ĠĠ" : "▁▁"};
    const meta_string merges[] = {string_of("a a"), string_of("a b"), string_of("aa aa"), string_of("Ġ a"),
                                  string_of("Ġ Ġ")};
    metadata meta = {0};
    meta_string tokens[SIZE];
    int32_t kinds[SIZE];
    float scores[SIZE];
    for (int id = 0; id < SIZE; id++) {
        buffer text = {0};
        if (id < BEGIN)
            spell_byte(&text, id, pre);
        else
            buffer_puts(&text, rest[id - BEGIN]);
        tokens[id] = (meta_string){arena_copy(&meta.mem, text.data, text.size), text.size};
        buffer_free(&text);
        kinds[id] = id < BEGIN && !pre ? TOKEN_BYTE : TOKEN_NORMAL;
        scores[id] = -(float)id;
    }
    kinds[BEGIN] = kinds[IM_END] = TOKEN_CONTROL;
    kinds[THINK] = TOKEN_USER_DEFINED;
    kinds[PAD] = TOKEN_UNUSED;
    meta_set_string(&meta, KEY_MODEL, pre ? MODEL_BYTE_LEVEL : MODEL_SENTENCEPIECE);
    meta_set_string(&meta, KEY_PRE, pre ? pre : "default");
    meta_set_array(&meta, KEY_TOKENS, META_STRING, tokens, SIZE);
    meta_set_array(&meta, KEY_KINDS, META_I32, kinds, SIZE);
    meta_set_array(&meta, KEY_SCORES, META_F32, scores, SIZE);
    meta_set_array(&meta, KEY_MERGES, META_STRING, merges, COUNT_OF(merges));
    meta_set_u32(&meta, KEY_BOS, BEGIN);
    meta_set_u32(&meta, KEY_EOS, UINT32_MAX);
    return meta;
}

/* Frees the metadata first, which shows that the tokenizer does not lean on it. */
static tokenizer *load(metadata meta) {
    tokenizer *tok = tokenizer_load(&meta, &err);
    meta_free(&meta);
    assert_ok(tok, &err);
    return tok;
}

static void check_ids(const tokenizer *tok, const char *text, encode_options options, const int32_t *ids,
                      size_t count) {
    token_list tokens = {0};
    assert_ok(tokenizer_encode(tok, text, strlen(text), options, &tokens, &err), &err);
    assert_int_equal(tokens.count, count);
    assert_memory_equal(tokens.items, ids, count * sizeof *ids);
    free(tokens.items);
}

#define assert_ids(tok, text, options, ...)                                                                  \
    check_ids(tok, text, options, (int32_t[]){__VA_ARGS__}, COUNT_OF(((int32_t[]){__VA_ARGS__})))

static const encode_options plain = {0}, special = {.add_special = true, .parse_special = true};

static void merges_go_by_rank_then_from_the_left(void **state) {
    (void)state;
    tokenizer *tok = load(make_metadata("gpt-2"));
    assert_ids(tok, "aaa", plain, AA, A);
    assert_ids(tok, "aab ab", plain, AA, B, SPACE, AB);
    assert_ids(tok, "aaaaaa a", plain, AAAA, AA, SPACE_A);
    tokenizer_free(tok);
    tok = load(make_metadata(NULL));
    assert_ids(tok, "aaaaa aé", plain, SPACE, AAAA, A, SPACE_A, 0xc3, 0xa9);
    assert_ids(tok, "a<|im_end|>a", special, BEGIN, SPACE_A, IM_END, SPACE_A);
    tokenizer_free(tok);
}

static void a_word_that_merging_misses_is_one_token_only_with_ignore_merges(void **state) {
    (void)state;
    for (int ignore = 0; ignore < 2; ignore++) {
        metadata meta = make_metadata(ignore ? "llama-bpe" : "dbrx");
        meta_set_array(&meta, KEY_MERGES, META_STRING, (meta_string[]){string_of("a a")}, 1);
        tokenizer *tok = load(meta);
        for (int pass = 0; pass < 2; pass++) /* the second one uses what the first has learnt */
            check_ids(tok, "aaaa", plain, ignore ? (int32_t[]){AAAA} : (int32_t[]){AA, AA}, ignore ? 1 : 2);
        tokenizer_free(tok);
    }
}

static void listed_merges_outrank_scores(void **state) {
    (void)state;
    const meta_string merges[] = {string_of("a b"), string_of("a a")};
    for (int ours = 0; ours < 2; ours++) {
        metadata meta = make_metadata(NULL);
        meta_set_string(&meta, KEY_MODEL, ours ? MODEL_SENTENCEPIECE : MODEL_RANKED_PIECES);
        meta_set_array(&meta, ours ? KEY_PIECE_MERGES : KEY_MERGES, META_STRING, merges, COUNT_OF(merges));
        meta_set_bool(&meta, KEY_ADD_SPACE, false);
        tokenizer *tok = load(meta);
        assert_ids(tok, "aab aaaa", plain, A, AB, SPACE, AA, AA);
        tokenizer_free(tok);
    }
}

static void bos_is_added_once(void **state) {
    (void)state;
    tokenizer *tok = load(make_metadata("llama-bpe"));
    assert_true(tokenizer_adds_bos(tok));
    assert_ids(tok, "", special, BEGIN);
    assert_ids(tok, "<s>a", special, BEGIN, A);
    assert_ids(tok, "a<s>", special, BEGIN, A, BEGIN);
    tokenizer_free(tok);
}

static void a_control_token_with_a_literal_byte_stays_text(void **state) {
    (void)state;
    tokenizer *tok = load(make_metadata("gpt-2"));
    const char text[] = "<s><think><s>";
    for (size_t at = 0; at < strlen(text); at++) {
        uint8_t literal[sizeof text] = {0};
        literal[at] = 1;
        encode_options options = {.parse_special = true, .literal = literal};
        if (at < 3)
            assert_ids(tok, text, options, '<', 's', '>', THINK, BEGIN);
        else if (at < 10)
            assert_ids(tok, text, options, BEGIN, THINK, BEGIN);
        else
            assert_ids(tok, text, options, BEGIN, THINK, '<', 's', '>');
    }
    assert_ids(tok, "<s><think>", plain, '<', 's', '>', THINK);
    tokenizer_free(tok);
}

static void retype(metadata *meta, int32_t id, int32_t kind) {
    int32_t kinds[SIZE];
    memcpy(kinds, meta_find(meta, KEY_KINDS)->values, sizeof kinds);
    kinds[id] = kind;
    meta_set_array(meta, KEY_KINDS, META_I32, kinds, SIZE);
}

static void merging_never_makes_a_control_token(void **state) {
    (void)state;
    for (int byte_level = 0; byte_level < 2; byte_level++) {
        metadata meta = make_metadata(byte_level ? "llama-bpe" : NULL);
        meta_set_bool(&meta, KEY_ADD_SPACE, false);
        retype(&meta, AB, TOKEN_CONTROL);
        tokenizer *tok = load(meta);
        assert_ids(tok, "ab", plain, A, B);
        tokenizer_free(tok);
    }
}

static void the_vocabulary_answers_for_any_id(void **state) {
    (void)state;
    metadata meta = make_metadata(NULL);
    retype(&meta, IM_END, TOKEN_NORMAL); /* as some converters leave it */
    tokenizer *tok = load(meta);
    assert_int_equal(tokenizer_size(tok), SIZE);
    assert_int_equal(tokenizer_eos(tok), TOKEN_NONE);
    assert_int_equal(tokenizer_kind(tok, IM_END), TOKEN_CONTROL);
    for (int32_t id = -2; id < SIZE + 2; id++) {
        assert_int_equal(tokenizer_is_end(tok, id), id == IM_END);
        assert_int_equal(tokenizer_bytes(tok, id).size == 0, id < 0 || id >= SIZE || id == PAD);
    }
    assert_string_equal(tokenizer_bytes(tok, SPACE_A).data, " a");
    assert_int_equal(tokenizer_find(tok, "a", 1), A);
    assert_int_equal(tokenizer_find(tok, "\n", 1), '\n');
    assert_int_equal(tokenizer_find(tok, "<think>", 7), THINK);
    assert_int_equal(tokenizer_find(tok, "[PAD]", 5), TOKEN_NONE);
    tokenizer_free(tok);
}

static void decoding_drops_only_the_first_space(void **state) {
    (void)state;
    tokenizer *tok = load(make_metadata(NULL));
    const int32_t ids[] = {BEGIN, SPACE_A, PAD, SPACE_A, THINK, 0xe2, 0x82};
    buffer out = {0};
    tokenizer_decode(tok, ids, COUNT_OF(ids), false, &out);
    tokenizer_decode(tok, ids, 2, true, &out);
    token_decoder_push(&(token_decoder){.tok = tok}, SPACE_A, &out);
    assert_string_equal(buffer_text(&out), "a a<think>\ufffd<s> a a");
    buffer_free(&out);
    tokenizer_free(tok);
}

static void random_text(buffer *text, uint64_t *seed) {
    static const char *const parts[] = {"a", "b", " ", "\n", "é", "€", "🙂", "7", "<think>", "<s>", "'s"};
    buffer_truncate(text, 0);
    for (uint64_t count = 1 + random_next(seed) % 40; count; count--) {
        uint64_t choice = random_next(seed) % (COUNT_OF(parts) + 3);
        if (choice < COUNT_OF(parts))
            buffer_puts(text, parts[choice]);
        else
            buffer_putc(text, (char)random_next(seed));
    }
}

/* Whether the tokens hold exactly the text's bytes, and stream as whole characters. */
static bool survives(const tokenizer *tok, const buffer *text) {
    token_list tokens = {0};
    buffer bytes = {0}, streamed = {0}, repaired = {0};
    token_decoder decoder = {.tok = tok};
    bool ok = tokenizer_encode(tok, text->data, text->size, plain, &tokens, NULL);
    for (size_t i = 0; i < tokens.count; i++) {
        meta_string piece = tokenizer_bytes(tok, tokens.items[i]);
        buffer_append(&bytes, piece.data, piece.size);
        size_t before = streamed.size;
        token_decoder_push(&decoder, tokens.items[i], &streamed);
        size_t added = streamed.size - before;
        ok = ok && utf8_valid_prefix(buffer_text(&streamed) + before, added) == added;
    }
    token_decoder_finish(&decoder, &streamed);
    utf8_append_repaired(&repaired, text->data, text->size, true);
    ok = ok && bytes.size == text->size && memcmp(buffer_text(&bytes), buffer_text(text), bytes.size) == 0 &&
         streamed.size == repaired.size &&
         memcmp(buffer_text(&streamed), buffer_text(&repaired), repaired.size) == 0;
    free(tokens.items);
    buffer_free(&bytes);
    buffer_free(&streamed);
    buffer_free(&repaired);
    return ok;
}

/* Returns the tokenizer if all went well. */
static void *round_trips(void *tok) {
    uint64_t seed = 1;
    buffer text = {0};
    bool ok = true;
    for (int i = 0; ok && i < 500; i++) {
        random_text(&text, &seed);
        ok = survives(tok, &text);
    }
    buffer_free(&text);
    return ok ? tok : NULL;
}

static tokenizer *load_unprefixed(const char *pre) {
    metadata meta = make_metadata(pre);
    meta_set_bool(&meta, KEY_ADD_SPACE, false);
    return load(meta);
}

static const char *const some_pre_tokenizers[] = {NULL, "smollm", "qwen2", "tekken", "deepseek-v3"};

static void any_bytes_survive_in_several_threads(void **state) {
    (void)state;
    for (size_t i = 0; i < COUNT_OF(some_pre_tokenizers); i++) {
        tokenizer *tok = load_unprefixed(some_pre_tokenizers[i]);
        pthread_t other;
        require(pthread_create(&other, NULL, round_trips, tok) == 0);
        void *here = round_trips(tok), *there;
        require(pthread_join(other, &there) == 0);
        assert_true(here && there);
        tokenizer_free(tok);
    }
}

/* Quadratic work would take hours here, and a pattern that needs stack would fail. */
static void a_megabyte_of_one_character_survives(void **state) {
    (void)state;
    static const char *const runs[] = {"A", " ", "\n", "7", "\xff"};
    for (size_t i = 0; i < COUNT_OF(some_pre_tokenizers); i++) {
        tokenizer *tok = load_unprefixed(some_pre_tokenizers[i]);
        for (size_t k = 0; k < COUNT_OF(runs); k++) {
            buffer text = {0};
            require(buffer_extend(&text, 1 << 20));
            memset(text.data, runs[k][0], text.size);
            text.data[text.size - 1] = 'b';
            token_list tokens = {0};
            assert_ok(tokenizer_encode(tok, text.data, text.size, special, &tokens, &err), &err);
            size_t size = 0;
            for (size_t at = tokenizer_adds_bos(tok); at < tokens.count; at++)
                size += tokenizer_bytes(tok, tokens.items[at]).size;
            assert_int_equal(size, text.size);
            free(tokens.items);
            buffer_free(&text);
        }
        tokenizer_free(tok);
    }
}

static void a_long_run_of_marks_is_put_in_order(void **state) {
    (void)state;
    metadata meta = make_metadata("qwen2");
    meta_set_bool(&meta, KEY_NFC, true);
    tokenizer *tok = load(meta);
    buffer text = {0}, expected = {0}, decoded = {0};
    enum {
        PAIRS = 100000
    };
    for (int i = 0; i < 2 * PAIRS; i++) {
        utf8_append(&text, i % 2 ? 0x323 : 0x301);
        utf8_append(&expected, i < PAIRS ? 0x323 : 0x301);
    }
    token_list tokens = {0};
    assert_ok(tokenizer_encode(tok, text.data, text.size, plain, &tokens, &err), &err);
    tokenizer_decode(tok, tokens.items, tokens.count, false, &decoded);
    assert_true(strcmp(buffer_text(&decoded), buffer_text(&expected)) == 0);
    free(tokens.items);
    buffer_free(&text);
    buffer_free(&expected);
    buffer_free(&decoded);
    tokenizer_free(tok);
}

static void assert_refused(metadata *meta, const char *words) {
    assert_fails(tokenizer_load(meta, &err), &err, words);
    meta_free(meta);
}

static void inconsistent_metadata_is_refused(void **state) {
    (void)state;
    static const struct {
        const char *pre, *key, *value, *words;
    } cases[] = {
        {"gpt-2", KEY_PRE, "gpt", "pre-tokenizer \"gpt\" is not supported"},
        {"gpt-2", KEY_PRE, "", "is not supported"},
        {"gpt-2", KEY_PRE, NULL, "pre-tokenizer is unknown"},
        {"gpt-2", KEY_MODEL, "rwkv", "model \"rwkv\" is not supported"},
        {"gpt-2", KEY_MODEL, NULL, "no tokenizer"},
        {"gpt-2", KEY_MODEL, MODEL_WORDPIECE, "unknown words"},
        {"gpt-2", KEY_MERGES, NULL, KEY_MERGES},
        {"gpt-2", KEY_TOKENS, "a", KEY_TOKENS},
        {"gpt-2", KEY_KINDS, "a", KEY_KINDS},
        {"gpt-2", KEY_MATCHING, "a", KEY_MATCHING},
        {NULL, KEY_SCORES, NULL, KEY_SCORES},
        {NULL, KEY_PREPEND_SCHEME, "last", KEY_PREPEND_SCHEME},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        metadata meta = make_metadata(cases[i].pre);
        if (cases[i].value)
            meta_set_string(&meta, cases[i].key, cases[i].value);
        else
            meta_remove(&meta, cases[i].key);
        assert_refused(&meta, cases[i].words);
    }
    metadata meta = make_metadata(NULL);
    meta_set_array(&meta, KEY_SCORES, META_F32, (float[]){0}, 1);
    assert_refused(&meta, "each of the 268 tokens");
    meta = make_metadata(NULL);
    retype(&meta, A, 7);
    assert_refused(&meta, "unknown type 7");
    meta = make_metadata(NULL);
    static const char huge[TOKEN_SIZE_LIMIT + 2];
    meta_remove(&meta, KEY_KINDS);
    meta_set_array(&meta, KEY_TOKENS, META_STRING, &(meta_string){huge, sizeof huge - 1}, 1);
    assert_refused(&meta, "longer than the limit");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(merges_go_by_rank_then_from_the_left),
        cmocka_unit_test(a_word_that_merging_misses_is_one_token_only_with_ignore_merges),
        cmocka_unit_test(listed_merges_outrank_scores),
        cmocka_unit_test(bos_is_added_once),
        cmocka_unit_test(a_control_token_with_a_literal_byte_stays_text),
        cmocka_unit_test(merging_never_makes_a_control_token),
        cmocka_unit_test(the_vocabulary_answers_for_any_id),
        cmocka_unit_test(decoding_drops_only_the_first_space),
        cmocka_unit_test(any_bytes_survive_in_several_threads),
        cmocka_unit_test(a_megabyte_of_one_character_survives),
        cmocka_unit_test(a_long_run_of_marks_is_put_in_order),
        cmocka_unit_test(inconsistent_metadata_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
