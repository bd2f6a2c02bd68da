/* grammar_driver [VOCABULARY.gguf] < CASES.jsonl
 * Answers each line with a line. A case has "schema" (with "lenient" and "in_order"), "gbnf" or "regex", and:
 *   "texts"   a list of texts; "accepted" says which are
 *   "tokens"  a list of token lists, each followed with a mask before every token, as in decoding;
 *             gives "accepted", and "mask_seconds" for each mask
 *   "walks"   a number of random texts to draw through the masks; "walks" has those that finished.
 *             Now and then a walk takes one of the "hints" whole, as chance would never spell a name.
 * "compile_seconds" includes making a matcher. A refusal gives only "error". */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "format/gguf.h"
#include "grammar/matcher.h"

enum {
    WALK_LIMIT = 800,
};

static error err;
static tokenizer *tok;
static token_trie *trie;
static uint64_t *mask;

static void check(bool ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

static grammar *compile(const json_t *job, buffer *dropped) {
    const json_t *gbnf = json_member(job, "gbnf"), *regex = json_member(job, "regex");
    if (gbnf)
        return grammar_from_gbnf(json_string_value(gbnf), json_string_length(gbnf), tok, &err);
    if (regex)
        return grammar_from_regex(json_string_value(regex), json_string_length(regex), &err);
    schema_options options = {.dropped = json_is_true(json_member(job, "lenient")) ? dropped : NULL,
                              .in_order = json_is_true(json_member(job, "in_order"))};
    return grammar_from_schema(json_object_get(job, "schema"), options, &err);
}

static matcher *start(grammar *rules) {
    matcher *m = matcher_create(rules, trie, &err);
    check(m);
    return m;
}

static bool accepts_text(grammar *rules, const json_t *text) {
    matcher *m = start(rules);
    bool fits = matcher_accept_bytes(m, json_string_value(text), json_string_length(text), NULL, &err);
    check(fits || err.kind == ERROR_FAILED);
    fits = fits && matcher_may_end(m);
    matcher_free(m);
    return fits;
}

static bool accepts_tokens(grammar *rules, const json_t *ids, json_t *seconds) {
    matcher *m = start(rules);
    bool fits = true;
    for (size_t i = 0; fits && i < json_array_size(ids); i++) {
        int32_t id = (int32_t)json_integer_value(json_array_get(ids, i));
        double began = system_seconds();
        check(matcher_fill_mask(m, mask, &err));
        fits = mask_allows(mask, id);
        check(!fits || matcher_accept_token(m, id, &err));
        json_array_append_new(seconds, json_real(system_seconds() - began));
    }
    fits = fits && matcher_may_end(m);
    matcher_free(m);
    return fits;
}

/* Half of the draws favour the bytes that close something, or most walks would never end. */
static int32_t sample_params(uint64_t *seed) {
    static const char closers[] = "\"\"}],:-.@";
    for (int tries = random_next(seed) % 2 ? 3 : 0; tries; tries--) {
        int32_t id = tokenizer_find(tok, &closers[random_next(seed) % (sizeof closers - 1)], 1);
        if (id != TOKEN_NONE && mask_allows(mask, id))
            return id;
    }
    uint64_t allowed = 0;
    for (size_t i = 0; i < token_trie_mask_words(trie); i++)
        allowed += (uint64_t)__builtin_popcountll(mask[i]);
    int skip = (int)(random_next(seed) % MAX(allowed, 1)), word = 0;
    while (skip >= __builtin_popcountll(mask[word]))
        skip -= __builtin_popcountll(mask[word++]);
    uint64_t bits = mask[word];
    while (skip--)
        bits &= bits - 1;
    return word * 64 + __builtin_ctzll(bits);
}

static void try_hint(matcher *m, const json_t *hints, uint64_t *seed, buffer *text) {
    for (size_t i = 0, count = json_array_size(hints), first = random_next(seed); i < count; i++) {
        const json_t *hint = json_array_get(hints, (first % count + i) % count);
        if (matcher_accept_bytes(m, json_string_value(hint), json_string_length(hint), NULL, NULL)) {
            buffer_append(text, json_string_value(hint), json_string_length(hint));
            return;
        }
    }
}

/* A dead end, or a mask that disagrees with accepting, stops the program. */
static void walk(grammar *rules, const json_t *hints, uint64_t seed, json_t *walks) {
    matcher *m = start(rules);
    buffer text = {0};
    for (int step = 0; step < WALK_LIMIT; step++) {
        if (random_next(&seed) % 2)
            try_hint(m, hints, &seed, &text);
        check(matcher_fill_mask(m, mask, &err));
        int32_t id = sample_params(&seed);
        check(matcher_accept_token(m, id, &err));
        if (tokenizer_is_end(tok, id)) {
            json_t *finished = json_stringn(buffer_text(&text), text.size);
            check(finished || fail(&err, "a walk is not valid UTF-8: %s", text.data));
            json_array_append_new(walks, finished);
            break;
        }
        buffer_append(&text, tokenizer_bytes(tok, id).data, tokenizer_bytes(tok, id).size);
    }
    buffer_free(&text);
    matcher_free(m);
}

static json_t *answer(const json_t *job) {
    buffer dropped = {0};
    double began = system_seconds();
    grammar *rules = compile(job, &dropped);
    if (!rules) {
        buffer_free(&dropped);
        return json_pack("{so sf}", "error", json_text(err.message, strlen(err.message)), "compile_seconds",
                         system_seconds() - began);
    }
    matcher_free(start(rules));
    double compiling = system_seconds() - began;
    json_t *accepted = json_array(), *seconds = json_array(), *walks = json_array(), *input;
    size_t i;
    json_array_foreach (json_member(job, "texts"), i, input)
        json_array_append_new(accepted, json_boolean(accepts_text(rules, input)));
    json_array_foreach (json_member(job, "tokens"), i, input)
        json_array_append_new(accepted, json_boolean(accepts_tokens(rules, input, seconds)));
    for (json_int_t seed = 0; seed < json_integer_value(json_member(job, "walks")); seed++)
        walk(rules, json_member(job, "hints"), mix64((uint64_t)seed), walks);
    json_t *result = json_pack("{sf so so so ss}", "compile_seconds", compiling, "accepted", accepted,
                               "mask_seconds", seconds, "walks", walks, "dropped", buffer_text(&dropped));
    buffer_free(&dropped);
    grammar_free(rules);
    return result;
}

static void open_vocabulary(const char *path) {
    gguf *file = gguf_open(path, &err);
    check(file && (tok = tokenizer_load(&file->meta, &err)) && (trie = token_trie_create(tok, &err)));
    gguf_close(file);
    mask = calloc(token_trie_mask_words(trie), sizeof *mask);
    check(mask || fail_memory(&err));
}

int main(int argc, char **argv) {
    if (argc > 1)
        open_vocabulary(argv[1]);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *job = json_parse(line, (size_t)size, "a case", &err);
        check(job);
        json_t *result = answer(job);
        buffer out = {0};
        json_write(&out, result, 0);
        puts(buffer_text(&out));
        fflush(stdout);
        buffer_free(&out);
        json_decref(result);
        json_decref(job);
    }
    free(line);
    free(mask);
    token_trie_free(trie);
    tokenizer_free(tok);
    return 0;
}
