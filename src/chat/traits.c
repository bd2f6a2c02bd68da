#include "chat/traits.h"

#include <stdio.h>
#include <string.h>

#include "chat/history.h"

#define TOOL_NAME "sample_tool"
#define NO_SUCH_EFFORT "unheard_of"

/* A conversation in which each text is a numbered mark. */
typedef struct sample {
    json_t *messages;
    int marks, calls, results;
} sample;

static json_t *next_mark(sample *s) {
    return json_sprintf("MARK%d", s->marks++);
}

/* Some templates insist on nine characters. */
static json_t *call_id(int number) {
    return json_sprintf("call%05d", number);
}

static json_t *calling(sample *s, bool has_text, int count) {
    json_t *text = has_text ? next_mark(s) : json_string(""), *calls = json_array();
    for (int i = 0; i < count; i++)
        calls = json_appended(calls, json_pack("{s:o, s:s, s:{s:s, s:{s:o}}}", "id", call_id(s->calls++),
                                               "type", "function", "function", "name", TOOL_NAME, "arguments",
                                               "key", next_mark(s)));
    return json_pack("{s:s, s:o, s:o}", "role", "assistant", "content", text, "tool_calls", calls);
}

static json_t *sample_message(sample *s, char kind) {
    json_t *message;
    switch (kind) {
    case 'c':
    case 'p':
    case 't':
        return calling(s, kind == 't', kind == 'p' ? 2 : 1);
    case 'f':
        message = calling(s, false, 1);
        json_object_set_new(
            function_member(json_array_get(json_member(message, "tool_calls"), 0), "arguments"), "flag",
            json_false());
        return message;
    case 'b':
        message = calling(s, true, 1);
        json_put(&message, "reasoning_content", json_string("Hm."));
        return message;
    case 'r':
        return json_pack("{s:s, s:o, s:s, s:o}", "role", "tool", "tool_call_id", call_id(s->results++),
                         "name", TOOL_NAME, "content", next_mark(s));
    case 'e':
        return json_pack("{s:s, s:s}", "role", "assistant", "content", "");
    default:
        return json_pack("{s:s, s:o}", "role",
                         kind == 's'   ? "system"
                         : kind == 'u' ? "user"
                                       : "assistant",
                         "content", next_mark(s));
    }
}

typedef struct prober {
    const chat_template *chat;
    json_t *tools, *variables;
    chat_prompt prompt;   /* of the last sample */
    template_traits form; /* only what changes the form of the samples' messages */
} prober;

void traits_fit_calls(const template_traits *traits, json_t **message) {
    const json_t *calls = json_member(*message, "tool_calls");
    for (size_t i = 0; traits->text_arguments && i < json_array_size(calls); i++) {
        json_t *function = json_object_get(json_array_get(calls, i), "function");
        buffer text = {0};
        json_write(&text, json_object_get(function, "arguments"), 0);
        json_t *written = text.failed ? NULL : json_text(buffer_text(&text), text.size);
        buffer_free(&text);
        if (json_object_set_new(function, "arguments", written) != 0) {
            json_decref(*message);
            *message = NULL;
            return;
        }
    }
}

/* `kinds` has a letter for each message: s system, u user, a assistant, e an empty assistant message, c a
 * call, f a call with a false argument, p two calls, t text and a call, b reasoning, text and a call, r a
 * result. */
static bool takes(prober *p, const char *kinds) {
    sample s = {.messages = json_array()};
    for (; *kinds; kinds++) {
        json_t *message = sample_message(&s, *kinds);
        if (p->form.needs_reasoning)
            message_ensure_reasoning(&message);
        traits_fit_calls(&p->form, &message);
        s.messages = json_appended(s.messages, message);
    }
    chat_input input = {.messages = s.messages,
                        .tools = p->tools,
                        .variables = p->variables,
                        .add_generation_prompt = true,
                        .bos_token = "",
                        .eos_token = ""};
    error ignored;
    const char *rest =
        chat_template_render(p->chat, &input, &p->prompt, &ignored) ? buffer_text(&p->prompt.text) : NULL;
    for (int i = 0; rest && i < s.marks; i++) {
        char mark[16];
        snprintf(mark, sizeof mark, "MARK%d", i);
        rest = strstr(rest, mark);
    }
    json_decref(s.messages);
    return rest;
}

/* The text after the user's message is the same for an answer and for a call, up to where the lead starts. */
static void find_call_lead(prober *p, template_traits *out) {
    if (!takes(p, "ua"))
        return;
    buffer answered = p->prompt.text;
    p->prompt.text = (buffer){0};
    const char *answer = strstr(answered.data, "MARK0");
    const char *lead = takes(p, "ucr") ? strstr(p->prompt.text.data, "MARK0") : NULL;
    size_t opening = (size_t)(strstr(answer, "MARK1") - answer);
    const char *name = lead && strncmp(lead, answer, opening) == 0 ? strstr(lead + opening, TOOL_NAME) : NULL;
    if (name && (size_t)(name - lead) - opening < sizeof out->call_lead)
        memcpy(out->call_lead, lead + opening, (size_t)(name - lead) - opening);
    buffer_free(&answered);
}

