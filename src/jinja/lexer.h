/* Cuts a template into tokens, one at a time, and applies its white space control: trim_blocks and
 * lstrip_blocks are on, as in transformers. */
#pragma once

#include "base/arena.h"
#include "jinja/value.h"

typedef enum lexeme_kind {
    LEXEME_END,
    LEXEME_TEXT,
    LEXEME_NAME,
    LEXEME_LITERAL, /* a string or a number */
    LEXEME_SYMBOL,  /* an operator, a bracket, or one of {{ }} {% %} */
} lexeme_kind;

typedef struct lexeme {
    lexeme_kind kind;
    int line;
    value content;
} lexeme;

/* Set `mem` and the interpreter's `err` and `escape`, then call lexer_start(). */
typedef struct lexer {
    interpreter interp; /* for errors and the string functions */
    arena *mem;
    value source;
    size_t at;
    int line;
    char closer;  /* '}' inside {{ }}, '%' inside {% %}, 0 outside */
    int brackets; /* how many are open: }} inside a dict does not end the tag */
} lexer;

void lexer_start(lexer *lex, const char *source, size_t size);
lexeme lexer_next(lexer *lex);
