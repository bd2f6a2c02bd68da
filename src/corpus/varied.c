#include "corpus/varied.h"

#include <string.h>

#include "base/util.h"
#include "corpus/chat_encoder.h"

enum {
    MOST_DOCUMENTS = 32, /* of one list */
};

typedef struct encoder {
    const tokenizer *tok;
    const chat_template *chat; /* or NULL */
} encoder;

static bool encode_text(const encoder *e, const char *text, token_list *out, error *err) {
    return tokenizer_encode(e->tok, text, strlen(text), (encode_options){.add_special = true}, out, err);
}

/* A template may refuse a conversation, and then nothing is added. */
static bool try_template(const encoder *e, json_t *messages, json_t *tools, token_list *out) {
    size_t before = out->count;
    error refusal;
    bool ok = e->chat && messages &&
              chat_encode_messages(e->tok, e->chat, (chat_input){.messages = messages, .tools = tools}, out,
                                   &refusal);
    out->count = ok ? out->count : before;
    json_decref(messages);
    json_decref(tools);
    return out->count > before;
}

/* Without a template that takes it, a chat becomes a transcript. */
static bool encode_chat(const encoder *e, const varied_document *chat, token_list *out, error *err) {
    json_t *messages = json_array();
    buffer transcript = {0};
    for (size_t i = 0; i < DOCUMENT_PARTS && chat->parts[i]; i++) {
        const char *role = i % 2 ? "assistant" : "user";
        messages = json_appended(messages, json_pack("{ss ss}", "role", role, "content", chat->parts[i]));
        buffer_printf(&transcript, "%s: %s\n", i % 2 ? "Assistant" : "User", chat->parts[i]);
    }
    bool ok = try_template(e, messages, NULL, out) ||
              (buffer_ok(&transcript, err) && encode_text(e, transcript.data, out, err));
    buffer_free(&transcript);
    return ok;
}

static bool try_native_call(const encoder *e, const char *const *parts, json_t *function, token_list *out) {
    static const char id[] = "c4Tq81xLm"; /* Mistral's templates want nine letters and digits */
    if (!e->chat || !strstr(chat_template_source(e->chat, true), "tool_calls"))
        return false;
    const char *name = json_member_string(function, "name"), *arguments = parts[TOOL_ARGUMENTS];
    json_t *call = json_pack("{ss ss s{ss so}}", "id", id, "type", "function", "function", "name", name,
                             "arguments", json_parse(arguments, strlen(arguments), "", NULL));
    json_t *messages = json_pack("[{ss ss} {ss ss s[o]} {ss ss ss ss} {ss ss}]", "role", "user", "content",
                                 parts[TOOL_REQUEST], "role", "assistant", "content", "", "tool_calls", call,
                                 "role", "tool", "tool_call_id", id, "name", name, "content",
                                 parts[TOOL_RESULT], "role", "assistant", "content", parts[TOOL_ANSWER]);
    return try_template(e, messages, json_pack("[{ss sO}]", "type", "function", "function", function), out);
}

/* Where the template has no syntax for a call, the call is JSON in an ordinary chat. */
static bool encode_call(const encoder *e, const char *const *parts, token_list *out, error *err) {
    json_t *function = json_parse(parts[TOOL_FUNCTION], strlen(parts[TOOL_FUNCTION]), "a built-in tool", err);
    if (!function)
        return false;
    buffer request = {0}, call = {0};
    buffer_printf(&request, "You can call this function: %s\n\n%s", parts[TOOL_FUNCTION],
                  parts[TOOL_REQUEST]);
    buffer_printf(&call, "{\"name\": \"%s\", \"arguments\": %s}", json_member_string(function, "name"),
                  parts[TOOL_ARGUMENTS]);
    varied_document spelled = {{request.data, call.data, parts[TOOL_RESULT], parts[TOOL_ANSWER]}};
    bool ok = try_native_call(e, parts, function, out) ||
              (buffer_ok(&request, err) && buffer_ok(&call, err) && encode_chat(e, &spelled, out, err));
    buffer_free(&request);
    buffer_free(&call);
    json_decref(function);
    return ok;
}

