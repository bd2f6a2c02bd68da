#include "chat/arguments.h"

#include <string.h>

#include "base/util.h"
#include "chat/value_types.h"

#define PUNCTUATION "{}[],:\" \t\r\n"

static bool is_punctuation(char c) {
    return memchr(PUNCTUATION, c, sizeof PUNCTUATION - 1);
}

static void append_escaped(buffer *out, const char *text, size_t size) {
    size_t start = out->size;
    json_write_string(out, text, size, false);
    if (out->failed)
        return;
    memmove(out->data + start, out->data + start + 1, out->size - start - 2);
    buffer_truncate(out, out->size - 2);
}

/* Copies one byte of JSON, and keeps track of strings and brackets. */
static void copy_json(argument_reader *reader, unread *in, buffer *out) {
    char c = in->text[0];
    unread_skip(in, 1);
    if (is_symbol(c))
        return;
    buffer_putc(out, c);
    if (reader->escaped)
        reader->escaped = false;
    else if (c == '"')
        reader->in_string = !reader->in_string;
    else if (reader->in_string)
        reader->escaped = c == '\\';
    else if (c == '{' || c == '[')
        reader->depth++;
    else if ((c == '}' || c == ']') && reader->depth)
        reader->depth--;
}

/* Each step below takes something from the text or changes the place, and is false if it must wait. */

static bool read_bare_string(argument_reader *reader, unread *in, const phrase *end, buffer *out) {
    size_t size = unread_before(*in, end);
    append_escaped(out, in->text, size);
    unread_skip(in, size);
    if (unread_take(in, end) != PRESENT)
        return false;
    buffer_putc(out, '"');
    reader->place = AFTER_VALUE;
    return true;
}

/* A word is a key if a colon follows it, and otherwise a number or a constant. */
static bool read_bare_word(unread *in, buffer *out) {
    size_t size = 0;
    while (size < in->size && !is_punctuation(in->text[size]))
        size++;
    if (size == in->size)
        return false;
    if (in->text[size] == ':')
        json_write_string(out, in->text, size, false);
    else
        buffer_append(out, in->text, size);
    unread_skip(in, size);
    return true;
}

static bool step_object(argument_reader *reader, unread *in, buffer *out) {
    const phrase *quote = &reader->syntax->quote;
    if (reader->place == IN_BARE_STRING)
        return read_bare_string(reader, in, quote, out);
    if (phrase_is_set(quote) && !reader->in_string && !is_punctuation(in->text[0])) {
        presence found = unread_take(in, quote);
        if (found != PRESENT)
            return found == ABSENT && read_bare_word(in, out);
        buffer_putc(out, '"');
        reader->place = IN_BARE_STRING;
        return true;
    }
    copy_json(reader, in, out);
    reader->finished = reader->depth == 0;
    return true;
}

static bool read_key(argument_reader *reader, unread *in, buffer *out) {
    unread rest = *in;
    presence found = unread_take(&rest, &reader->syntax->key);
    if (found == ABSENT && !in->last) {
        buffer_puts(out, out->size ? "}" : "{}");
        reader->finished = true;
    }
    if (found != PRESENT)
        return false;
    const char *key = rest.text;
    size_t size = unread_before(rest, &reader->syntax->value);
    unread_skip(&rest, size);
    if (unread_take(&rest, &reader->syntax->value) != PRESENT)
        return false;
    *in = rest;
    buffer_putc(out, out->size ? ',' : '{');
    json_write_string(out, key, size, false);
    buffer_putc(out, ':');
    const json_t *schema = json_object_getn(json_member(reader->schema, "properties"), key, size);
    reader->types =
        value_types(schema ? schema : json_member(reader->schema, "additionalProperties"), reader->schema);
    reader->place = AT_VALUE;
    return true;
}

/* A value that is a constant, in JSON's spelling or in Python's. */
static presence read_constant(argument_reader *reader, unread *in, buffer *out) {
    static const struct {
        const char *written, *meant;
        unsigned type;
    } constants[] = {
        {"null", "null", TYPE_NULL}, {"True", "true", TYPE_BOOLEAN}, {"False", "false", TYPE_BOOLEAN}};
    for (size_t i = 0; i < COUNT_OF(constants); i++) {
        unread rest = *in;
        presence found =
            reader->types & constants[i].type ? unread_take_text(&rest, constants[i].written) : ABSENT;
        if (found == PRESENT)
            found = unread_take(&rest, &reader->syntax->value_end);
        if (found == PRESENT) {
            buffer_puts(out, constants[i].meant);
            *in = rest;
        }
        if (found != ABSENT)
            return found;
    }
    return ABSENT;
}

static bool start_value(argument_reader *reader, unread *in, buffer *out) {
    presence found = read_constant(reader, in, out);
    if (found == PRESENT) {
        reader->place = AFTER_VALUE;
    } else if (found == ABSENT) {
        reader->place = types_are_text(reader->types) ? IN_BARE_STRING : IN_VALUE;
        buffer_puts(out, reader->place == IN_BARE_STRING ? "\"" : "");
    }
    return found != UNDECIDED;
}

static bool read_json_value(argument_reader *reader, unread *in, buffer *out) {
    presence found = reader->in_string ? ABSENT : unread_take(in, &reader->syntax->value_end);
    if (found == ABSENT)
        copy_json(reader, in, out);
    else if (found == PRESENT)
        reader->place = AFTER_VALUE;
    return found != UNDECIDED;
}

static bool step_tagged(argument_reader *reader, unread *in, buffer *out) {
    switch (reader->place) {
    case AT_MEMBER:
        return read_key(reader, in, out);
    case AT_VALUE:
        return start_value(reader, in, out);
    case IN_VALUE:
        return read_json_value(reader, in, out);
    case IN_BARE_STRING:
        return read_bare_string(reader, in, &reader->syntax->value_end, out);
    case AFTER_VALUE:
        break;
    }
    if (unread_take(in, &reader->syntax->member_end) == UNDECIDED)
        return false;
    reader->place = AT_MEMBER;
    return true;
}

void arguments_read(argument_reader *reader, unread *in, buffer *out) {
    bool tagged = phrase_is_set(&reader->syntax->key), moved = true;
    while (moved && in->size && !reader->finished)
        moved = tagged ? step_tagged(reader, in, out) : step_object(reader, in, out);
}
