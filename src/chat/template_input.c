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

static value masked_string(interpreter *rt, const char *text, size_t size) {
    value s = value_literal("");
    str_append_bytes(rt, &s, text, size, true);
    return s;
}

static value from_json(interpreter *rt, const json_t *json);

static value from_object(interpreter *rt, const json_t *object, bool keep_nulls) {
    value dict = value_empty(VALUE_DICT);
    const char *key;
    size_t size;
    json_t *member;
    json_object_keylen_foreach ((json_t *)object, key, size, member)
        if (keep_nulls || !json_is_null(member))
            dict_add(rt, &dict, masked_string(rt, key, size), from_json(rt, member));
    return dict;
}

static value from_json(interpreter *rt, const json_t *json) {
    if (!json || json_is_null(json))
        return value_empty(VALUE_NONE);
    if (json_is_string(json))
        return masked_string(rt, json_string_value(json), json_string_length(json));
    const char *digits = json_big_digits(json);
    if (digits)
        return (value){.kind = VALUE_BIG_INT, .text = digits, .count = strlen(digits)};
    if (json_is_number(json))
        return json_is_real(json) ? value_real(json_real_value(json)) : value_int(json_integer_value(json));
    if (json_is_boolean(json))
        return value_bool(json_is_true(json));
    interpreter_enter(rt);
    value v = json_is_object(json) ? from_object(rt, json, true) : value_empty(VALUE_LIST);
    for (size_t i = 0; i < json_array_size(json); i++)
        list_push(rt, &v, from_json(rt, json_array_get(json, i)));
    interpreter_leave(rt);
    return v;
}

/* Templates read a message's reasoning as `reasoning_content` or `thinking`, whichever name it came under. */
static value alias_reasoning(interpreter *rt, value message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    value reasoning = value_empty(VALUE_ABSENT), aliased = value_empty(VALUE_DICT);
    for (size_t i = 0; i < COUNT_OF(names); i++)
        reasoning = value_or(reasoning, dict_get(rt, message, value_literal(names[i])));
    if (reasoning.kind == VALUE_ABSENT)
        return message;
    dict_add(rt, &aliased, value_literal("thinking"), reasoning);
    for (size_t i = 0; i < message.count; i++)
        dict_set(rt, &aliased, message.items[2 * i], message.items[2 * i + 1]);
    dict_set(rt, &aliased, value_literal("reasoning_content"), reasoning);
    return aliased;
}

static value read_messages(interpreter *rt, const json_t *json) {
    if (!json_array_size(json))
        interpreter_fail(rt, "messages must be an array with at least one message");
    value messages = value_empty(VALUE_LIST);
    for (size_t i = 0; i < json_array_size(json); i++) {
        if (!json_is_object(json_array_get(json, i)))
            interpreter_fail(rt, "messages[%zu] must be an object", i);
        value message = alias_reasoning(rt, from_object(rt, json_array_get(json, i), false));
        value role = dict_get(rt, message, value_literal("role"));
        for (size_t r = 0; r < COUNT_OF(known_roles); r++)
            if (value_is_word(role, known_roles[r]))
                dict_set(rt, &message, value_literal("role"), value_literal(known_roles[r]));
        list_push(rt, &messages, message);
    }
    return messages;
}

static value read_tools(interpreter *rt, const json_t *json) {
    value tools = from_json(rt, json);
    if (tools.kind != VALUE_NONE && tools.kind != VALUE_LIST)
        interpreter_fail(rt, "tools must be an array");
    for (size_t i = 0; i < tools.count; i++)
        if (tools.items[i].kind != VALUE_DICT)
            interpreter_fail(rt, "tools[%zu] must be an object", i);
    return tools;
}

