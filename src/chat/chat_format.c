#include "chat/chat_format.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "chat/parser.h"
#include "grammar/matcher.h"

/* Renders a conversation, which it takes over, and returns the text from `mark` on, or NULL. A template that
 * refuses the probe lacks what was probed for, which is no error. */
static const char *probe(const chat_template *chat, json_t *messages, const json_t *tools, const char *mark,
                         chat_prompt *prompt) {
    chat_input input = {.messages = messages, .tools = tools, .bos_token = "", .eos_token = ""};
    error ignored;
    bool rendered = messages && chat_template_render(chat, &input, prompt, &ignored);
    json_decref(messages);
    return rendered ? strstr(buffer_text(&prompt->text), mark) : NULL;
}

static json_t *message(const char *role, const char *content) {
    return json_pack("{s:s, s:s}", "role", role, "content", content);
}

/* Whether parsing the text with this syntax gives the arguments back. */
static bool reads_back(const call_syntax *syntax, const char *text, json_t *tools, const json_t *arguments) {
    if (syntax->evidence && !strstr(text, syntax->evidence))
        return false;
    chat_format plain = {0};
    reply_plan plan = {.format = &plain, .calls = syntax, .tools = tools};
    reply_parser parser = {.plan = &plan};
    reply_parser_add_text(&parser, text, strlen(text));
    reply_parser_finish(&parser);
    bool same = false;
    for (size_t i = 0; i < parser.parts.count && !same; i++) {
        const reply_part *part = &parser.parts.items[i];
        json_t *found = part->kind == PART_CALL ? reply_part_arguments(part) : NULL;
        same = json_equal(found, arguments);
        json_decref(found);
    }
    reply_parser_free(&parser);
    return same;
}

static json_t *sample_call(const template_traits *traits, const char *id, json_t *arguments) {
    json_t *call = json_pack("{s:s, s:s, s:[{s:s, s:s, s:{s:s, s:O}}]}", "role", "assistant", "content", "",
                             "tool_calls", "id", id, "type", "function", "function", "name", "locate",
                             "arguments", arguments);
    if (traits->needs_reasoning)
        json_put(&call, "reasoning_content", json_string(""));
    traits_fit_calls(traits, &call);
    return call;
}

/* A template has the syntax that reads its sample call back. One that writes no calls has the generic syntax
 * if it lists the tools and asks for that syntax. */
static void probe_calls(chat_format *format, const chat_template *chat, const char *id) {
    const template_traits *traits = &format->traits[1];
    json_t *arguments = json_pack("{s:s}", "city", "Lima");
    json_t *tools =
        json_pack("[{s:s, s:{s:s, s:s, s:{s:s, s:{s:{s:s, s:s}}, s:[s]}}}]", "type", "function", "function",
                  "name", "locate", "description", "TOOL_NOTE", "parameters", "type", "object", "properties",
                  "city", "type", "string", "description", "a", "required", "city");
    json_t *messages = json_pack("[o, o, {s:s, s:s, s:s, s:s}]", message("user", "QUESTION"),
                                 sample_call(traits, id, arguments), "role", "tool", "tool_call_id", id,
                                 "name", "locate", "content", "b");
    chat_prompt prompt = {0};
    const char *rest = probe(chat, messages, tools, "QUESTION", &prompt), *whole = buffer_text(&prompt.text);
    format->lists_tools = rest && strstr(whole, "TOOL_NOTE");
    for (const call_syntax *row = call_syntaxes; rest && row->name && !format->spelled_calls; row++)
        if ((format->lists_tools || row->in_messages) && reads_back(row, rest, tools, arguments))
            format->spelled_calls = row;
    if (!format->spelled_calls && format->lists_tools && traits->no_calls &&
        strstr(whole, call_syntaxes->open.forms[0]) && strstr(whole, "\"arguments\""))
        format->spelled_calls = call_syntaxes;
    chat_prompt_free(&prompt);
    json_decref(tools);
    json_decref(arguments);
}

/* A model that was fine-tuned to think often keeps the template of one that wasn't. */
static const thinking_syntax *find_thinking(const chat_template *chat, const tokenizer *tok, bool *guessed) {
    const thinking_syntax *in_vocabulary = NULL;
    for (const thinking_syntax *row = thinking_syntaxes; row->markers[0]; row++) {
        size_t tokens = 0;
        for (size_t i = 0; i < COUNT_OF(row->markers); i++) {
            const char *marker = row->markers[i];
            if (strstr(chat_template_source(chat, false), marker) ||
                strstr(chat_template_source(chat, true), marker))
                return row;
            tokens += tokenizer_find(tok, marker, strlen(marker)) != TOKEN_NONE;
        }
        if (tokens == COUNT_OF(row->markers) && !in_vocabulary)
            in_vocabulary = row;
    }
    *guessed = in_vocabulary != NULL;
    return in_vocabulary;
}

static bool study(chat_format *format, const chat_template *chat) {
    format->spelled_thinking = find_thinking(chat, format->tok, &format->thinking_guessed);
    if (format->spelled_thinking)
        format->thinking = *format->spelled_thinking;
    format->takes_effort = traits_reads_effort(chat);
    traits_probe_efforts(chat, format->efforts);
    format->traits[0] = traits_probe(chat, false);
    format->traits[1] = traits_probe(chat, true);
    probe_calls(format, chat, "a1b2c3d4e");
    if (!format->spelled_calls)
        probe_calls(format, chat, "functions.locate:0");
    const call_syntax *found = format->spelled_calls;
    log_line(LOG_DETAIL, "tool calls: %s", found ? found->name : "generic");
    if (found)
        format->calls = *found;
    thinking_syntax *thinking = &format->thinking;
    call_syntax *calls = &format->calls;
    phrase *phrases[] = {&thinking->open, &thinking->close,  &thinking->answer, &calls->open,  &calls->head,
                         &calls->middle,  &calls->tail,      &calls->between,   &calls->close, &calls->key,
                         &calls->value,   &calls->value_end, &calls->quote,     &calls->repeat};
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (!phrase_resolve(phrases[i], format->tok, &format->symbols, &format->mem))
            return false;
    return true;
}

chat_format *chat_format_create(const tokenizer *tok, const chat_template *chat, error *err) {
    chat_format *format = malloc(sizeof *format);
    if (format) {
        *format = (chat_format){.tok = tok, .lock = PTHREAD_MUTEX_INITIALIZER};
        if (!chat || study(format, chat))
            return format;
    }
    chat_format_free(format);
    fail_memory(err);
    return NULL;
}

void chat_format_free(chat_format *format) {
    if (!format)
        return;
    if (format->trie)
        token_trie_free(format->trie);
    pthread_mutex_destroy(&format->lock);
    arena_free(&format->mem);
    free(format);
}

const token_trie *chat_format_trie(chat_format *format, error *err) {
    pthread_mutex_lock(&format->lock);
    if (!format->trie)
        format->trie = token_trie_create(format->tok, err);
    const token_trie *trie = format->trie;
    pthread_mutex_unlock(&format->lock);
    return trie;
}
