/* What a request wants of its reply: tools, a constraint and thinking. */
#include "server/conversation.h"

#include <limits.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "server/fields.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/"

enum {
    MAX_TOOLS = 1024,
    MAX_NAME_SIZE = 128,
};

static json_t *find_tool(const api_request *out, const char *name) {
    return json_object_get(out->tools_by_name, name);
}

static json_t *make_tool(const char *name, const json_t *definition, const char *schema_key, bool deferred,
                         problem *why) {
    const char *description = "";
    const json_t *schema = NULL;
    bool strict = false, asks_to_defer = false;
    if (!name || !*name || strlen(name) > MAX_NAME_SIZE || name[strspn(name, NAME_CHARACTERS)]) {
        refuse_field(why, "name", "must be 1 to %d letters, digits or any of _-.:/", MAX_NAME_SIZE);
        return NULL;
    }
    if (!field_string(definition, "description", &description, why) ||
        !field_object(definition, schema_key, &schema, why) ||
        !field_bool(definition, "strict", &strict, why) ||
        !field_bool(definition, "defer_loading", &asks_to_defer, why))
        return NULL;
    json_t *parameters = json_object_size(schema) ? json_incref((json_t *)schema)
                                                  : json_pack("{s:s, s:{}}", "type", "object", "properties");
    json_t *tool =
        json_pack("{s:s, s:{s:s, s:s, s:o, s:o*}, s:o*}", "type", "function", "function", "name", name,
                  "description", description, "parameters", parameters, "strict", strict ? json_true() : NULL,
                  "defer_loading", deferred || asks_to_defer ? json_true() : NULL);
    if (!tool)
        refuse_memory(why);
    return tool;
}

/* Takes over the tool. */
static bool append_tool(api_request *out, json_t *tool, problem *why) {
    json_t **tools = &out->wanted.tools;
    bool indexed = json_object_set(out->tools_by_name, function_name(tool), tool) == 0;
    *tools = json_appended(*tools ? *tools : json_array(), tool);
    if (json_array_size(*tools) > MAX_TOOLS)
        return refuse_field(why, "name", "is one tool more than the %d that a request may have", MAX_TOOLS);
    return (*tools && indexed) || refuse_memory(why);
}

bool conversation_add_tool(api_request *out, const char *name, const json_t *definition,
                           const char *schema_key, problem *why) {
    if (name && find_tool(out, name))
        return refuse_field(why, "name", "is '%s', like that of an earlier tool", name);
    json_t *tool = make_tool(name, definition, schema_key, false, why);
    return tool && append_tool(out, tool, why);
}

bool conversation_load_tool(api_request *out, const char *name, const json_t *definition,
                            const char *schema_key, problem *why) {
    json_t *tool = make_tool(name, definition, schema_key, true, why);
    json_t *known = tool ? find_tool(out, name) : NULL;
    if (!known)
        return tool && append_tool(out, tool, why);
    bool ok = !json_member(known, "defer_loading") || json_object_update(known, tool) == 0;
    json_decref(tool);
    return ok || refuse_memory(why);
}

/* Only the first mention of a tool has its definition. Otherwise a small request could make a huge prompt. */
json_t *conversation_describe_tool(api_request *out, const char *name) {
    const json_t *tool = find_tool(out, name);
    if (!tool)
        return json_sprintf("The tool %s is not available.", name);
    if (out->wanted.allowed && json_object_set_new(out->wanted.allowed, name, json_true()) != 0)
        return NULL;
    json_t *function = json_member(tool, "function");
    if (json_object_get(out->described_tools, name) == function)
        return json_sprintf("You can call the tool %s, as described above.", name);
    buffer text = {0};
    buffer_puts(&text, "You can now call this tool: ");
    json_write(&text, function, 0);
    text.failed |= json_object_set(out->described_tools, name, function) != 0;
    json_t *line = text.failed ? NULL : json_text(text.data, text.size);
    buffer_free(&text);
    return line;
}

json_t *conversation_remove_tool(api_request *out, const char *name) {
    json_t **allowed = &out->wanted.allowed;
    if (!*allowed && !(*allowed = json_copy(out->tools_by_name)))
        return NULL;
    json_object_del(*allowed, name);
    return json_sprintf("The tool %s is no longer available.", name);
}

void conversation_list_deferred_tools(api_request *out) {
    for (size_t i = 0; i < json_array_size(out->wanted.tools); i++)
        json_object_del(json_array_get(out->wanted.tools, i), "defer_loading");
}

bool conversation_skip_tool(const json_t *tool) {
    const char *type = json_member_string(tool, "type");
    log_line(LOG_NOTE, "a tool of the type '%.40s' can't be run here, and is left out", type ? type : "");
    return true;
}

bool conversation_choose_tool(api_request *out, const char *mode, const char *name, problem *why) {
    reply_options *wanted = &out->wanted;
    wanted->only_tool = name;
    if (name || strcmp(mode, "required") == 0)
        wanted->choice = TOOLS_REQUIRED;
    else if (strcmp(mode, "none") == 0)
        wanted->choice = TOOLS_NONE;
    else if (strcmp(mode, "auto") != 0)
        return refuse_field(why, "tool_choice", "must be auto, none, required or a named function");
    if (name && !find_tool(out, name))
        return refuse_field(why, "tool_choice", "names '%.100s', which is not among the tools", name);
    if (name && wanted->allowed && !json_object_get(wanted->allowed, name))
        return refuse_field(why, "tool_choice", "names '%.100s', which the messages remove", name);
    bool has_tools = wanted->allowed ? json_object_size(wanted->allowed) > 0 : wanted->tools != NULL;
    return has_tools || wanted->choice != TOOLS_REQUIRED ||
           refuse_field(why, "tool_choice", "requires a call, but there are no tools");
}