/* Tags the message's content, or its last text part, and returns that text as it was. */
static value tag_message(interpreter *rt, value holder) {
    value key = value_literal("content"), text = dict_get(rt, holder, key), parts = text;
    for (size_t i = parts.kind == VALUE_LIST ? parts.count : 0; i-- > 0 && text.kind != VALUE_STRING;) {
        holder = parts.items[i];
        key = value_literal("text");
        text = holder.kind == VALUE_DICT ? dict_get(rt, holder, key) : parts;
    }
    if (text.kind != VALUE_STRING)
        interpreter_fail(rt, "continue_final_message is set, but the final message has no text to continue");
    value tagged = value_hold(rt, text);
    str_append_word(rt, &tagged, continue_tag);
    dict_set(rt, &holder, key, tagged);
    return text;
}

static value cut_at_tag(interpreter *rt, value prompt, value continued) {
    value spaces = value_empty(VALUE_ABSENT),
          tag = str_strip(rt, value_literal(continue_tag), spaces, SIDE_RIGHT);
    size_t at = str_find_last(rt, prompt, tag);
    if (at == STR_NOT_FOUND ||
        str_find(rt, prompt, str_strip(rt, continued, spaces, SIDE_BOTH), 0) == STR_NOT_FOUND)
        interpreter_fail(
            rt, "continue_final_message is set, but the template drops or changes the final message");
    bool trimmed = at + tag.count == prompt.count || prompt.text[at + tag.count] != ' ';
    prompt.count = at;
    return trimmed ? str_strip(rt, prompt, spaces, SIDE_RIGHT) : prompt;
}

static void set_default(interpreter *rt, value *variables, const char *name, value v) {
    if (dict_get(rt, *variables, value_literal(name)).kind == VALUE_ABSENT)
        dict_add(rt, variables, value_literal(name), v);
}

static void set_special_tokens(interpreter *rt, value *variables, const chat_input *input,
                               const template_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        if (*tokens->items[i].text)
            set_default(rt, variables, tokens->items[i].name, value_literal(tokens->items[i].text));
    if (input->bos_token && !template_tokens_find(tokens, "bos_token"))
        set_default(rt, variables, "bos_token", value_literal(input->bos_token));
    if (input->eos_token && !template_tokens_find(tokens, "eos_token"))
        set_default(rt, variables, "eos_token", value_literal(input->eos_token));
}

static value make_scope(interpreter *rt, const chat_input *input, const template_tokens *tokens,
                        value messages) {
    if (input->variables && !json_is_object(input->variables))
        interpreter_fail(rt, "the template's variables must be an object");
    value variables = from_object(rt, input->variables, true);
    dict_set(rt, &variables, value_literal("messages"), messages);
    dict_set(rt, &variables, value_literal("tools"), read_tools(rt, input->tools));
    dict_set(rt, &variables, value_literal("add_generation_prompt"),
             value_bool(input->add_generation_prompt));
    set_default(rt, &variables, "documents", value_empty(VALUE_NONE));
    set_special_tokens(rt, &variables, input, tokens);
    value scope = namespace_create(rt, value_empty(VALUE_ABSENT));
    value_store(rt, &scope.items[0], variables);
    return scope;
}

/* The step limit grows with the request's size, measured by the steps that reading it took. That stops a
 * runaway template soon, and leaves room for templates that are quadratic in the messages. */
static value render_request(interpreter *rt, const node *statements, const chat_input *input,
                            const template_tokens *tokens, value messages) {
    value scope = make_scope(rt, input, tokens, messages);
    uint64_t earned = TEMPLATE_FREE_STEPS + (uint64_t)rt->steps * TEMPLATE_STEPS_PER_INPUT_STEP;
    rt->step_limit = MIN(earned, rt->step_limit);
    return jinja_render(rt, statements, scope);
}

value conversation_render(interpreter *rt, const node *statements, const chat_input *input,
                          const template_tokens *tokens) {
    value messages = read_messages(rt, input->messages);
    if (!input->continue_final_message)
        return render_request(rt, statements, input, tokens, messages);
    if (input->add_generation_prompt)
        interpreter_fail(rt, "continue_final_message and add_generation_prompt are both set; choose one");
    value continued = tag_message(rt, messages.items[messages.count - 1]);
    value prompt = render_request(rt, statements, input, tokens, messages);
    rt->line = 0;
    return cut_at_tag(rt, prompt, continued);
}
