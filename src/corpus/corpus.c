#include "corpus/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "session/session.h"

#define BLANKS " \t\r\n"

enum {
    CORPUS_LIMIT = 1 << 30,
};

typedef struct reader {
    corpus *out;
    const tokenizer *tok;
    const metadata *meta;
    chat_template *chat; /* loaded for the first chat */
    bool parse_special;
} reader;

static bool begin_document(reader *r, error *err) {
    if (!report_continue(err))
        return false;
    return array_push(&r->out->starts, r->out->tokens.count) || fail_memory(err);
}

static bool add_text(reader *r, const char *text, size_t size, error *err) {
    encode_options how = {.add_special = true, .parse_special = r->parse_special};
    return size == 0 ||
           (begin_document(r, err) && tokenizer_encode(r->tok, text, size, how, &r->out->tokens, err));
}

static bool add_chat(reader *r, const json_t *messages, const json_t *tools, error *err) {
    if (!r->chat)
        r->chat = chat_template_load(r->meta, err);
    /* Encoding uses only these two parts of a runtime, and changes neither. */
    const session encoder = {.tok = (tokenizer *)r->tok, .chat = r->chat};
    chat_input input = {.messages = messages, .tools = tools};
    return r->chat && begin_document(r, err) &&
           session_encode_chat(&encoder, &input, &r->out->tokens, NULL, err);
}

static bool add_record(reader *r, const json_t *record, error *err) {
    const json_t *messages = json_is_array(record) ? record : json_member(record, "messages");
    const json_t *text = json_is_string(record) ? record : json_member(record, "text");
    if (json_is_array(messages))
        return json_array_size(messages) == 0 || add_chat(r, messages, json_member(record, "tools"), err);
    if (json_is_string(text))
        return add_text(r, json_string_value(text), json_string_length(text), err);
    return fail(err, "is neither {\"text\": \"...\"} nor {\"messages\": [...]}; rewrite it as one of them");
}

static size_t line_length(const char *text, const char *end) {
    size_t length = 0;
    while (text + length < end && text[length] != '\n' && text[length] != '\r')
        length++;
    return length;
}

static bool add_lines(reader *r, const char *text, const char *end, error *err) {
    for (size_t line = 1, size; text < end; line++, text += size + 1) {
        size = line_length(text, end);
        if (strspn(text, " \t") >= size)
            continue;
        json_t *record = json_parse(text, size, "the record", err);
        bool ok = record && add_record(r, record, err);
        json_decref(record);
        if (!ok)
            return fail_in(err, "line %zu", line);
    }
    return true;
}

/* A whole file of JSON: an array of records, or just one. */
static bool add_whole(reader *r, const json_t *whole, error *err) {
    if (!json_is_array(whole) || json_member(json_array_get(whole, 0), "role"))
        return add_record(r, whole, err);
    for (size_t i = 0; i < json_array_size(whole); i++)
        if (!add_record(r, json_array_get(whole, i), err))
            return fail_in(err, "record %zu", i + 1);
    return true;
}

/* NULL unless the text is an object, or an array that begins with one. Prose may begin with "[1]". */
static json_t *parse_structure(const char *text, size_t size) {
    json_t *value = text[0] == '{' || text[0] == '[' ? json_parse(text, size, "", NULL) : NULL;
    if (json_is_object(value) || json_is_object(json_array_get(value, 0)))
        return value;
    json_decref(value);
    return NULL;
}

static bool add_file(reader *r, const char *path, const char *text, size_t size, error *err) {
    const char *first = text + strspn(text, BLANKS), *end = text + size;
    json_t *whole = parse_structure(first, (size_t)(end - first));
    json_t *first_line = whole ? NULL : parse_structure(first, line_length(first, end));
    bool ok;
    if (whole)
        ok = add_whole(r, whole, err);
    else if (first_line || file_has_ending(path, ".jsonl") || file_has_ending(path, ".ndjson") ||
             file_has_ending(path, ".json"))
        ok = add_lines(r, text, end, err);
    else /* llama.cpp drops the last newline too */
        ok = add_text(r, text, size - (size && end[-1] == '\n'), err);
    json_decref(whole);
    json_decref(first_line);
    return ok;
}

bool corpus_read(corpus *out, const char *path, const tokenizer *tok, const metadata *meta,
                 bool parse_special, error *err) {
    reader r = {.out = out, .tok = tok, .meta = meta, .parse_special = parse_special};
    buffer text = {0};
    size_t before = out->starts.count;
    bool ok =
        file_read_text(&text, path, CORPUS_LIMIT, err) &&
        (add_file(&r, path, buffer_text(&text), text.size, err) || fail_in(err, "%s", file_label(path)));
    /* The parser and the template blame their caller, but here the fault is a file's. */
    if (!ok && err && err->kind == ERROR_USAGE)
        err->kind = ERROR_FAILED;
    chat_template_free(r.chat);
    buffer_free(&text);
    return ok && (out->starts.count > before ||
                  fail(err, "%s: holds no text; give another corpus", file_label(path)));
}

void corpus_free(corpus *text) {
    free(text->tokens.items);
    free(text->starts.items);
    *text = (corpus){0};
}
