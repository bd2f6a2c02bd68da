#include "chat/template_input.h"

#include "base/util.h"
#include "jinja/interpreter.h"
#include "jinja/str.h"

/* Added to the message that is to be continued, to find its end in the prompt. The trailing space shows
 * whether the template trims. */
static const char continue_tag[] = "CONTINUE_FINAL_MESSAGE_TAG ";

/* Templates build control tokens from roles ('<|' + role + '|>'), so these count as the template's own text.
 * Any other role stays masked: "end" must not become <|end|>. */
static const char *const known_roles[] = {"system",   "developer", "user",  "assistant",  "tool",
                                          "function", "ipython",   "model", "observation"};

static value masked_string(interpreter *interp, const char *text, size_t size) {
    value s = value_literal("");
    str_append_bytes(interp, &s, text, size, true);
    return s;
}

static value from_json(interpreter *interp, const json_t *json);

static value from_object(interpreter *interp, const json_t *object, bool keep_nulls) {
    value dict = value_empty(VALUE_DICT);
    const char *key;
    size_t size;
    json_t *member;
    json_object_keylen_foreach ((json_t *)object, key, size, member)
        if (keep_nulls || !json_is_null(member))
            dict_add(interp, &dict, masked_string(interp, key, size), from_json(interp, member));
    return dict;
}

static value from_json(interpreter *interp, const json_t *json) {
    if (!json || json_is_null(json))
        return value_empty(VALUE_NONE);
    if (json_is_string(json))
        return masked_string(interp, json_string_value(json), json_string_length(json));
    const char *digits = json_big_digits(json);
    if (digits)
        return (value){.kind = VALUE_BIG_INT, .text = digits, .count = strlen(digits)};
    if (json_is_number(json))
        return json_is_real(json) ? value_real(json_real_value(json)) : value_int(json_integer_value(json));
    if (json_is_boolean(json))
        return value_bool(json_is_true(json));
    interpreter_enter(interp);
    value v = json_is_object(json) ? from_object(interp, json, true) : value_empty(VALUE_LIST);
    for (size_t i = 0; i < json_array_size(json); i++)
        list_push(interp, &v, from_json(interp, json_array_get(json, i)));
    interpreter_leave(interp);
    return v;
}

/* Templates read a message's reasoning as `reasoning_content` or `thinking`, whichever name it came under. */
static value alias_reasoning(interpreter *interp, value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    value reasoning = value_empty(VALUE_ABSENT), aliased = value_empty(VALUE_DICT);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        reasoning = value_or(reasoning, dict_get(interp, message, value_literal(names[i])));
    if (reasoning.kind == VALUE_ABSENT)
        return message;
    dict_add(interp, &aliased, value_literal("thinking"), reasoning);
    for (size_t i = 0; i < message.count; i++)
        dict_set(interp, &aliased, message.items[2 * i], message.items[2 * i + 1]);
    dict_set(interp, &aliased, value_literal("reasoning_content"), reasoning);
    return aliased;
}

static void wrap_content(interpreter *interp, value *message) {
    value key = value_literal("content"), text = dict_get(interp, *message, key);
    if (text.kind != VALUE_STRING)
        return;
    value part = value_empty(VALUE_DICT), parts = value_empty(VALUE_LIST);
    dict_add(interp, &part, value_literal("type"), value_literal("text"));
    dict_add(interp, &part, value_literal("text"), text);
    list_push(interp, &parts, part);
    dict_set(interp, message, key, parts);
}

static value read_messages(interpreter *interp, const json_t *json, bool as_parts) {
    if (!json_array_size(json))
        interpreter_fail(interp, "messages must be an array with at least one message");
    value messages = value_empty(VALUE_LIST);
    for (size_t i = 0; i < json_array_size(json); i++) {
        if (!json_is_object(json_array_get(json, i)))
            interpreter_fail(interp, "messages[%zu] must be an object", i);
        value message = alias_reasoning(interp, from_object(interp, json_array_get(json, i), false));
        value role = dict_get(interp, message, value_literal("role"));
        for (size_t r = 0; r < COUNT_OF(known_roles); r++)
            if (value_is_word(role, known_roles[r]))
                dict_set(interp, &message, value_literal("role"), value_literal(known_roles[r]));
        if (as_parts)
            wrap_content(interp, &message);
        list_push(interp, &messages, message);
    }
    return messages;
}

static value read_tools(interpreter *interp, const json_t *json) {
    value tools = from_json(interp, json);
    if (tools.kind != VALUE_NONE && tools.kind != VALUE_LIST)
        interpreter_fail(interp, "tools must be an array");
    for (size_t i = 0; i < tools.count; i++)
        if (tools.items[i].kind != VALUE_DICT)
            interpreter_fail(interp, "tools[%zu] must be an object", i);
    return tools;
}

