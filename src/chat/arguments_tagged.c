/* Tagged arguments write strings without quotes, so only the schema can say whether 90210 is a string or a
 * number, and it may take a later argument to settle that. Each possible reading of the text is therefore
 * turned into JSON and followed through the tool's compiled schema, until the schema has ruled out all but
 * one or makes no difference between them. Usually that takes a few bytes.
 *
 * Of the readings that fit, the one that is closest to what the template writes is preferred: where it writes
 * None, the text `null` is a string. If both are as close, a value is preferred to the string that spells it.
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "chat/arguments.h"
#include "grammar/matcher.h"

enum {
    MAX_READINGS = 64,
};

typedef enum reading_place {
    AT_MEMBER,
    AT_VALUE,
    IN_STRING,
    IN_JSON,
    AT_VALUE_END,
    AT_MEMBER_END,
    AT_END,
} reading_place;

/* The reader's list has the preferred one first. */
typedef struct reading {
    reading_place place;
    size_t offset;      /* in the unread text */
    buffer json;        /* what has not been passed on yet */
    size_t checked;     /* bytes of `json` */
    piece rest;         /* of the schema, after those; PIECE_NOTHING once this reading is ruled out */
    size_t value_start; /* in `json`; valid while there is another reading */
    size_t departures;  /* the values that it reads from text that the template would not write for them */
    json_position position;
    bool has_members;
    bool announces_string; /* with typed values: what the current one's tag says */
} reading;

static void drop(argument_reader *reader, size_t index) {
    reading *items = reader->readings.items;
    buffer_free(&items[index].json);
    memmove(items + index, items + index + 1, (--reader->readings.count - index) * sizeof *items);
}

void arguments_free_readings(argument_reader *reader) {
    while (reader->readings.count)
        drop(reader, reader->readings.count - 1);
    free(reader->readings.items);
}

/* Puts a copy of a reading after it. The list has room for one more than MAX_READINGS. */
static void split(argument_reader *reader, reading *original) {
    reading *end = reader->readings.items + reader->readings.count++;
    memmove(original + 1, original, (size_t)(end - original) * sizeof *original);
    original[1].json = (buffer){0};
    buffer_append(&original[1].json, buffer_text(&original->json), original->json.size);
}

/* Each step below takes something from the text or changes the place, and is false if it must wait. */

static bool read_key(const call_syntax *syntax, reading *r, unread *in) {
    presence found = unread_take(in, &syntax->key);
    unread ahead = *in;
    /* A reply that is cut off within a tag leaves the object open. */
    if (found == ABSENT && (!in->last || unread_take(&ahead, &syntax->tail) == PRESENT)) {
        buffer_puts(&r->json, r->has_members ? "}" : "{}");
        r->place = AT_END;
        return true;
    }
    if (found != PRESENT)
        return false;
    const char *key = in->text;
    size_t size = unread_before(*in, &syntax->value);
    unread_skip(in, size);
    ahead = *in;
    if (unread_take(in, &syntax->value) != PRESENT)
        return false;
    r->announces_string = unread_take_text(&ahead, syntax->value.forms[0]) == PRESENT;
    buffer_putc(&r->json, r->has_members ? ',' : '{');
    json_write_string(&r->json, key, size, false);
    buffer_putc(&r->json, ':');
    r->has_members = true;
    r->place = AT_VALUE;
    return true;
}

/* Whether the text is JSON as `tojson` prints it. The version 1.10, the hash 4e12 and {"a":1} are not. */
static bool is_printed_json(const char *text, size_t size) {
    error ignored;
    json_t *value = json_parse(text, size, "", &ignored);
    buffer compact = {0}, printed = {0};
    if (value)
        json_write(&compact, value, 0);
    json_position position = {0};
    for (unread rest = {buffer_text(&compact), compact.size, true}; rest.size;) {
        bool spaced = !position.in_string && (rest.text[0] == ',' || rest.text[0] == ':');
        arguments_copy_json(&position, &rest, &printed);
        buffer_puts(&printed, spaced ? " " : "");
    }
    bool same = printed.size == size && memcmp(buffer_text(&printed), text, size) == 0;
    buffer_free(&compact);
    buffer_free(&printed);
    json_decref(value);
    return same;
}

/* `meant` is the word as JSON spells it. */
static bool is_printed_word(const argument_reader *reader, meta_string word, meta_string meant) {
    bool is_constant = isalpha((uint8_t)word.data[0]), is_pythons = word.data[0] != meant.data[0];
    return is_constant ? is_pythons == reader->plan->format->traits[1].python_constants
                       : is_printed_json(word.data, word.size);
}

/* A value that could be something other than a string is read both ways. */
static bool start_value(argument_reader *reader, reading *r, unread in) {
    meta_string word = {in.text, arguments_word_size(in)};
    bool is_json = in.text[0] == '{' || in.text[0] == '[';
    unread_skip(&in, word.size);
    presence is_word = word.size ? unread_take(&in, &reader->plan->calls->value_end) : ABSENT;
    if (is_word == UNDECIDED)
        return false;
    reading *string = r;
    bool typed = reader->plan->calls->typed_values;
    /* Only a schema can overrule a tag that announces a string. */
    if ((is_json || is_word == PRESENT) && (r->rest || !typed || !r->announces_string)) {
        split(reader, r);
        string = r + 1;
        if (typed)
            (r->announces_string ? r : string)->departures++;
        meta_string meant = arguments_json_word(word);
        r->value_start = r->json.size;
        buffer_append(&r->json, meant.data, meant.size);
        r->offset += word.size;
        r->departures += !is_json && !is_printed_word(reader, word, meant);
        r->place = is_json ? IN_JSON : AT_VALUE_END;
    }
    buffer_putc(&string->json, '"');
    string->place = IN_STRING;
    return true;
}

