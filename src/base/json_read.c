#include "base/json.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/file.h"

/* Jansson refuses a NUL in a key, so it is parsed as these two noncharacters and put back afterwards. */
#define NUL_STAND_IN "\xef\xb7\x90\xef\xb7\xaf"

enum {
    MOST_FILE_VALUES = 16000000, /* one can take over 200 bytes in Jansson; a large tokenizer has 2 million */
};

/* What Jansson allocates, with the allocator's overhead, for each of these marks. */
enum {
    OBJECT_BYTES = 224,
    ARRAY_BYTES = 128,
    STRING_BYTES = 80,
    NUMBER_BYTES = 32,
    BIG_INTEGER_BYTES = 400,
    ITEM_BYTES = 16,
    KEY_BYTES = 48,
};

/* Rewrites a text into one that Jansson accepts. Line numbers stay as they were. */
typedef struct rewriter {
    const char *text;
    size_t size, at;
    size_t copied; /* text before this is already in `out` */
    size_t values; /* about how many the text has */
    size_t memory; /* about what they will take, apart from the bytes of strings */
    buffer out;
    bool is_file;    /* so NaN and Infinity are allowed, and the values are limited */
    bool quotes_big; /* an integer past 64 bits becomes a string, and not 0.0 */
    bool has_stand_in, has_big;
} rewriter;

static void replace(rewriter *r, size_t length, const char *with) {
    buffer_append(&r->out, r->text + r->copied, r->at - r->copied);
    buffer_puts(&r->out, with);
    r->copied = r->at += length;
}

static bool looking_at(const rewriter *r, const char *word) {
    return r->size - r->at >= strlen(word) && memcmp(r->text + r->at, word, strlen(word)) == 0;
}

