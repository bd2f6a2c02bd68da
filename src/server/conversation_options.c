/* What a request wants of its reply: tools, a constraint and thinking. */
#include "server/conversation.h"

#include <limits.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "server/fields.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/"
#define STRUCTURED "structured_outputs"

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

bool conversation_set_constraint(api_request *out, constraint_kind kind, const json_t *value,
                                 const char *field, problem *why) {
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
        return conversation_set_constraint(out, schema ? CONSTRAINT_SCHEMA : CONSTRAINT_OBJECT, schema, field,
                                           why);
    if (field_is(format, "type", "json_schema"))
        return conversation_set_constraint(out, CONSTRAINT_SCHEMA, schema, field, why);
    return refuse_field(why, field, "must have the type text, json_object or json_schema");
}

static void write_gbnf_literal(buffer *out, const json_t *text) {
    const char *bytes = json_string_value(text);
    buffer_putc(out, '"');
    for (size_t i = 0; i < json_string_length(text); i++) {
        if ((uint8_t)bytes[i] < ' ' || bytes[i] == '"' || bytes[i] == '\\')
            buffer_printf(out, "\\x%02x", bytes[i]);
        else
            buffer_putc(out, bytes[i]);
    }
    buffer_putc(out, '"');
}

/* The answer is exactly one of these strings. */
static bool read_choices(const json_t *choices, const char *field, api_request *out, problem *why) {
    uint64_t size = 0;
    bool ok = json_array_size(choices) > 0;
    for (size_t i = 0; ok && i < json_array_size(choices); i++) {
        ok = json_is_string(json_array_get(choices, i));
        size += strlen("\\x00") * json_string_length(json_array_get(choices, i)) + strlen(" | \"\"");
    }
    if (!(ok || refuse_field(why, field, "must be an array of at least one string")) ||
        !charge_or_refuse(2 * size, why))
        return false;
    buffer rules = {0};
    for (size_t i = 0; i < json_array_size(choices); i++) {
        buffer_puts(&rules, i ? " | " : "root ::= ");
        write_gbnf_literal(&rules, json_array_get(choices, i));
    }
    json_t *source =
        conversation_keep(out, rules.failed ? NULL : json_stringn_nocheck(rules.data, rules.size), why);
    buffer_free(&rules);
    return source && conversation_set_constraint(out, CONSTRAINT_GBNF, source, field, why);
}

/* CONSTRAINT_NONE stands for a list of choices. vLLM's clients may send a schema as its JSON text. */
static bool read_constraint_field(const json_t *value, constraint_kind kind, const char *field,
                                  api_request *out, problem *why) {
    if (!value || (json_is_string(value) && !json_string_length(value)) ||
        (kind == CONSTRAINT_OBJECT && json_is_false(value)))
        return true;
    if (kind == CONSTRAINT_NONE)
        return read_choices(value, field, out, why);
    if (kind == CONSTRAINT_OBJECT && !json_is_true(value))
        return refuse_field(why, field, "must be true or false");
    if (kind == CONSTRAINT_SCHEMA && json_is_string(value)) {
        error err;
        json_t *schema = json_parse(json_string_value(value), json_string_length(value), "its text", &err);
        if (!schema)
            return err.kind == ERROR_USAGE ? refuse_field(why, field, "needs a JSON Schema; %s", err.message)
                                           : refuse_error(why, &err);
        if (!(value = conversation_keep(out, schema, why)))
            return false;
    }
    return conversation_set_constraint(out, kind, kind == CONSTRAINT_OBJECT ? NULL : value, field, why);
}

bool conversation_read_constraint(const json_t *body, api_request *out, problem *why) {
    static const struct {
        const char *name;
        constraint_kind kind;
    } fields[] = {
        {"json_schema", CONSTRAINT_SCHEMA},
        {"guided_json", CONSTRAINT_SCHEMA},
        {STRUCTURED ".json", CONSTRAINT_SCHEMA},
        {"grammar", CONSTRAINT_GBNF},
        {"guided_grammar", CONSTRAINT_GBNF},
        {STRUCTURED ".grammar", CONSTRAINT_GBNF},
        {"regex", CONSTRAINT_REGEX},
        {"guided_regex", CONSTRAINT_REGEX},
        {STRUCTURED ".regex", CONSTRAINT_REGEX},
        {"guided_choice", CONSTRAINT_NONE},
        {STRUCTURED ".choice", CONSTRAINT_NONE},
        {STRUCTURED ".json_object", CONSTRAINT_OBJECT},
    };
    static const unsupported_field unsupported[] = {{"structural_tag", {NULL}},
                                                    {"whitespace_pattern", {NULL}},
                                                    {"disable_any_whitespace", {"false"}},
                                                    {"disable_additional_properties", {"false"}},
                                                    {0}};
    const json_t *structured = NULL;
    bool ok = conversation_read_format(json_member(body, "response_format"), "response_format", out, why) &&
              field_object(body, STRUCTURED, &structured, why) &&
              fields_check_unsupported(structured, unsupported, why);
    for (size_t i = 0; ok && i < COUNT_OF(fields); i++) {
        const char *name = fields[i].name, *dot = strchr(name, '.');
        ok = read_constraint_field(dot ? json_member(structured, dot + 1) : json_member(body, name),
                                   fields[i].kind, name, out, why);
    }
    return ok && (!json_object_size(structured) || out->wanted.answer.kind != CONSTRAINT_NONE ||
                  refuse_field(why, STRUCTURED, "needs one of json, json_object, regex, choice and grammar"));
}

void conversation_switch_thinking(api_request *out, bool on) {
    reply_options *wanted = &out->wanted;
    wanted->thinking = on ? THINKING_ON : THINKING_OFF;
    if (!on && !wanted->limits_thinking) {
        wanted->limits_thinking = true;
        wanted->thinking_budget = 0;
    }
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
