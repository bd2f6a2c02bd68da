/* A JSON Schema, strict, lenient and in a notation; other input is both GBNF and a regex. A random walk then
 * follows the masks. */
#include "fuzz.h"

#include "grammar/matcher.h"

enum {
    STEPS = 24,
};

static int32_t pick(const uint64_t *mask, uint64_t *random) {
    size_t size = tokenizer_size(fixture_tokenizer());
    int32_t chosen = TOKEN_NONE;
    for (size_t id = 0, seen = 0; id < size; id++)
        if (mask_allows(mask, (int32_t)id) && random_next(random) % ++seen == 0)
            chosen = (int32_t)id;
    return chosen;
}

static void walk(grammar *rules, uint64_t random) {
    static token_trie *trie;
    if (!trie)
        trie = token_trie_create(fixture_tokenizer(), &failure);
    check(trie);
    if (!explained(rules))
        return;
    uint64_t *mask = ARENA_NEW(&input_memory, uint64_t, token_trie_mask_words(trie));
    matcher *m = matcher_create(rules, trie, &failure);
    bool ok = explained(m);
    for (int i = 0;
         ok && i < STEPS && !matcher_must_end(m) && explained(matcher_fill_mask(m, mask, &failure)); i++) {
        ok = matcher_accept_token(m, pick(mask, &random), &failure);
        check(ok || failure.kind == ERROR_USAGE); /* what the mask allows, only a limit may refuse */
    }
    matcher_free(m);
    grammar_free(rules);
}

static grammar *in_notation(const json_t *schema, buffer *dropped, bool tagged) {
    grammar_builder *b = grammar_begin();
    piece mark = piece_literal(b, "|"), as_json;
    raw_text text = {mark, mark, piece_text_without(b, &(meta_string){"|", 1}, 1, false)};
    notation spelling = {text, text, '|', tagged ? mark : PIECE_NOTHING};
    schema_options options = {dropped, .only_objects = true, .notation = &spelling, .as_json = &as_json};
    return grammar_finish(b, piece_schema(b, schema, options), &failure);
}

void fuzz_grammar(const uint8_t *data, size_t size, json_t *json) {
    uint64_t seed = fnv1a(FNV1A_START, data, size);
    if (json) {
        buffer dropped = {0};
        schema_options lenient = {&dropped, .in_order = true};
        walk(grammar_from_schema(json, (schema_options){0}, &failure), seed);
        walk(grammar_from_schema(json, lenient, &failure), seed);
        walk(in_notation(json, &dropped, seed % 2), seed);
        buffer_free(&dropped);
    } else {
        walk(grammar_from_gbnf((const char *)data, size, fixture_tokenizer(), &failure), seed);
        walk(grammar_from_regex((const char *)data, size, &failure), seed);
    }
}
