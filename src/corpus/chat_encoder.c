#include "corpus/chat_encoder.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

#define SAMPLE_CONTENT "Qzx"

/* Bytes that need not end with a NUL. */
typedef meta_string slice;

static slice slice_of(const buffer *text) {
    return (slice){buffer_text(text), text->size};
}

static slice skip(slice text, size_t size) {
    return (slice){text.data + size, text.size - size};
}

static slice trim_start(slice text) {
    while (text.size && isspace((unsigned char)text.data[0]))
        text = skip(text, 1);
    return text;
}

static slice trim_end(slice text) {
    while (text.size && isspace((unsigned char)text.data[text.size - 1]))
        text.size--;
    return text;
}

static bool starts_with(slice text, slice start) {
    return text.size >= start.size && memcmp(text.data, start.data, start.size) == 0;
}

static bool ends_with(slice text, const char *end) {
    size_t size = strlen(end);
    return text.size >= size && memcmp(text.data + text.size - size, end, size) == 0;
}

/* The offset of `part`, or the text's size. */
static size_t find(slice text, slice part) {
    const char *found = part.size ? memmem(text.data, text.size, part.data, part.size) : NULL;
    return found ? (size_t)(found - text.data) : text.size;
}

static bool contains(slice text, const char *part) {
    return find(text, (slice){part, strlen(part)}) < text.size;
}

static bool is_only_at_start(slice text, slice part) {
    return part.size && starts_with(text, part) && find(skip(text, 1), part) == text.size - 1;
}

static const char *token_text(const tokenizer *tok, int32_t id) {
    return id == TOKEN_NONE ? NULL : tokenizer_bytes(tok, id).data;
}

static slice bos_text(const tokenizer *tok) {
    return tokenizer_bos(tok) == TOKEN_NONE ? (slice){"", 0} : tokenizer_bytes(tok, tokenizer_bos(tok));
}

static bool is_control(const tokenizer *tok, int32_t id) {
    return tokenizer_kind(tok, id) == TOKEN_CONTROL || tokenizer_kind(tok, id) == TOKEN_UNKNOWN;
}

static bool render(const tokenizer *tok, const chat_template *chat, chat_input input, chat_prompt *out,
                   error *err) {
    input.bos_token = token_text(tok, tokenizer_bos(tok));
    input.eos_token = token_text(tok, tokenizer_eos(tok));
    return chat_template_render(chat, &input, out, err);
}

static bool encode(const tokenizer *tok, slice text, const void *literal, token_list *out, error *err) {
    return tokenizer_encode(tok, text.data, text.size,
                            (encode_options){.parse_special = true, .literal = literal}, out, err);
}

bool chat_encode_messages(const tokenizer *tok, const chat_template *chat, chat_input input, token_list *out,
                          error *err) {
    chat_prompt prompt = {0};
    bool ok = render(tok, chat, input, &prompt, err) &&
              encode(tok, slice_of(&prompt.text), prompt.mask.data, out, err);
    chat_prompt_free(&prompt);
    return ok;
}

/* Up to the first message's content, or through the first newline. What follows may hold a date. */
static slice first_line(slice sample) {
    size_t content = find(sample, (slice){SAMPLE_CONTENT, strlen(SAMPLE_CONTENT)});
    return (slice){sample.data, MIN(content, find(sample, (slice){"\n", 1}) + 1)};
}

static void learn_ends(chat_encoder *e, slice sample, size_t which) {
    chat_framing *f = &e->framing;
    slice bos = bos_text(e->tok);
    /* Some models name as their BOS the token that starts every turn. */
    bool bos_separates = is_only_at_start(sample, bos);
    f->has_bos = bos_separates || (bos.size && tokenizer_adds_bos(e->tok) && starts_with(sample, bos));
    slice separator = bos_separates ? bos : first_line(sample);
    if (bos_separates || (which == 1 && is_only_at_start(sample, separator))) {
        buffer_free(&f->separator);
        buffer_append(&f->separator, separator.data, separator.size);
    }

    slice body = trim_start(skip(sample, f->has_bos ? bos.size : 0)), opening = first_line(body);
    token_list tokens = {0};
    bool ok = encode(e->tok, trim_end(body), NULL, &tokens, NULL) && tokens.count;
    f->opens_with_control[which] = ok && is_control(e->tok, tokens.items[0]);
    if (f->opens_with_control[which])
        opening = tokenizer_bytes(e->tok, tokens.items[0]);
    buffer_append(&f->openings[which], opening.data, opening.size);
    if (ok && !f->closer && is_control(e->tok, tokens.items[tokens.count - 1])) {
        f->closer = token_text(e->tok, tokens.items[tokens.count - 1]);
        slice blanks = skip(body, trim_end(body).size);
        buffer_append(&f->after_closer, blanks.data, blanks.size);
    }
    free(tokens.items);
}

