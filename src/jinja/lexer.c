#include "jinja/lexer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "jinja/str.h"

/* Moves what is in the scratch buffer to the arena, followed by a NUL. */
static value keep_scratch(lexer *lex) {
    buffer *scratch = &lex->interp.scratch;
    value s = {.kind = VALUE_STRING, .count = scratch->size};
    s.text = scratch->failed ? NULL : arena_copy(lex->mem, scratch->data, scratch->size);
    if (!s.text)
        interpreter_fail_memory(&lex->interp);
    buffer_truncate(scratch, 0);
    return s;
}

void lexer_start(lexer *lex, const char *source, size_t size) {
    size_t valid = utf8_valid_prefix(source, size);
    if (valid < size)
        interpreter_fail(&lex->interp, "byte %zu is not UTF-8; save the template as UTF-8", valid);
    for (size_t i = 0; i < size; i++)
        if (source[i] != '\r' || i + 1 == size || source[i + 1] != '\n')
            buffer_putc(&lex->interp.scratch, source[i] == '\r' ? '\n' : source[i]);
    if (size && (source[size - 1] == '\n' || source[size - 1] == '\r'))
        buffer_truncate(&lex->interp.scratch, lex->interp.scratch.size - 1);
    lex->source = keep_scratch(lex);
    lex->line = 1;
}

static void move_to(lexer *lex, size_t at) {
    for (; lex->at < at; lex->at++)
        lex->line += lex->source.text[lex->at] == '\n';
}

static bool has_at(const lexer *lex, size_t at, const char *word) {
    return strncmp(lex->source.text + at, word, strlen(word)) == 0;
}

static size_t skip_spaces(const lexer *lex, size_t at) {
    while (at < lex->source.count && str_is_space(str_code(lex->source, at)))
        at = str_next(lex->source, at);
    return at;
}

static size_t skip_sign(const lexer *lex, size_t at) {
    return at + (lex->source.text[at] == '-' || lex->source.text[at] == '+');
}

/* If a tag ends at `at` with `closer` and a brace, gives where the text after it begins; otherwise 0. */
static size_t match_tag_end(const lexer *lex, size_t at, char closer) {
    const char *text = lex->source.text;
    size_t end = skip_sign(lex, at);
    if (text[end] != closer || text[end + 1] != '}' || (closer == '}' && text[at] == '+'))
        return 0;
    if (text[at] == '-')
        return skip_spaces(lex, end + 2);
    return end + 2 + (text[at] == closer && closer != '}' && text[end + 2] == '\n');
}

/* The same for a whole tag that holds just this word. */
static size_t match_tag(const lexer *lex, size_t at, const char *word) {
    if (!has_at(lex, at, "{%"))
        return 0;
    at = skip_spaces(lex, skip_sign(lex, at + 2));
    return has_at(lex, at, word) ? match_tag_end(lex, skip_spaces(lex, at + strlen(word)), '%') : 0;
}

/* Takes the text up to a tag or the end, less the white space that the tag removes. */
static value take_text(lexer *lex, size_t tag) {
    const char *text = lex->source.text;
    size_t start = lex->at, end = tag;
    move_to(lex, tag);
    if (tag == lex->source.count || text[tag + 2] == '+' || (text[tag + 1] == '{' && text[tag + 2] != '-'))
        return str_slice(lex->source, start, tag);
    bool all = text[tag + 2] == '-';
    while (end > start && (all || text[end - 1] != '\n') &&
           str_is_space(str_code(lex->source, str_previous(lex->source, end))))
        end = str_previous(lex->source, end);
    return str_slice(lex->source, start, all || !end || text[end - 1] == '\n' ? end : tag);
}

static void skip_comment(lexer *lex) {
    for (size_t at = skip_sign(lex, lex->at + 2); at < lex->source.count; at++) {
        size_t end = match_tag_end(lex, at, '#');
        if (end) {
            move_to(lex, end);
            return;
        }
    }
    interpreter_fail(&lex->interp, "a comment is never closed with #}");
}

