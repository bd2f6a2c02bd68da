#include "chat/prompt.h"

#include "base/report.h"
#include "chat/adapter.h"
#include "chat/history.h"

/* Templates have two names for the switch. The request's own variables override all three. */
static json_t *make_variables(const chat_format *format, const reply_options *options, const json_t *given) {
    json_t *variables = json_object();
    int rank = options->effort ? effort_rank(options->effort) : -1;
    if (options->thinking || rank >= 0) {
        bool thinks = options->thinking != THINKING_OFF && rank != EFFORT_NONE;
        json_put(&variables, "enable_thinking", json_boolean(thinks));
        json_put(&variables, "thinking", json_boolean(thinks));
    }
    if (rank >= 0)
        traits_put_effort(&variables, format->efforts[rank]);
    if (!given || json_object_update(variables, (json_t *)given) == 0)
        return variables;
    json_decref(variables);
    return NULL;
}

/* Leaves out the deferred tools, so that loading one does not change the prompt's start. If all are deferred
 * it lists them all, since a template explains how to call only when it has tools. */
static json_t *listed_tools(const json_t *tools) {
    json_t *eager = json_array(), *deferred = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_copy(json_array_get(tools, i));
        json_t **list = json_is_true(json_member(tool, "defer_loading")) ? &deferred : &eager;
        json_object_del(tool, "defer_loading");
        *list = json_appended(*list, tool);
    }
    bool has_eager = !eager || json_array_size(eager);
    json_decref(has_eager ? deferred : eager);
    return has_eager ? eager : deferred;
}

/* `input` has the normalised history and the listed tools. */
static bool render(const chat_format *format, const chat_template *chat, chat_input input, bool generic,
                   chat_prompt *out, error *err) {
    adapted_history adapted;
    bool ok = adapt_history(&adapted, format, input.messages, input.tools, generic) || fail_memory(err);
    input.messages = adapted.messages;
    input.tools = generic ? NULL : input.tools;
    ok = ok && chat_template_render(chat, &input, out, err) &&
         (adapted_history_place_preambles(&adapted, out) || fail_memory(err));
    adapted_history_free(&adapted);
    return ok;
}

static bool render_in_either_form(const chat_format *format, const chat_template *chat, chat_input input,
                                  bool *generic, chat_prompt *out, error *err) {
    *generic = !format->calls.name;
    if (render(format, chat, input, *generic, out, err))
        return true;
    /* A template may fail on a schema or a history that its authors did not foresee. */
    error again;
    if (*generic || !input.tools || !render(format, chat, input, true, out, &again))
        return false;
    log_line(LOG_WARN, "the chat template refused the tools or their calls, so they are in the generic form");
    *generic = true;
    return true;
}

bool reply_render_prompt(const chat_format *format, const chat_template *chat, const chat_input *input,
                         const reply_options *options, chat_prompt *out, reply_setting *setting, error *err) {
    json_t *history = history_normalise(input->messages, input->add_generation_prompt);
    json_t *variables = make_variables(format, options, input->variables);
    json_t *tools = options->tools ? listed_tools(options->tools) : NULL;
    chat_input normalised = *input;
    normalised.messages = history;
    normalised.variables = variables;
    normalised.tools = tools;
    bool ok = ((history && variables && (tools || !options->tools)) || fail_memory(err)) &&
              render_in_either_form(format, chat, normalised, &setting->generic_calls, out, err);
    json_decref(history);
    json_decref(variables);
    json_decref(tools);
    if (!ok)
        return false;
    reply_find_opening(format, input, out, setting);
    return true;
}