/* The value of a \uXXXX escape at `at`, or -1. */
static long escape_at(const rewriter *r, size_t at) {
    if (at + 6 > r->size || r->text[at] != '\\' || r->text[at + 1] != 'u')
        return -1;
    char digits[5] = {0};
    memcpy(digits, r->text + at + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static void rewrite_string(rewriter *r) {
    size_t end = ++r->at;
    while (end < r->size && r->text[end] != '"')
        end += r->text[end] == '\\' ? 2 : 1;
    size_t next = end + 1;
    while (next < r->size && isspace((unsigned char)r->text[next]))
        next++;
    bool is_key = next < r->size && r->text[next] == ':';
    while (r->at < end && r->at < r->size) {
        long code = escape_at(r, r->at);
        if (code >> 10 == 0x36 && escape_at(r, r->at + 6) >> 10 == 0x37) {
            r->at += 12;
        } else if (code >> 11 == 0x1b) {
            replace(r, 6, "\\ufffd");
        } else if (code == 0 && is_key) {
            replace(r, 6, NUL_STAND_IN);
            r->has_stand_in = true;
        } else {
            r->at += r->text[r->at] == '\\' ? 2 : 1;
        }
    }
    r->at = end + 1;
}

static void rewrite_number(rewriter *r) {
    size_t start = r->at;
    bool integer = true;
    for (r->at++; r->at < r->size && r->text[r->at] && strchr("0123456789+-.eE", r->text[r->at]); r->at++)
        integer = integer && isdigit((unsigned char)r->text[r->at]);
    if (!integer || r->at - start < 19)
        return;
    char digits[24] = {0};
    memcpy(digits, r->text + start, r->at - start < 23 ? r->at - start : 23);
    errno = 0;
    if (!strtoll(digits, NULL, 10) || errno != ERANGE || digits[digits[0] == '-'] == '0')
        return;
    size_t length = r->at - start;
    r->has_big = true;
    r->memory += BIG_INTEGER_BYTES;
    r->at = start;
    if (!r->quotes_big) {
        replace(r, length, "0.0");
        return;
    }
    replace(r, 0, "\"");
    r->at += length;
    replace(r, 0, "\"");
}

static bool rewrite(rewriter *r) {
    int depth = 0;
    while (r->at < r->size) {
        char c = r->text[r->at];
        if (c == '"') {
            rewrite_string(r);
            r->memory += STRING_BYTES;
        } else if (c == '-' || isdigit((unsigned char)c)) {
            rewrite_number(r);
            r->memory += NUMBER_BYTES;
        } else if (r->is_file && c == 'N' && looking_at(r, "NaN")) {
            replace(r, 3, "\"NaN\"");
        } else if (r->is_file && c == 'I' && looking_at(r, "Infinity")) {
            replace(r, 8, "1.7976931348623157e308");
        } else {
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            r->values += c == ',' || c == '[' || c == '{';
            r->memory += c == '{'   ? OBJECT_BYTES
                         : c == '[' ? ARRAY_BYTES
                         : c == ':' ? KEY_BYTES
                         : c == ',' ? ITEM_BYTES
                                    : 0;
            if (depth > JSON_DEPTH_LIMIT)
                return false;
            r->at++;
        }
    }
    r->at = r->size;
    if (r->copied)
        replace(r, 0, "");
    return true;
}

/* Returns a copy of the value with NULs back in its keys, or NULL when memory runs out. */
static json_t *restore_keys(json_t *value) {
    if (!json_is_object(value) && !json_is_array(value))
        return json_incref(value);
    json_t *copy = json_is_object(value) ? json_object() : json_array(), *member;
    bool ok = copy;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = json_array_append_new(copy, restore_keys(json_array_get(value, i))) == 0;
    const char *key;
    json_object_foreach (value, key, member) {
        buffer name = {0};
        const char *rest = key;
        for (const char *found; (found = strstr(rest, NUL_STAND_IN)); rest = found + strlen(NUL_STAND_IN)) {
            buffer_append(&name, rest, (size_t)(found - rest));
            buffer_putc(&name, 0);
        }
        buffer_puts(&name, rest);
        ok =
            ok && !name.failed && json_object_setn_new(copy, name.data, name.size, restore_keys(member)) == 0;
        buffer_free(&name);
    }
    if (ok)
        return copy;
    json_decref(copy);
    return NULL;
}

static json_t *load(rewriter *r, const char *name, error *err) {
    json_t *value = NULL;
    if (!rewrite(r)) {
        fail_as(err, ERROR_USAGE, "%s: JSON is nested more than %d levels deep", name, JSON_DEPTH_LIMIT);
    } else if (r->is_file && r->values > MOST_FILE_VALUES) {
        fail_as(err, ERROR_USAGE, "%s: JSON has more than the limit of %d values", name, MOST_FILE_VALUES);
    } else if (buffer_ok(&r->out, err) && account_charge((r->memory + r->size) << r->has_stand_in, err)) {
        json_error_t cause;
        errno = 0;
        value = json_loadb(r->copied ? r->out.data : r->text, r->copied ? r->out.size : r->size,
                           JSON_DECODE_ANY | JSON_ALLOW_NUL, &cause);
        /* Jansson reports most failed allocations as no error at all, and some as bad syntax. */
        if (!value && (errno == ENOMEM || cause.line < 0))
            fail_memory(err);
        else if (!value)
            fail_as(err, ERROR_USAGE, "%s: not valid JSON at line %d, column %d: %s", name, cause.line,
                    cause.column, cause.text);
    }
    buffer_free(&r->out);
    return value;
}

/* `quoted` is the same document with its big integers as strings, so those are where the types differ. */
static bool restore_big_integers(json_t *value, const json_t *quoted) {
    if (json_is_real(value) && json_is_string(quoted))
        return json_big_set(value, json_string_value(quoted));
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(value); i++)
        ok = restore_big_integers(json_array_get(value, i), json_array_get(quoted, i));
    const char *key;
    json_t *member;
    json_object_foreach (value, key, member)
        ok = ok && restore_big_integers(member, json_object_get(quoted, key));
    return ok;
}

static json_t *parse(const char *text, size_t size, const char *name, bool is_file, error *err) {
    rewriter r = {.text = text ? text : "", .size = size, .is_file = is_file}, again = r;
    json_t *value = load(&r, name, err);
    if (value && r.has_big) {
        again.quotes_big = true;
        uint64_t mark = account_mark();
        json_t *quoted = load(&again, name, err);
        bool ok = quoted && (restore_big_integers(value, quoted) || fail_memory(err));
        json_decref(quoted);
        account_refund_to(mark);
        if (!ok) {
            json_decref(value);
            return NULL;
        }
    }
    if (!value || !r.has_stand_in || !JSON_KEYS_HOLD_NUL)
        return value;
    json_t *restored = restore_keys(value);
    json_decref(value);
    if (!restored)
        fail_memory(err);
    return restored;
}

json_t *json_parse(const char *text, size_t size, const char *name, error *err) {
    return parse(text, size, name, false, err);
}

json_t *json_read_file(const char *path, error *err) {
    buffer text = {0};
    json_t *value = NULL;
    if (file_read_text(&text, path, JSON_FILE_LIMIT, err)) {
        value = parse(text.data, text.size, file_label(path), true, err);
        /* A bad file exits with 1, not with the 2 of wrong usage. */
        if (!value && err && err->kind == ERROR_USAGE)
            fail(err, "%s; correct it%s", err->message, strcmp(path, "-") ? " or download it again" : "");
    }
    buffer_free(&text);
    return value;
}

json_t *json_read_object(const char *path, error *err) {
    json_t *value = json_read_file(path, err);
    if (!value || json_is_object(value))
        return value;
    json_decref(value);
    fail(err, "%s: must hold a JSON object", file_label(path));
    return NULL;
}