static const char *chosen_name(const json_t *choice) {
    return function_name(choice) ? function_name(choice) : json_member_string(choice, "name");
}

/* The prompt still lists every tool, so that it stays cached. Tools that the provider would run are ignored.
 */
static bool allow_tools(const json_t *choice, api_request *out, problem *why) {
    const json_t *list = json_member(choice, "tools");
    bool required = field_is(choice, "mode", "required");
    if (!json_is_array(list) || !(required || field_is(choice, "mode", "auto")))
        return refuse_field(why, "tool_choice", "needs the mode auto or required, and an array of tools");
    json_t **allowed = &out->wanted.allowed;
    *allowed = json_object();
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *tool = json_array_get(list, i);
        const char *name = chosen_name(tool);
        if (!name && json_member_string(tool, "type") && !field_is(tool, "type", "function"))
            continue;
        if (!name || !find_tool(out, name))
            return refuse_field(why, "tool_choice", "allows '%.100s', which is not among the tools",
                                name ? name : "");
        json_put(allowed, name, json_true());
    }
    if (!*allowed)
        return refuse_memory(why);
    if (required && !json_object_size(*allowed))
        return refuse_field(why, "tool_choice", "requires a call, but allows no tool");
    return conversation_choose_tool(out,
                                    required                     ? "required"
                                    : json_object_size(*allowed) ? "auto"
                                                                 : "none",
                                    NULL, why);
}

bool conversation_read_choice(const json_t *body, api_request *out, problem *why) {
    const json_t *choice = json_member(body, "tool_choice");
    const char *mode = json_is_string(choice) ? json_string_value(choice) : "";
    bool parallel = true;
    if (!field_bool(body, "parallel_tool_calls", &parallel, why))
        return false;
    out->wanted.single_call = !parallel;
    const json_t *nested = json_member(choice, "allowed_tools");
    if (field_is(choice, "type", "allowed_tools"))
        return allow_tools(nested ? nested : choice, out, why);
    return !choice || conversation_choose_tool(out, mode, chosen_name(choice), why);
}

static bool set_constraint(api_request *out, constraint_kind kind, const json_t *value, const char *field,
                           problem *why) {
    constraint *answer = &out->wanted.answer;
    bool is_text = kind == CONSTRAINT_GBNF || kind == CONSTRAINT_REGEX;
    if (answer->kind != CONSTRAINT_NONE)
        return refuse_field(why, field, "can't go with '%s'; give one of them", answer->name);
    if (is_text && !json_is_string(value))
        return refuse_field(why, field, "must be a string");
    if (kind == CONSTRAINT_SCHEMA && !json_is_object(value) && !json_is_boolean(value))
        return refuse_field(why, field, "needs a JSON Schema");
    *answer = (constraint){kind, field, value, {json_string_value(value), json_string_length(value)}};
    return true;
}

bool conversation_read_format(const json_t *format, const char *field, api_request *out, problem *why) {
    if (!format || field_is(format, "type", "text"))
        return true;
    const json_t *holder = json_member(format, "json_schema");
    const json_t *schema = json_member(holder ? holder : format, "schema");
    if (field_is(format, "type", "json_object"))
        return set_constraint(out, schema ? CONSTRAINT_SCHEMA : CONSTRAINT_OBJECT, schema, field, why);
    if (field_is(format, "type", "json_schema"))
        return set_constraint(out, CONSTRAINT_SCHEMA, schema, field, why);
    return refuse_field(why, field, "must have the type text, json_object or json_schema");
}

bool conversation_read_constraint(const json_t *body, api_request *out, problem *why) {
    static const struct {
        const char *name;
        constraint_kind kind;
    } fields[] = {{"json_schema", CONSTRAINT_SCHEMA}, {"guided_json", CONSTRAINT_SCHEMA},
                  {"grammar", CONSTRAINT_GBNF},       {"guided_grammar", CONSTRAINT_GBNF},
                  {"regex", CONSTRAINT_REGEX},        {"guided_regex", CONSTRAINT_REGEX}};
    if (!conversation_read_format(json_member(body, "response_format"), "response_format", out, why))
        return false;
    for (size_t i = 0; i < COUNT_OF(fields); i++) {
        const json_t *value = json_member(body, fields[i].name);
        if (value && !field_is(body, fields[i].name, "") &&
            !set_constraint(out, fields[i].kind, value, fields[i].name, why))
            return false;
    }
    return true;
}

bool conversation_read_thinking(const json_t *body, const json_t *holder, const char *key, api_request *out,
                                problem *why) {
    static const char *const budget_names[] = {"thinking_budget", "thinking_budget_tokens",
                                               "thinking_token_budget", "reasoning_budget_tokens"};
    reply_options *wanted = &out->wanted;
    wanted->thinking_budget = -1;
    for (size_t i = 0; i < COUNT_OF(budget_names); i++) {
        if (!field_int(body, budget_names[i], -1, INT_MAX, &wanted->thinking_budget, why))
            return false;
        out->has_budget |= json_member(body, budget_names[i]) != NULL;
    }
    wanted->limits_thinking = wanted->thinking_budget >= 0;
    if (!field_string(holder, key, &wanted->effort, why))
        return false;
    if (wanted->effort && reply_effort_tokens(wanted->effort) < 0)
        return refuse_field(why, key, "must be " REPLY_EFFORTS);
    return field_object(body, "chat_template_kwargs", &out->chat.variables, why);
}