/* False if the template takes calls in no form. */
static bool find_call_form(prober *p) {
    p->form.text_arguments = !takes(p, "ucr");
    bool taken = takes(p, "ucr");
    p->form.text_arguments &= taken;
    return taken;
}

static void probe_calls(prober *p, template_traits *out) {
    out->text_arguments = p->form.text_arguments;
    out->python_constants = takes(p, "ufr") && strstr(strstr(p->prompt.text.data, "MARK0"), "False");
    out->no_parallel_calls = !takes(p, "uprr");
    out->no_user_after_result = !takes(p, "ucru");
    out->no_text_with_calls = !takes(p, "utr");
    out->no_text_with_calls_and_reasoning = !out->no_text_with_calls && !takes(p, "ubr");
    if (out->no_text_with_calls)
        find_call_lead(p, out);
    if (!p->tools)
        return;
    /* Mistral Nemo drops the system message after a call, and Llama 3 takes any first message for a user's.
     */
    out->no_system |= !takes(p, "sucr");
    out->no_assistant_first |= !takes(p, "crau");
}

template_traits traits_probe(const chat_template *chat, bool with_tools) {
    prober p = {.chat = chat};
    if (with_tools)
        p.tools =
            json_pack("[{s:s, s:{s:s, s:s, s:{s:s, s:{s:{s:s, s:s}}, s:[s]}}}]", "type", "function",
                      "function", "name", TOOL_NAME, "description", "A tool.", "parameters", "type", "object",
                      "properties", "key", "type", "string", "description", "A key.", "required", "key");
    template_traits out = {0};
    if (takes(&p, "u")) {
        p.form.needs_reasoning = !takes(&p, "uau");
        out.needs_reasoning = p.form.needs_reasoning = p.form.needs_reasoning && takes(&p, "uau");
        out.no_system = !takes(&p, "su");
        out.no_late_system = !takes(&p, "suasu") || !takes(&p, "sus");
        out.no_repeated_user = !takes(&p, "uu");
        out.no_assistant_first = !takes(&p, "au");
        out.no_system_alone = !takes(&p, "s");
        out.no_empty_message = !takes(&p, "ueu");
        out.no_calls = !find_call_form(&p);
        if (!out.no_calls)
            probe_calls(&p, &out);
    }
    chat_prompt_free(&p.prompt);
    json_decref(p.tools);
    return out;
}

bool traits_reads_effort(const chat_template *chat) {
    const char *source = chat_template_source(chat, false);
    return strstr(source, "reasoning_effort") || strstr(source, "reasoning_strength");
}

void traits_put_effort(json_t **variables, const char *word) {
    json_put(variables, "reasoning_effort", json_string(word));
    json_put(variables, "reasoning_strength", json_string(word));
}

static bool takes_effort(prober *p, const char *word) {
    bool thinks = strcmp(word, "none") != 0;
    p->variables = json_pack("{s:b, s:b}", "enable_thinking", thinks, "thinking", thinks);
    traits_put_effort(&p->variables, word);
    bool taken = takes(p, "u");
    json_decref(p->variables);
    return taken;
}

static bool is_quoted_in(const char *source, const char *word) {
    char single[16], twice[16];
    snprintf(single, sizeof single, "'%s'", word);
    snprintf(twice, sizeof twice, "\"%s\"", word);
    return strstr(source, single) || strstr(source, twice);
}

/* Of two that are equally near, the higher one. -1 if none is known. */
static int nearest_rank(const bool known[EFFORT_COUNT], int rank) {
    for (int distance = 0; distance < EFFORT_COUNT; distance++) {
        if (rank + distance < EFFORT_COUNT && known[rank + distance])
            return rank + distance;
        if (rank - distance > EFFORT_NONE && known[rank - distance])
            return rank - distance;
    }
    return -1;
}

/* A template refuses the words that it does not know, or prints any word, or ignores those that it does not
 * name. The second kind is taken to know the usual three. For the third, an effort below all that it names
 * is left alone: such a template names only what asks for more than its default. */
void traits_probe_efforts(const chat_template *chat, const char *nearest[EFFORT_COUNT]) {
    const char *source = chat_template_source(chat, false);
    prober p = {.chat = chat};
    bool reads = traits_reads_effort(chat), refuses = reads && !takes_effort(&p, NO_SUCH_EFFORT);
    bool prints = reads && !refuses && strstr(buffer_text(&p.prompt.text), NO_SUCH_EFFORT);
    bool known[EFFORT_COUNT] = {0}, any_below = false;
    for (int rank = 0; reads && rank < EFFORT_COUNT; rank++) {
        const char *word = effort_word(rank);
        bool named = is_quoted_in(source, word), usual = rank >= EFFORT_LOW && rank <= EFFORT_HIGH;
        known[rank] =
            (named || (refuses && rank != EFFORT_NONE) || (prints && usual)) && takes_effort(&p, word);
    }
    for (int rank = EFFORT_NONE + 1; rank < EFFORT_COUNT; rank++) {
        int found = refuses || prints || any_below ? nearest_rank(known, rank) : -1;
        nearest[rank] = effort_word(found < 0 ? rank : found);
        any_below |= known[rank];
    }
    nearest[EFFORT_NONE] = known[EFFORT_NONE] ? effort_word(EFFORT_NONE) : nearest[EFFORT_LOW];
    chat_prompt_free(&p.prompt);
}