static value take_raw(lexer *lex, size_t start) {
    /* trim_blocks does not apply to {% raw %}, so the line end that was skipped after it is taken back. */
    move_to(lex, start - (has_at(lex, start - 3, "%}\n") && lex->source.text[start - 4] != '-'));
    for (size_t at = lex->at; at < lex->source.count; at++) {
        size_t end = match_tag(lex, at, "endraw");
        if (end) {
            value text = take_text(lex, at);
            move_to(lex, end);
            return text;
        }
    }
    interpreter_fail(&lex->interp, "raw is never closed with endraw");
}

static bool opens_tag(const lexer *lex, size_t at) {
    return has_at(lex, at, "{{") || has_at(lex, at, "{%") || has_at(lex, at, "{#");
}

static lexeme_kind read_outside(lexer *lex, value *content) {
    size_t tag = lex->at;
    while (tag < lex->source.count && !opens_tag(lex, tag))
        tag++;
    size_t raw = match_tag(lex, tag, "raw");
    *content = value_literal("");
    if (tag > lex->at) {
        *content = take_text(lex, tag);
    } else if (tag == lex->source.count) {
        return LEXEME_END;
    } else if (has_at(lex, tag, "{#")) {
        skip_comment(lex);
    } else if (raw) {
        *content = take_raw(lex, raw);
    } else {
        lex->closer = has_at(lex, tag, "{{") ? '}' : '%';
        *content = str_slice(lex->source, tag, tag + 2);
        move_to(lex, skip_sign(lex, tag + 2));
        return LEXEME_SYMBOL;
    }
    return LEXEME_TEXT;
}

static int digit_value(char c) {
    return isdigit((uint8_t)c) ? c - '0' : isxdigit((uint8_t)c) ? tolower(c) - 'a' + 10 : 16;
}

/* Decodes the escape whose backslash comes before `at`, and returns its end. */
static size_t read_escape(lexer *lex, size_t at) {
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *text = lex->source.text, *simple = memchr(letters, text[at], sizeof letters - 1);
    int wanted = text[at] == 'x' ? 2 : text[at] == 'u' ? 4 : text[at] == 'U' ? 8 : 0;
    if (simple || text[at] == '\n') {
        buffer_append(&lex->interp.scratch, simple ? meanings + (simple - letters) : "", simple != NULL);
        return at + 1;
    }
    if (!wanted && digit_value(text[at]) >= 8) {
        buffer_putc(&lex->interp.scratch, '\\');
        return at;
    }
    int base = wanted ? 16 : 8, digits = 0;
    int64_t code = 0;
    for (at += wanted > 0; digits < (wanted ? wanted : 3) && digit_value(text[at]) < base; digits++)
        code = code * base + digit_value(text[at++]);
    if (digits < wanted || code > 0x10ffff)
        interpreter_fail(&lex->interp, "a string holds a malformed escape");
    utf8_append(&lex->interp.scratch, code >= 0xd800 && code < 0xe000 ? UTF8_REPLACEMENT : (int32_t)code);
    return at;
}

static value read_string(lexer *lex) {
    const char *text = lex->source.text;
    size_t at = lex->at + 1;
    while (text[at] != text[lex->at]) {
        if (at == lex->source.count)
            interpreter_fail(&lex->interp, "a string is never closed");
        if (text[at] == '\\')
            at = read_escape(lex, at + 1);
        else
            buffer_putc(&lex->interp.scratch, text[at++]);
    }
    move_to(lex, at + 1);
    return keep_scratch(lex);
}

/* Copies `prefix` bytes and the digits after them to the scratch buffer; nothing if no digit follows. */
static bool read_digits(lexer *lex, size_t prefix, int base) {
    const char *text = lex->source.text;
    if (digit_value(text[lex->at + prefix]) >= base)
        return false;
    buffer_append(&lex->interp.scratch, text + lex->at, prefix);
    for (lex->at += prefix; digit_value(text[lex->at + (text[lex->at] == '_')]) < base; lex->at++)
        buffer_append(&lex->interp.scratch, text + lex->at, text[lex->at] != '_');
    return true;
}