static bool encode_list(const encoder *e, text_kind kind, document_list list, corpus *out, error *err) {
    bool ok = true;
    for (const varied_document *d = list.items; ok && d < list.items + MIN(list.count, MOST_DOCUMENTS); d++)
        ok = (array_push(&out->starts, out->tokens.count) || fail_memory(err)) &&
             (kind == KIND_TOOLS  ? encode_call(e, d->parts, &out->tokens, err)
              : kind == KIND_CHAT ? encode_chat(e, d, &out->tokens, err)
                                  : encode_text(e, d->parts[0], &out->tokens, err));
    return ok;
}

bool varied_encode(varied_corpus *out, const tokenizer *tok, const metadata *meta, error *err) {
    error no_chat;
    chat_template *chat = chat_template_load(meta, &no_chat);
    encoder e = {tok, chat};
    bool ok = true;
    for (text_kind kind = KIND_CORPUS + 1; ok && kind < TEXT_KINDS; kind++)
        ok = encode_list(&e, kind, varied_kinds[kind].fitted, &out->fitted[kind], err) &&
             encode_list(&e, kind, varied_kinds[kind].held_out, &out->held_out[kind], err);
    chat_template_free(chat);
    return ok || fail_in(err, "the built-in calibration text (--corpus-only leaves it out)");
}

void varied_free(varied_corpus *v) {
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        corpus_free(&v->fitted[kind]);
        corpus_free(&v->held_out[kind]);
    }
}

size_t varied_fitted_tokens(const varied_corpus *v) {
    size_t count = 0;
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        count += v->fitted[kind].tokens.count;
    return count;
}

typedef struct claim {
    size_t weight, most, given;
} claim;

/* Divides `total` by weight. What one claim cannot take goes to the others. */
static void share_out(claim *claims, size_t count, size_t total) {
    for (size_t i = 0; total; i = (i + 1) % count) {
        size_t step = MIN(MIN(claims[i].weight, claims[i].most - claims[i].given), total);
        claims[i].given += step;
        total -= step;
    }
}

/* Takes equal pieces of the first documents. A chat gives its end, since its start is mostly the template's.
 */
static void take_pieces(const corpus *text, text_kind kind, int32_t *out, size_t count) {
    claim pieces[MOST_DOCUMENTS];
    size_t used = 0, wanted = count / varied_kinds[kind].least_piece;
    for (size_t end = 0; used < text->starts.count && (used < wanted || end < count); used++) {
        end = corpus_document_end(text, used);
        pieces[used] = (claim){.weight = 1, .most = end - text->starts.items[used]};
    }
    if (used)
        share_out(pieces, used, count);
    for (size_t i = 0; i < used; out += pieces[i++].given) {
        size_t skipped = kind == KIND_CHAT || kind == KIND_TOOLS ? pieces[i].most - pieces[i].given : 0;
        memcpy(out, text->tokens.items + text->starts.items[i] + skipped, pieces[i].given * sizeof *out);
    }
}

void varied_take_fitted(const varied_corpus *v, int32_t *out, size_t count) {
    claim kinds[TEXT_KINDS];
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        kinds[kind] = (claim){.weight = varied_kinds[kind].weight, .most = v->fitted[kind].tokens.count};
    share_out(kinds, TEXT_KINDS, count);
    for (text_kind kind = KIND_CORPUS + 1; kind < TEXT_KINDS; out += kinds[kind++].given)
        take_pieces(&v->fitted[kind], kind, out, kinds[kind].given);
}

void varied_take_held_out(const varied_corpus *v, text_kind kind, int32_t *out, size_t count) {
    take_pieces(&v->held_out[kind], kind, out, count);
}