/* Tags the message's content, or its last text part, and returns that text as it was. */
static value tag_message(interpreter *interp, value holder) {
    value key = value_literal("content"), text = dict_get(interp, holder, key), parts = text;
    for (size_t i = parts.kind == VALUE_LIST ? parts.count : 0; i-- > 0 && text.kind != VALUE_STRING;) {
        holder = parts.items[i];
        key = value_literal("text");
        text = holder.kind == VALUE_DICT ? dict_get(interp, holder, key) : parts;
    }
    if (text.kind != VALUE_STRING)
        interpreter_fail(interp,
                         "continue_final_message is set, but the final message has no text to continue");
    value tagged = value_hold(interp, text);
    str_append_word(interp, &tagged, continue_tag);
    dict_set(interp, &holder, key, tagged);
    return text;
}

static value cut_at_tag(interpreter *interp, value prompt, value continued) {
    value spaces = value_empty(VALUE_ABSENT),
          tag = str_strip(interp, value_literal(continue_tag), spaces, SIDE_RIGHT);
    size_t at = str_find_last(interp, prompt, tag);
    if (at == STR_NOT_FOUND ||
        str_find(interp, prompt, str_strip(interp, continued, spaces, SIDE_BOTH), 0) == STR_NOT_FOUND)
        interpreter_fail(
            interp, "continue_final_message is set, but the template drops or changes the final message");
    bool trimmed = at + tag.count == prompt.count || prompt.text[at + tag.count] != ' ';
    prompt.count = at;
    return trimmed ? str_strip(interp, prompt, spaces, SIDE_RIGHT) : prompt;
}

static void set_default(interpreter *interp, value *variables, const char *name, value v) {
    if (dict_get(interp, *variables, value_literal(name)).kind == VALUE_ABSENT)
        dict_add(interp, variables, value_literal(name), v);
}

static void set_special_tokens(interpreter *interp, value *variables, const chat_input *input,
                               const template_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        if (*tokens->items[i].text)
            set_default(interp, variables, tokens->items[i].name, value_literal(tokens->items[i].text));
    if (input->bos_token && !template_tokens_find(tokens, "bos_token"))
        set_default(interp, variables, "bos_token", value_literal(input->bos_token));
    if (input->eos_token && !template_tokens_find(tokens, "eos_token"))
        set_default(interp, variables, "eos_token", value_literal(input->eos_token));
}

static value make_scope(interpreter *interp, const chat_input *input, const template_tokens *tokens,
                        value messages) {
    if (input->variables && !json_is_object(input->variables))
        interpreter_fail(interp, "the template's variables must be an object");
    value variables = from_object(interp, input->variables, true);
    dict_set(interp, &variables, value_literal("messages"), messages);
    dict_set(interp, &variables, value_literal("tools"), read_tools(interp, input->tools));
    dict_set(interp, &variables, value_literal("add_generation_prompt"),
             value_bool(input->add_generation_prompt));
    set_default(interp, &variables, "documents", value_empty(VALUE_NONE));
    set_special_tokens(interp, &variables, input, tokens);
    value scope = namespace_create(interp, value_empty(VALUE_ABSENT));
    value_store(interp, &scope.items[0], variables);
    return scope;
}

/* The step limit grows with the request's size, measured by the steps that reading it took. That stops a
 * runaway template soon, and leaves room for templates that are quadratic in the messages. */
static value render_request(interpreter *interp, const node *statements, const chat_input *input,
                            const template_tokens *tokens, value messages) {
    value scope = make_scope(interp, input, tokens, messages);
    uint64_t earned = TEMPLATE_FREE_STEPS + (uint64_t)interp->steps * TEMPLATE_STEPS_PER_INPUT_STEP;
    interp->step_limit = MIN(earned, interp->step_limit);
    return jinja_render(interp, statements, scope);
}

value conversation_render(interpreter *interp, const node *statements, const chat_input *input,
                          const template_tokens *tokens, bool as_parts) {
    value messages = read_messages(interp, input->messages, as_parts);
    if (!input->continue_final_message)
        return render_request(interp, statements, input, tokens, messages);
    if (input->add_generation_prompt)
        interpreter_fail(interp, "continue_final_message and add_generation_prompt are both set; choose one");
    value continued = tag_message(interp, messages.items[messages.count - 1]);
    value prompt = render_request(interp, statements, input, tokens, messages);
    interp->line = 0;
    return cut_at_tag(interp, prompt, continued);
}