static value read_number(lexer *lex) {
    const char *text = lex->source.text;
    /* In rows.0.1, the 0.1 is two subscripts and not a float. */
    bool is_index = text[lex->at - 1] == '.', is_real = false;
    int mark = text[lex->at] == '0' ? tolower((uint8_t)text[lex->at + 1]) : 0;
    int base = mark == 'x' ? 16 : mark == 'o' ? 8 : mark == 'b' ? 2 : 10;
    if (!read_digits(lex, base == 10 ? 0 : 2, base))
        interpreter_fail(&lex->interp, "a number has no digits");
    if (base == 10 && !is_index) {
        is_real = text[lex->at] == '.' && read_digits(lex, 1, 10);
        if (tolower((uint8_t)text[lex->at]) == 'e' &&
            read_digits(lex, skip_sign(lex, lex->at + 1) - lex->at, 10))
            is_real = true;
    }
    const char *digits = keep_scratch(lex).text;
    if (is_real)
        return value_real(strtod(digits, NULL));
    errno = 0;
    int64_t integer = strtoll(base == 10 ? digits : digits + 2, NULL, base);
    if (errno)
        interpreter_fail(&lex->interp, "an integer does not fit 64 bits");
    return value_int(integer);
}

static bool is_name_part(int32_t code) {
    return code < 0x80 ? isalnum(code) || code == '_' : !str_is_space(code);
}

static value read_name(lexer *lex) {
    size_t start = lex->at;
    while (lex->at < lex->source.count && is_name_part(str_code(lex->source, lex->at)))
        lex->at = str_next(lex->source, lex->at);
    return str_slice(lex->source, start, lex->at);
}

static value read_symbol(lexer *lex) {
    size_t start = lex->at;
    char c = lex->source.text[start];
    if (!c || !strchr("+-*/%~[](){}=!<>.:|,", c))
        interpreter_fail(&lex->interp, "unexpected character '%c'", isgraph((uint8_t)c) ? c : '?');
    char after = lex->source.text[start + 1];
    lex->at += 1 + ((strchr("*/", c) && after == c) || (strchr("=!<>", c) && after == '='));
    lex->brackets += strchr("([{", c) ? 1 : strchr(")]}", c) ? -1 : 0;
    return str_slice(lex->source, start, lex->at);
}

static lexeme_kind read_inside(lexer *lex, value *content) {
    char c = lex->source.text[lex->at];
    size_t end = lex->brackets ? 0 : match_tag_end(lex, lex->at, lex->closer);
    *content = value_literal("");
    if (lex->at == lex->source.count)
        return LEXEME_END;
    if (end) {
        *content = value_literal(lex->closer == '}' ? "}}" : "%}");
        lex->closer = 0;
        move_to(lex, end);
        return LEXEME_SYMBOL;
    }
    if (c == '"' || c == '\'' || isdigit((uint8_t)c)) {
        *content = isdigit((uint8_t)c) ? read_number(lex) : read_string(lex);
        return LEXEME_LITERAL;
    }
    bool is_name = is_name_part(str_code(lex->source, lex->at));
    *content = is_name ? read_name(lex) : read_symbol(lex);
    return is_name ? LEXEME_NAME : LEXEME_SYMBOL;
}

lexeme lexer_next(lexer *lex) {
    lexeme next;
    do {
        if (lex->closer)
            move_to(lex, skip_spaces(lex, lex->at));
        next.line = lex->interp.line = lex->line;
        next.kind = lex->closer ? read_inside(lex, &next.content) : read_outside(lex, &next.content);
    } while (next.kind == LEXEME_TEXT && !next.content.count);
    return next;
}