static bool read_string(const call_syntax *syntax, reading *r, unread *in) {
    presence found = unread_take(in, &syntax->value_end);
    if (found == ABSENT) {
        arguments_copy_character(in, &r->json);
    } else if (found == PRESENT) {
        buffer_putc(&r->json, '"');
        r->place = AT_MEMBER_END;
    }
    return found != UNDECIDED;
}

static void read_json(const argument_reader *reader, reading *r, unread *in) {
    arguments_copy_json(&r->position, in, &r->json);
    if (r->position.depth)
        return;
    r->place = AT_VALUE_END;
    if (reader->readings.count > 1 && !r->json.failed)
        r->departures += !is_printed_json(r->json.data + r->value_start, r->json.size - r->value_start);
}

static bool expect(const phrase *words, reading *r, unread *in, reading_place next) {
    presence found = unread_take(in, words);
    if (found == ABSENT)
        r->rest = PIECE_NOTHING;
    if (found != UNDECIDED)
        r->place = next;
    return found != UNDECIDED;
}

static bool step(argument_reader *reader, reading *r, unread in) {
    const call_syntax *syntax = reader->plan->calls;
    unread_skip(&in, r->offset);
    size_t size = in.size;
    bool moved = size > 0;
    if (!moved || r->place == AT_VALUE)
        return moved && start_value(reader, r, in);
    if (r->place == AT_MEMBER) {
        moved = read_key(syntax, r, &in);
    } else if (r->place == IN_STRING) {
        moved = read_string(syntax, r, &in);
    } else if (r->place == IN_JSON) {
        read_json(reader, r, &in);
    } else if (r->place == AT_VALUE_END) {
        moved = expect(&syntax->value_end, r, &in, AT_MEMBER_END);
    } else {
        moved = expect(&syntax->member_end, r, &in, AT_MEMBER);
    }
    r->offset += moved ? size - in.size : 0;
    return moved;
}

/* Follows the schema over what a reading has added. A plan without a grammar rules out every reading. */
static void check(argument_reader *reader, reading *r) {
    error ignored;
    reader->failed |= r->json.failed;
    if (!r->rest || r->checked == r->json.size)
        return;
    if (!reader->schemas)
        reader->schemas = matcher_create(reader->plan->rules, NULL, &ignored);
    reader->failed |=
        !reader->schemas || !matcher_advance_piece(reader->schemas, &r->rest, r->json.data + r->checked,
                                                   r->json.size - r->checked, &ignored);
    r->checked = r->json.size;
}

/* Whether the rest of the text can make no difference between a reading and one that is preferred to it. */
static bool is_redundant(const reading *items, size_t index) {
    const reading *r = &items[index];
    for (size_t i = 0; r->place == AT_VALUE && i < index; i++)
        if (items[i].place == AT_VALUE && items[i].offset == r->offset && items[i].rest == r->rest)
            return true;
    return false;
}

/* An insertion sort, which keeps equals in their order. */
static void sort_by_departures(reading *items, size_t count) {
    for (size_t i = 1; i < count; i++) {
        for (reading *r = items + i; r > items && r[-1].departures > r->departures; r--) {
            reading moved = *r;
            *r = r[-1];
            r[-1] = moved;
        }
    }
}

/* One reading always stays, so that text which no grammar constrained is still read. */
static void prune(argument_reader *reader) {
    reading *items = reader->readings.items;
    sort_by_departures(items, reader->readings.count);
    for (size_t i = 0; i < reader->readings.count; i++)
        check(reader, &items[i]);
    for (size_t i = 0; i < reader->readings.count && reader->readings.count > 1;) {
        if (!items[i].rest || is_redundant(items, i) || i == MAX_READINGS)
            drop(reader, i);
        else
            i++;
    }
}

/* Stepping the one that is furthest behind makes the outcome independent of how much text has arrived. */
static reading *furthest_behind(const argument_reader *reader) {
    reading *items = reader->readings.items, *found = items;
    for (reading *r = items; r < items + reader->readings.count; r++)
        if (r->place != AT_END && r->offset < found->offset)
            found = r;
    return found;
}

/* Keeps only this reading, and passes on what it has read. */
static void settle(argument_reader *reader, size_t index, unread *in, buffer *out) {
    while (reader->readings.count > index + 1)
        drop(reader, index + 1);
    while (reader->readings.count > 1)
        drop(reader, 0);
    reading *r = reader->readings.items;
    buffer_append(out, buffer_text(&r->json), r->json.size);
    buffer_truncate(&r->json, 0);
    unread_skip(in, r->offset);
    r->offset = r->checked = 0;
    reader->finished = r->place == AT_END;
}

void arguments_read_tagged(argument_reader *reader, unread *in, buffer *out) {
    if (!reader->readings.count) {
        reader->failed |= !array_reserve(&reader->readings, MAX_READINGS + 1) ||
                          !array_push(&reader->readings, (reading){.rest = reader->json_arguments});
    }
    if (reader->finished || reader->failed)
        return;
    const reading *items = reader->readings.items;
    while (items[0].place != AT_END && !reader->failed && step(reader, furthest_behind(reader), *in)) {
        prune(reader);
        if (reader->readings.count == 1)
            settle(reader, 0, in, out);
    }
    size_t ended = 0;
    while (ended < reader->readings.count && items[ended].place != AT_END)
        ended++;
    if (ended == 0 || in->last)
        settle(reader, ended < reader->readings.count ? ended : 0, in, out);
}
