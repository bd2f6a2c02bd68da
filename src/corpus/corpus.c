#include "corpus/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/util.h"
#include "corpus/chat_encoder.h"
#include "corpus/corpus_file.h"
#include "corpus/records.h"

#define BLANKS " \t\r\n"

typedef struct reader {
    corpus *out;
    chat_encoder chats;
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
           (begin_document(r, err) && tokenizer_encode(r->chats.tok, text, size, how, &r->out->tokens, err));
}

static bool add_rendered_chat(reader *r, const char *text, size_t size, error *err) {
    return begin_document(r, err) &&
           chat_encode_rendered(&r->chats, text, size, r->parse_special, &r->out->tokens, err);
}

static bool add_chat(reader *r, chat_input input, error *err) {
    if (!r->chats.chat)
        return fail(err, "%s", r->chats.no_chat.message);
    return begin_document(r, err) &&
           chat_encode_messages(r->chats.tok, r->chats.chat, input, &r->out->tokens, err);
}

static bool add_record(reader *r, const json_t *value, error *err) {
    record found;
    bool ok = record_read(&found, value, err);
    const buffer *text = &found.text;
    chat_input chat = {.messages = found.messages,
                       .tools = found.tools,
                       .variables = json_member(value, "chat_template_kwargs")};
    if (ok && text->size && chat_is_rendered(&r->chats, text->data, text->size))
        ok = add_rendered_chat(r, text->data, text->size, err);
    else if (ok && found.messages && (r->chats.chat || !text->size))
        ok = add_chat(r, chat, err);
    else if (ok)
        ok = add_text(r, text->data, text->size, err);
    record_free(&found);
    return ok;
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
        json_t *value = json_parse(text, size, "the record", err);
        bool ok = value && add_record(r, value, err);
        json_decref(value);
        if (!ok)
            return fail_in(err, "line %zu", line);
    }
    return true;
}

/* A whole file of JSON: an array of records, or just one. */
static bool add_whole(reader *r, const json_t *whole, error *err) {
    if (!json_is_array(whole) || record_is_message(json_array_get(whole, 0)))
        return add_record(r, whole, err);
    for (size_t i = 0; i < json_array_size(whole); i++)
        if (!add_record(r, json_array_get(whole, i), err))
            return fail_in(err, "record %zu", i + 1);
    return true;
}

static bool add_plain_file(reader *r, const char *text, size_t size, error *err) {
    /* llama.cpp drops the last newline too. */
    if (!chat_is_rendered(&r->chats, text, size))
        return add_text(r, text, size - (size && text[size - 1] == '\n'), err);
    for (size_t at = 0, step; at < size; at += step) {
        step = chat_rendered_size(&r->chats, text + at, size - at);
        if (!add_rendered_chat(r, text + at, step, err))
            return false;
    }
    return true;
}

/* NULL unless the text is a record or an array of them. Prose may begin with "[1]". */
static json_t *parse_structure(const char *text, size_t size) {
    json_t *value = text[0] == '{' || text[0] == '[' ? json_parse(text, size, "", NULL) : NULL;
    if (value && !json_is_number(json_array_get(value, 0)))
        return value;
    json_decref(value);
    return NULL;
}

/* If a .json file's first line is no record, the file was meant as one value. */
static bool explain_bad_json(const char *text, size_t size, error *err) {
    json_t *value = json_parse(text, size, "the JSON", err);
    bool ok = value && fail(err, "holds neither texts nor chats; give an array of them");
    json_decref(value);
    return ok;
}

static bool add_file(reader *r, const char *path, const char *text, size_t size, error *err) {
    const char *first = text + strspn(text, BLANKS), *end = text + size;
    bool is_json = corpus_file_has_ending(path, ".json");
    json_t *whole = parse_structure(first, (size_t)(end - first));
    json_t *first_line = whole ? NULL : parse_structure(first, line_length(first, end));
    bool starts_with_record = json_is_object(first_line) || json_is_object(json_array_get(first_line, 0)), ok;
    if (whole)
        ok = add_whole(r, whole, err);
    else if (is_json && !first_line && (*first == '[' || *first == '{'))
        ok = explain_bad_json(text, size, err);
    else if (starts_with_record || is_json || corpus_file_has_ending(path, ".jsonl") ||
             corpus_file_has_ending(path, ".ndjson"))
        ok = add_lines(r, text, end, err);
    else
        ok = add_plain_file(r, text, size, err);
    json_decref(whole);
    json_decref(first_line);
    return ok;
}

static bool read_file(reader *r, const char *path, error *err) {
    buffer text = {0};
    size_t before = r->out->starts.count;
    bool ok = corpus_file_read(&text, path, err) &&
              (add_file(r, path, buffer_text(&text), text.size, err) || fail_in(err, "%s", file_label(path)));
    buffer_free(&text);
    return ok && (r->out->starts.count > before ||
                  fail(err, "%s: holds no text; give another corpus", file_label(path)));
}

bool corpus_read(corpus *out, const char *const *paths, size_t count, const tokenizer *tok,
                 const metadata *meta, bool parse_special, error *err) {
    reader r = {.out = out, .parse_special = parse_special};
    chat_encoder_open(&r.chats, tok, meta);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = read_file(&r, paths[i], err);
    /* The parser and the template blame their caller, but here the fault is a file's. */
    if (!ok && err && err->kind == ERROR_USAGE)
        err->kind = ERROR_FAILED;
    chat_encoder_close(&r.chats);
    return ok;
}

void corpus_free(corpus *text) {
    free(text->tokens.items);
    free(text->starts.items);
    *text = (corpus){0};
}
