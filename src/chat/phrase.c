#include "chat/phrase.h"

#include <ctype.h>
#include <string.h>

char symbol_of(const symbol_table *symbols, int32_t token) {
    for (int i = 0; i < symbols->count; i++)
        if (symbols->tokens[i] == token)
            return (char)(FIRST_SYMBOL + i);
    return 0;
}

/* If the text starts with a control token's name, returns its symbol and sets *length. */
static char leading_symbol(const char *text, const tokenizer *tok, symbol_table *symbols, size_t *length) {
    size_t size = strlen(text);
    int32_t token = TOKEN_NONE;
    while (size && tokenizer_kind(tok, token = tokenizer_find(tok, text, size)) != TOKEN_CONTROL)
        size--;
    if (!size)
        return 0;
    if (!symbol_of(symbols, token)) {
        if (symbols->count == MAX_SYMBOLS)
            return 0;
        symbols->tokens[symbols->count++] = token;
    }
    *length = size;
    return symbol_of(symbols, token);
}

bool phrase_resolve(phrase *words, const tokenizer *tok, symbol_table *symbols, arena *mem) {
    for (int i = 0; i < PHRASE_FORMS && words->forms[i]; i++) {
        const char *from = words->forms[i];
        char *to = ARENA_NEW(mem, char, strlen(from) + 1);
        if (!to)
            return false;
        words->forms[i] = to;
        for (size_t length; *from; from += length) {
            length = 1;
            *to = leading_symbol(from, tok, symbols, &length);
            if (!*to)
                *to = *from;
            to++;
        }
    }
    return true;
}

static presence starts_with(unread in, const char *form, bool wildcards) {
    for (size_t i = 0; form[i]; i++) {
        if (i == in.size)
            return in.last ? ABSENT : UNDECIDED;
        if (wildcards && form[i] == PHRASE_WILDCARD ? !isalnum((uint8_t)in.text[i]) : form[i] != in.text[i])
            return ABSENT;
    }
    return PRESENT;
}

presence unread_take(unread *in, const phrase *words) {
    presence result = phrase_is_set(words) ? ABSENT : PRESENT;
    size_t longest = 0;
    for (int i = 0; i < PHRASE_FORMS && words->forms[i]; i++) {
        presence found = starts_with(*in, words->forms[i], true);
        if (found == UNDECIDED)
            return UNDECIDED;
        if (found == PRESENT && strlen(words->forms[i]) >= longest) {
            result = PRESENT;
            longest = strlen(words->forms[i]);
        }
    }
    unread_skip(in, longest);
    return result;
}

presence unread_take_text(unread *in, const char *text) {
    presence found = starts_with(*in, text, false);
    if (found == PRESENT)
        unread_skip(in, strlen(text));
    return found;
}

size_t unread_before(unread in, const phrase *words) {
    size_t size = in.size;
    for (unread rest = in; in.size && unread_take(&rest, words) == ABSENT; rest = in)
        unread_skip(&in, 1);
    return size - in.size;
}
