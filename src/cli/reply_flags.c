#include "cli/reply_flags.h"

#include <limits.h>
#include <string.h>

#include "base/file.h"

enum {
    GRAMMAR_FILE_LIMIT = 8 << 20,
};

#define FIELD(name) .offset = offsetof(reply_flags, name)

const option thinking_flag_group[] = {
    {"--reasoning -rea", "auto|off|on", "whether the model thinks (default: auto, as its template has it)",
     OPTION_CHOICE, FIELD(thinking)},
    {"--reasoning-effort", "WORD", REPLY_EFFORTS, OPTION_TEXT, FIELD(effort)},
    {"--reasoning-budget --thinking-budget", "N", "the most tokens of thinking (default: -1, no limit)",
     OPTION_INT, FIELD(thinking_budget), .min = -1, .max = INT_MAX},
    {"--chat-template-kwargs", "JSON", "an object of variables for the chat template", OPTION_TEXT,
     FIELD(variables)},
    {0},
};

const option reply_flag_group[] = {
    {"-j --json-schema", "SCHEMA", "the answer is JSON that fits this schema", OPTION_TEXT, FIELD(schema)},
    {"--schema -jf --json-schema-file", "FILE", "the same, from a file", OPTION_TEXT, FIELD(schema_file)},
    {"--grammar", "GBNF", "the answer fits this grammar", OPTION_TEXT, FIELD(grammar)},
    {"--grammar-file", "FILE", "the same, from a file", OPTION_TEXT, FIELD(grammar_file)},
    {"--regex", "PATTERN", "the whole answer matches this", OPTION_TEXT, FIELD(regex)},
    {.kind = OPTION_GROUP, .group = thinking_flag_group},
    {0},
};

static bool read_schema(const reply_flags *flags, reply_config *out, error *err) {
    const char *name = flags->schema ? "--json-schema" : flags->schema_file;
    out->schema = flags->schema ? json_parse(flags->schema, strlen(flags->schema), name, err)
                                : json_read_file(name, err);
    out->options.answer = (constraint){.kind = CONSTRAINT_SCHEMA, .name = name, .schema = out->schema};
    return out->schema != NULL;
}

static bool read_constraint(const reply_flags *flags, reply_config *out, error *err) {
    int given =
        !!flags->schema + !!flags->schema_file + !!flags->grammar + !!flags->grammar_file + !!flags->regex;
    if (given != 1)
        return !given || fail_as(err, ERROR_USAGE, "give only one schema, grammar or regex");
    if (flags->schema || flags->schema_file)
        return read_schema(flags, out, err);
    constraint *answer = &out->options.answer;
    answer->kind = flags->regex ? CONSTRAINT_REGEX : CONSTRAINT_GBNF;
    if (flags->grammar_file) {
        answer->name = flags->grammar_file;
        if (!file_read_text(&out->source, flags->grammar_file, GRAMMAR_FILE_LIMIT, err))
            return false;
    } else {
        answer->name = flags->regex ? "--regex" : "--grammar";
        buffer_puts(&out->source, flags->regex ? flags->regex : flags->grammar);
    }
    answer->source = (meta_string){buffer_text(&out->source), out->source.size};
    return buffer_ok(&out->source, err);
}

static bool read_variables(const char *text, reply_config *out, error *err) {
    out->variables = json_parse(text, strlen(text), "--chat-template-kwargs", err);
    return out->variables && (json_is_object(out->variables) ||
                              fail_as(err, ERROR_USAGE, "--chat-template-kwargs must be a JSON object"));
}

bool reply_flags_read(const reply_flags *flags, reply_config *out, error *err) {
    if (flags->effort && reply_effort_tokens(flags->effort) < 0)
        return fail_as(err, ERROR_USAGE, "--reasoning-effort must be " REPLY_EFFORTS);
    out->options.effort = flags->effort;
    out->options.thinking = flags->thinking;
    out->options.limits_thinking = flags->thinking_budget >= 0;
    out->options.thinking_budget = flags->thinking_budget;
    return read_constraint(flags, out, err) &&
           (!flags->variables || read_variables(flags->variables, out, err));
}

void reply_config_free(reply_config *config) {
    json_decref(config->variables);
    json_decref(config->schema);
    buffer_free(&config->source);
}
