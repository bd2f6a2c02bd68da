/* Compiles what a reply must look like: a JSON Schema, a GBNF grammar, a regex, or pieces of those put
 * together. matcher.h follows a sequence through the result.
 *
 * Every input is untrusted: time and memory are bounded, and bad input is ERROR_USAGE with the place named.
 * A grammar has no dead ends: whatever it allows so far can be finished. */
#pragma once

#include "base/json.h"
#include "tokenizer/tokenizer.h"

/* Never changes once built, so any number of threads and matchers may share it. */
typedef struct grammar grammar;

/* A part of a grammar that is being composed; see grammar_begin(). It belongs to its builder, and may be used
 * in any number of places. */
typedef uint32_t piece;

/* Text that is written as it is, without escapes, between two pieces. */
typedef struct raw_text {
    piece open, close;
    piece allowed; /* what can stand between them; it must come from piece_regex() or piece_text_without() */
} raw_text;

/* How values are spelled where that is not JSON. Besides JSON's constants, None, True and False are allowed,
 * and there is no whitespace. */
typedef struct notation {
    raw_text key, string;
    char key_end; /* the first byte of key.close, or 0 if that is a token */
    /* If 0, arrays and objects have JSON's brackets and commas, and a key may also be a string and a colon.
     * Otherwise the outermost object is just its members, each followed by this, and the arrays and objects
     * within it are JSON. */
    piece member_end;
} notation;

/* A zeroed one is strict: a keyword that can't be enforced is refused by name and path. */
typedef struct schema_options {
    /* Not NULL means lenient: the rest is enforced, and each keyword left out is appended here as a line,
     * "uniqueItems at #/properties/tags". A schema that nothing satisfies is still refused. */
    buffer *dropped;
    bool in_order; /* properties must come in the schema's order, as OpenAI's do; otherwise in any order */
    bool only_objects;        /* of the values that the schema allows */
    const notation *notation; /* NULL for JSON; it needs `only_objects` */
    piece *as_json;           /* with a notation that has `member_end`: gets the same values as JSON */
} schema_options;

/* One JSON value, with no whitespace before or after. */
grammar *grammar_from_schema(const json_t *schema, schema_options options, error *err);
grammar *grammar_from_any_object(error *err);
/* llama.cpp's dialect, starting at the rule `root`. `tok` resolves tokens named as <think>; it may be NULL.
 */
grammar *grammar_from_gbnf(const char *text, size_t size, const tokenizer *tok, error *err);
/* ECMAScript syntax. The whole text must match. */
grammar *grammar_from_regex(const char *pattern, size_t size, error *err);
/* Matchers keep their grammar alive, so this may be called as soon as they exist. Takes NULL. */
void grammar_free(grammar *rules);
/* Its memory. Takes NULL. */
size_t grammar_bytes(const grammar *rules);

/* Composing. A builder remembers its first failure and ignores later calls, so check once, at
 * grammar_finish(). Nothing that is passed in needs to outlast the call.
 *
 *     grammar_builder *b = grammar_begin();
 *     piece call = PIECE_SEQUENCE(b, piece_literal(b, "<tool_call>{\"name\": \"f\", \"arguments\": "),
 *                                 piece_schema(b, parameters, options), piece_literal(b, "}</tool_call>"));
 *     grammar *calls = grammar_finish(b, piece_repeat(b, call, 1, PIECE_UNBOUNDED), err); */
typedef struct grammar_builder grammar_builder;

#define PIECE_UNBOUNDED UINT32_MAX
#define PIECE_NOTHING 0 /* the piece that matches no text */

/* NULL if memory ran out, which every call below takes as a failed builder. */
grammar_builder *grammar_begin(void);
/* Frees the builder, whatever the result. */
grammar *grammar_finish(grammar_builder *builder, piece root, error *err);

/* Text, in whatever tokens spell it. User-defined tokens such as <tool_call> are text; control tokens are
 * not. */
piece piece_literal(grammar_builder *builder, const char *text);
/* Exactly this token: the only way to allow a control token. */
piece piece_token(grammar_builder *builder, int32_t id);
piece piece_regex(grammar_builder *builder, const char *pattern, size_t size);
/* Any UTF-8 text, the empty one too, that contains none of the parts or, with `at_start`, begins with none.
 * It sorts the parts, which must not be empty. */
piece piece_text_without(grammar_builder *builder, meta_string *parts, size_t count, bool at_start);
piece piece_gbnf(grammar_builder *builder, const char *text, size_t size, const tokenizer *tok);
piece piece_any_object(grammar_builder *builder);
piece piece_schema(grammar_builder *builder, const json_t *schema, schema_options options);
/* The same, but a refusal goes to *err and leaves the builder usable: the caller can say which tool it was,
 * or fall back on a simpler schema. */
bool piece_try_schema(grammar_builder *builder, const json_t *schema, schema_options options, piece *out,
                      error *err);

piece piece_sequence(grammar_builder *builder, const piece *parts, size_t count);
piece piece_choice(grammar_builder *builder, const piece *parts, size_t count);
piece piece_repeat(grammar_builder *builder, piece part, uint32_t min, uint32_t max);
/* Replaces *whole with what may follow `text` in it. False, with *whole as it was, if it can't begin so. */
bool piece_skip_text(grammar_builder *builder, piece *whole, meta_string text);

#define PIECE_LIST(...) (const piece[]){__VA_ARGS__}, sizeof((const piece[]){__VA_ARGS__}) / sizeof(piece)
#define PIECE_SEQUENCE(builder, ...) piece_sequence(builder, PIECE_LIST(__VA_ARGS__))
#define PIECE_CHOICE(builder, ...) piece_choice(builder, PIECE_LIST(__VA_ARGS__))