/* A template may refuse any of these conversations, and then nothing is learnt from that one. */
static void learn_framing(chat_encoder *e) {
    static const char *const samples[][5] = {
        {"user", "assistant"}, {"system", "user", "assistant"}, {"user", "assistant", "tool", "assistant"}};
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        json_t *messages = json_array();
        for (const char *const *role = samples[i]; *role; role++)
            messages =
                json_appended(messages, json_pack("{ss ss}", "role", *role, "content", SAMPLE_CONTENT));
        chat_prompt prompt = {0};
        error ignored;
        if (render(e->tok, e->chat, (chat_input){.messages = messages}, &prompt, &ignored)) {
            buffer_append(&e->framing.samples, buffer_text(&prompt.text), prompt.text.size);
            if (i < COUNT_OF(e->framing.openings))
                learn_ends(e, slice_of(&prompt.text), i);
        }
        chat_prompt_free(&prompt);
        json_decref(messages);
    }
}

void chat_encoder_open(chat_encoder *e, const tokenizer *tok, const metadata *meta) {
    *e = (chat_encoder){.tok = tok};
    e->chat = chat_template_load(meta, &e->no_chat);
    if (e->chat)
        learn_framing(e);
}

void chat_encoder_close(chat_encoder *e) {
    chat_framing *f = &e->framing;
    buffer *const all[] = {&f->samples, &f->openings[0], &f->openings[1], &f->separator, &f->after_closer};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        buffer_free(all[i]);
    chat_template_free(e->chat);
}

/* `body` has no BOS. An opening of ordinary words could start any text, so the closer must be there too. */
static bool has_framing(const chat_framing *f, slice body) {
    for (size_t i = 0; i < COUNT_OF(f->openings); i++) {
        if (!f->openings[i].data || !starts_with(trim_start(body), slice_of(&f->openings[i])))
            continue;
        if (f->openings[i].size ? f->opens_with_control[i] || !f->closer || contains(body, f->closer)
                                : f->closer && ends_with(trim_end(body), f->closer))
            return true;
    }
    return false;
}

/* People strip the template's BOS, or put one there, to suit their tokenizer. */
static slice without_bos(const chat_encoder *e, slice text) {
    slice bos = bos_text(e->tok), trimmed = trim_start(text);
    if (!bos.size || !starts_with(trimmed, bos))
        return text;
    slice rest = skip(trimmed, bos.size);
    return e->framing.has_bos || has_framing(&e->framing, rest) ? rest : text;
}

bool chat_is_rendered(const chat_encoder *e, const char *text, size_t size) {
    return has_framing(&e->framing, without_bos(e, (slice){text, size}));
}

size_t chat_rendered_size(const chat_encoder *e, const char *text, size_t size) {
    slice rest = trim_start(without_bos(e, (slice){text, size}));
    rest = skip(rest, MIN(rest.size, 1));
    return size - rest.size + find(rest, slice_of(&e->framing.separator));
}

static bool template_writes(const chat_encoder *e, int32_t id) {
    const char *name = token_text(e->tok, id);
    return contains(slice_of(&e->framing.samples), name) ||
           strstr(chat_template_source(e->chat, false), name) ||
           strstr(chat_template_source(e->chat, true), name);
}

/* Flags the bytes that spell the first of these tokens that the template does not write. False if none. */
static bool flag_foreign_token(const chat_encoder *e, const int32_t *tokens, size_t count, slice text,
                               uint8_t *literal) {
    bool flagged = false;
    for (size_t i = 0; !flagged && i < count; i++) {
        if (!is_control(e->tok, tokens[i]) || template_writes(e, tokens[i]))
            continue;
        slice name = tokenizer_bytes(e->tok, tokens[i]);
        for (size_t at = 0; (at += find(skip(text, at), name)) < text.size; at += name.size) {
            flagged |= !literal[at];
            memset(literal + at, 1, name.size);
        }
    }
    return flagged;
}

/* Gives a chat the BOS and the final white space that the template would. */
static void restore_ends(const chat_encoder *e, slice text, buffer *out) {
    const chat_framing *f = &e->framing;
    slice body = without_bos(e, text);
    bool is_closed = f->closer && ends_with(trim_end(body), f->closer);
    if (f->has_bos)
        buffer_puts(out, bos_text(e->tok).data);
    buffer_append(out, body.data, is_closed ? trim_end(body).size : body.size);
    if (is_closed)
        buffer_puts(out, buffer_text(&f->after_closer));
}

bool chat_encode_rendered(const chat_encoder *e, const char *text, size_t size, bool all_control,
                          token_list *out, error *err) {
    buffer whole = {0};
    restore_ends(e, (slice){text, size}, &whole);
    uint8_t *literal = calloc(whole.size + 1, 1);
    size_t first = out->count;
    bool ok = buffer_ok(&whole, err) && (literal || fail_memory(err));
    for (bool again = ok; again;) {
        out->count = first;
        ok = encode(e->tok, slice_of(&whole), literal, out, err);
        again = ok && !all_control && out->count > first &&
                flag_foreign_token(e, out->items + first, out->count - first, slice_of(&whole), literal);
    }
    free(literal);
    buffer_free(&whole);
    return ok;
}
