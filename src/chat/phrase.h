/* The fixed texts that a model writes around its thinking and its calls, and finding them in a stream.
 *
 * A control token is written as a symbol: one of the bytes that UTF-8 never uses. So it can be matched like
 * any character, and its name spelled in ordinary tokens is just text. */
#pragma once

#include "base/arena.h"
#include "tokenizer/tokenizer.h"

enum {
    PHRASE_FORMS = 4,
    FIRST_SYMBOL = 0xf5,
    MAX_SYMBOLS = 0x100 - FIRST_SYMBOL,
    PHRASE_WILDCARD = '#', /* any letter or digit */
};

/* A marker with its alternative spellings, the usual one first. A zeroed one is the empty text. */
typedef struct phrase {
    const char *forms[PHRASE_FORMS];
} phrase;

typedef struct symbol_table {
    int32_t tokens[MAX_SYMBOLS];
    int count;
} symbol_table;

/* The text that has arrived and has not been parsed yet. */
typedef struct unread {
    const char *text;
    size_t size;
    bool last; /* nothing more will come */
} unread;

typedef enum presence {
    ABSENT,
    UNDECIDED, /* it depends on text that is still to come */
    PRESENT,
} presence;

static inline bool is_symbol(char c) {
    return (uint8_t)c >= FIRST_SYMBOL;
}

static inline bool phrase_is_set(const phrase *words) {
    return words->forms[0] != NULL;
}

static inline void unread_skip(unread *in, size_t size) {
    in->text += size;
    in->size -= size;
}

/* Turns the names of control tokens into symbols. False if memory ran out. */
bool phrase_resolve(phrase *words, const tokenizer *tok, symbol_table *symbols, arena *mem);
/* The symbol for a token, or 0. */
char symbol_of(const symbol_table *symbols, int32_t token);

static inline int32_t symbol_token(const symbol_table *symbols, char symbol) {
    return symbols->tokens[(uint8_t)symbol - FIRST_SYMBOL];
}

/* These two move past what they name if the text starts with it. Of several forms, the longest wins. */
presence unread_take(unread *in, const phrase *words);
presence unread_take_text(unread *in, const char *text);
/* The number of bytes before the first place where the phrase is, or may yet be. */
size_t unread_before(unread in, const phrase *words);
