#include "chat/arguments.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "grammar/matcher.h"

enum {
    WORD_LIMIT = 96, /* more than the grammar allows a number */
};

static bool is_one_of(char c, const char *set) {
    return c && strchr(set, c);
}

void arguments_copy_json(json_position *position, unread *in, buffer *out) {
    char c = in->text[0];
    unread_skip(in, 1);
    if (is_symbol(c))
        return;
    buffer_putc(out, c);
    if (position->escaped)
        position->escaped = false;
    else if (c == '"')
        position->in_string = !position->in_string;
    else if (position->in_string)
        position->escaped = c == '\\';
    else if (c == '{' || c == '[')
        position->depth++;
    else if ((c == '}' || c == ']') && position->depth)
        position->depth--;
}

void arguments_copy_character(unread *in, buffer *out) {
    int32_t code;
    size_t start = out->size, size = utf8_decode(in->text, in->size, &code);
    json_write_string(out, in->text, size, false);
    unread_skip(in, size);
    if (out->failed)
        return;
    memmove(out->data + start, out->data + start + 1, out->size - start - 2);
    buffer_truncate(out, out->size - 2);
}

size_t arguments_word_size(unread in) {
    size_t size = 0;
    while (size < MIN(in.size, (size_t)WORD_LIMIT) &&
           (isalnum((uint8_t)in.text[size]) || is_one_of(in.text[size], "+-.")))
        size++;
    return size;
}

meta_string arguments_json_word(meta_string word) {
    static const char *const constants[][2] = {{"None", "null"}, {"True", "true"}, {"False", "false"}};
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (word.size == strlen(constants[i][0]) && memcmp(word.data, constants[i][0], word.size) == 0)
            return (meta_string){constants[i][1], strlen(constants[i][1])};
    return word;
}

/* Each step below takes something from the text, and is false if it must wait for more. */

static bool step_json(argument_reader *reader, unread *in, buffer *out) {
    arguments_copy_json(&reader->json, in, out);
    reader->finished = reader->json.depth == 0;
    return true;
}

/* A key may contain colons. It ends at the last one before its value opens, or ends in a comma or bracket. */
static bool read_bare_key(const phrase *quote, unread *in, buffer *out) {
    const char *colon = NULL;
    for (unread rest = *in; rest.size; unread_skip(&rest, 1)) {
        unread ahead = rest;
        presence found = colon ? unread_take(&ahead, quote) : ABSENT;
        if (found == UNDECIDED)
            return false;
        if (colon && (found == PRESENT || is_one_of(rest.text[0], ",{}[]"))) {
            json_write_string(out, in->text, (size_t)(colon - in->text), false);
            unread_skip(in, (size_t)(colon - in->text));
            return true;
        }
        colon = rest.text[0] == ':' ? rest.text : colon;
    }
    return false;
}

static void read_punctuation(argument_reader *reader, unread *in, buffer *out) {
    buffer *brackets = &reader->brackets;
    char c = in->text[0];
    unread_skip(in, 1);
    if (is_one_of(c, "{[]},:"))
        buffer_putc(out, c);
    if (c == '{' || c == '[')
        buffer_putc(brackets, c);
    else if ((c == '}' || c == ']') && brackets->size)
        buffer_truncate(brackets, brackets->size - 1);
    reader->failed |= brackets->failed;
    reader->finished = !brackets->size;
    reader->at_key = (c == '{' || c == ',') && brackets->size && brackets->data[brackets->size - 1] == '{';
}

static bool step_bare(argument_reader *reader, unread *in, buffer *out) {
    const phrase *quote = &reader->plan->calls->quote;
    presence found = unread_take(in, quote);
    size_t word = arguments_word_size(*in);
    if (found == UNDECIDED)
        return false;
    if (found == PRESENT) {
        buffer_putc(out, '"');
        reader->in_quotes = !reader->in_quotes;
        reader->at_key = false;
    } else if (reader->in_quotes) {
        arguments_copy_character(in, out);
    } else if (reader->at_key && in->text[0] != '}') {
        reader->at_key = !read_bare_key(quote, in, out);
        return !reader->at_key;
    } else if (!word) {
        read_punctuation(reader, in, out);
    } else if (word < in->size) {
        meta_string meant = arguments_json_word((meta_string){in->text, word});
        buffer_append(out, meant.data, meant.size);
        unread_skip(in, word);
    } else {
        return false;
    }
    return true;
}

void arguments_begin(argument_reader *reader, const reply_plan *plan, size_t tool) {
    arguments_free_readings(reader);
    buffer_free(&reader->brackets);
    *reader = (argument_reader){.plan = plan,
                                .schemas = reader->schemas,
                                .json_arguments = plan->json_arguments ? plan->json_arguments[tool] : 0};
}

void arguments_read(argument_reader *reader, unread *in, buffer *out) {
    const call_syntax *syntax = reader->plan->calls;
    if (phrase_is_set(&syntax->key)) {
        arguments_read_tagged(reader, in, out);
        return;
    }
    for (bool moved = true; moved && in->size && !reader->finished;)
        moved = phrase_is_set(&syntax->quote) ? step_bare(reader, in, out) : step_json(reader, in, out);
}

void arguments_free(argument_reader *reader) {
    arguments_free_readings(reader);
    buffer_free(&reader->brackets);
    matcher_free(reader->schemas);
}
