#include "chat/pair_template.h"

#include <string.h>

#include "base/util.h"
#include "tokenizer/keys.h"

#define LITERAL(text)                                                                                        \
    { text, sizeof(text) - 1 }

static const pair_texts slots = {LITERAL("{query}"), LITERAL("{document}"), LITERAL("{instruction}")};
/* A template that trims, escapes or lowers its texts would change these. */
static const pair_texts probes = {LITERAL(" Q <&\"\n"), LITERAL("\nD <&\" "), LITERAL(" I <&\" ")};

static void append(chat_prompt *out, meta_string text, bool masked) {
    buffer_append(&out->text, text.data, text.size);
    void *mask = buffer_extend(&out->mask, text.size);
    if (mask)
        memset(mask, masked, text.size);
}

static bool fill_slot(const char **at, meta_string slot, meta_string text, chat_prompt *out) {
    if (!text.data || strncmp(*at, slot.data, slot.size) != 0)
        return false;
    append(out, text, true);
    *at += slot.size;
    return true;
}

void pair_template_fill(const char *slotted, const pair_texts *texts, chat_prompt *out) {
    buffer_truncate(&out->text, 0);
    buffer_truncate(&out->mask, 0);
    while (*slotted) {
        if (fill_slot(&slotted, slots.query, texts->query, out) ||
            fill_slot(&slotted, slots.document, texts->document, out) ||
            fill_slot(&slotted, slots.instruction, texts->instruction, out))
            continue;
        size_t size = 1 + strcspn(slotted + 1, "{");
        append(out, (meta_string){slotted, size}, false);
        slotted += size;
    }
}

typedef struct renderer {
    const chat_template *chat;
    chat_input input;
} renderer;

static json_t *with_message(json_t *messages, const char *role, meta_string text) {
    return text.data ? json_appended(messages, json_pack("{ss so}", "role", role, "content",
                                                         json_text(text.data, text.size)))
                     : messages;
}

static bool render(renderer how, const pair_texts *texts, chat_prompt *out, error *err) {
    json_t *messages = with_message(json_array(), "system", texts->instruction);
    messages = with_message(with_message(messages, "query", texts->query), "document", texts->document);
    how.input.messages = messages;
    bool ok = messages ? chat_template_render(how.chat, &how.input, out, err) : fail_memory(err);
    json_decref(messages);
    return ok;
}

static bool shows_once(const chat_prompt *prompt, meta_string slot) {
    const char *first = strstr(buffer_text(&prompt->text), slot.data);
    return first && !strstr(first + 1, slot.data);
}

/* Stores the template's rendering of `marks`, if filling that with `samples` gives its rendering of them. */
static bool store(metadata *meta, const char *key, renderer how, pair_texts marks, pair_texts samples,
                  error *err) {
    chat_prompt slotted = {0}, rendered = {0}, filled = {0};
    bool has_instruction_slot = marks.instruction.data == slots.instruction.data;
    bool ok = render(how, &marks, &slotted, NULL) && shows_once(&slotted, slots.query) &&
              shows_once(&slotted, slots.document) &&
              (!has_instruction_slot || shows_once(&slotted, slots.instruction));
    if (!ok)
        fail_as(err, ERROR_NOT_FOUND, "the chat template does not show a query and a document, each once");
    ok = ok && render(how, &samples, &rendered, err);
    pair_template_fill(buffer_text(&slotted.text), &samples, &filled);
    if (ok && strcmp(buffer_text(&filled.text), buffer_text(&rendered.text)) != 0)
        ok = fail(err, "the chat template changes the query or the document, which is not supported");
    if (ok)
        meta_set_string(meta, key, buffer_text(&slotted.text));
    chat_prompt_free(&slotted);
    chat_prompt_free(&rendered);
    chat_prompt_free(&filled);
    return ok;
}

static const char *role_token(const metadata *meta, const char *key) {
    const meta_entry *tokens = meta_find_array(meta, KEY_TOKENS, META_STRING);
    int64_t id = -1;
    meta_get_int(meta, key, &id);
    return tokens && (uint64_t)id < tokens->count ? ((const meta_string *)tokens->values)[id].data : NULL;
}

bool pair_template_import(metadata *meta, const char *instruction, bool add_generation_prompt, error *err) {
    chat_template *chat = chat_template_load(meta, err);
    if (!chat)
        return false;
    renderer how = {chat,
                    {.add_generation_prompt = add_generation_prompt,
                     .bos_token = role_token(meta, KEY_BOS),
                     .eos_token = role_token(meta, KEY_EOS)}};
    pair_texts marks = slots, samples = probes;
    marks.instruction = samples.instruction =
        (meta_string){instruction, instruction ? strlen(instruction) : 0};
    bool ok = store(meta, PAIR_TEMPLATE_KEY, how, marks, samples, err);
    /* Without this one, a request's own instruction is refused. */
    if (ok)
        store(meta, INSTRUCTED_PAIR_TEMPLATE_KEY, how, slots, probes, NULL);
    chat_template_free(chat);
    return ok;
}
