/* ingot grammar: whether a text is one that constrained decoding could write. */
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/utf8.h"
#include "cli/command.h"
#include "grammar/matcher.h"

enum {
    GRAMMAR_LIMIT = 16 << 20,
    TEXT_LIMIT = 256 << 20,
    EXCERPT_SIZE = 24,
};

typedef struct grammar_arguments {
    const char *schema_file, *schema, *gbnf_file, *gbnf, *regex, *file;
    bool any_object, lenient, in_order, json;
} grammar_arguments;

#define FIELD(name) .offset = offsetof(grammar_arguments, name)

static const option options[] = {
    {"--schema --json-schema-file -jf", "FILE", "a JSON Schema", OPTION_TEXT, FIELD(schema_file)},
    {"-j --json-schema", "JSON", "a JSON Schema, written out", OPTION_TEXT, FIELD(schema)},
    {"--json-object", NULL, "any JSON object", OPTION_FLAG, FIELD(any_object)},
    {"--gbnf --grammar-file", "FILE", "a GBNF grammar", OPTION_TEXT, FIELD(gbnf_file)},
    {"--grammar", "GBNF", "a GBNF grammar, written out", OPTION_TEXT, FIELD(gbnf)},
    {"--regex", "REGEX", "a regex that the whole text must match", OPTION_TEXT, FIELD(regex)},
    {"--lenient", NULL, "warn of a keyword that can't be enforced, and go on", OPTION_FLAG, FIELD(lenient)},
    {"--in-order", NULL, "properties must come in the schema's order", OPTION_FLAG, FIELD(in_order)},
    {"-f --file", "FILE", "read the text from a file, instead of standard input", OPTION_TEXT, FIELD(file)},
    {"--json", NULL, "print the result as JSON", OPTION_FLAG, FIELD(json)},
    {0},
};

static grammar *compile_schema(const grammar_arguments *args, error *err) {
    json_t *schema = args->schema ? json_parse(args->schema, strlen(args->schema), "--json-schema", err)
                                  : json_read_file(args->schema_file, err);
    if (!schema)
        return NULL;
    buffer dropped = {0};
    schema_options how = {.dropped = args->lenient ? &dropped : NULL, .in_order = args->in_order};
    grammar *rules = grammar_from_schema(schema, how, err);
    if (!rules && args->schema_file)
        fail_in(err, "%s", file_label(args->schema_file));
    for (const char *line = buffer_text(&dropped), *end; (end = strchr(line, '\n')); line = end + 1)
        log_line(LOG_WARN, "not enforced: %.*s", (int)(end - line), line);
    buffer_free(&dropped);
    json_decref(schema);
    return rules;
}

static grammar *compile_gbnf_file(const char *path, error *err) {
    buffer text = {0};
    grammar *rules = NULL;
    if (file_read_text(&text, path, GRAMMAR_LIMIT, err) &&
        !(rules = grammar_from_gbnf(buffer_text(&text), text.size, NULL, err)))
        fail_in(err, "%s", file_label(path));
    buffer_free(&text);
    return rules;
}

static grammar *compile(const grammar_arguments *args, error *err) {
    if (!!args->schema_file + !!args->schema + args->any_object + !!args->gbnf_file + !!args->gbnf +
            !!args->regex !=
        1) {
        fail_as(err, ERROR_USAGE,
                "give one of --schema, --json-schema, --json-object, --gbnf, --grammar and --regex");
        return NULL;
    }
    const char *rules_file = args->schema_file ? args->schema_file : args->gbnf_file;
    if (rules_file && !strcmp(rules_file, "-") && !args->file) {
        fail_as(err, ERROR_USAGE,
                "standard input can't hold both the rules and the text; give the text with --file");
        return NULL;
    }
    if (args->regex)
        return grammar_from_regex(args->regex, strlen(args->regex), err);
    if (args->gbnf)
        return grammar_from_gbnf(args->gbnf, strlen(args->gbnf), NULL, err);
    if (args->gbnf_file)
        return compile_gbnf_file(args->gbnf_file, err);
    return args->any_object ? grammar_from_any_object(err) : compile_schema(args, err);
}

typedef struct verdict {
    bool accepted;
    size_t fitting; /* bytes */
} verdict;

static bool is_json_space(char c) {
    return c == ' ' || c == '\t' || c == '\n' || c == '\r';
}

/* Ignores what a file or a shell adds to a text: whitespace around JSON, and otherwise a last newline. */
static bool judge(matcher *m, const buffer *text, bool is_json, verdict *out, error *err) {
    const char *data = buffer_text(text);
    size_t begin = 0, end = text->size;
    while (is_json && begin < end && is_json_space(data[begin]))
        begin++;
    while (is_json && end > begin && is_json_space(data[end - 1]))
        end--;
    if (!is_json && end && data[end - 1] == '\n')
        end--;
    error why;
    bool fits = matcher_accept_bytes(m, data + begin, end - begin, &out->fitting, &why);
    out->fitting += begin;
    if (fits && !is_json && !matcher_may_end(m) &&
        matcher_accept_bytes(m, data + end, text->size - end, NULL, NULL))
        out->fitting = text->size;
    out->accepted = fits && matcher_may_end(m);
    return fits || why.kind == ERROR_FAILED || fail_as(err, why.kind, "%s", why.message);
}

static void describe_rejection(buffer *out, const buffer *text, size_t fitting, bool json) {
    const char *data = buffer_text(text);
    size_t line = 1, column = 1;
    while (fitting && (data[fitting] & 0xc0) == 0x80)
        fitting--;
    for (size_t i = 0; i < fitting; i++) {
        line += data[i] == '\n';
        column = data[i] == '\n' ? 1 : column + ((data[i] & 0xc0) != 0x80);
    }
    bool unfinished = !data[fitting + strspn(data + fitting, " \t\r\n")];
    if (json) {
        buffer_printf(out, "{\"accepted\": false, \"line\": %zu, \"column\": %zu, \"unfinished\": %s}", line,
                      column, unfinished ? "true" : "false");
        return;
    }
    buffer_printf(out, "rejected at line %zu, column %zu: %s", line, column,
                  unfinished ? "the text ends too soon" : "it can't go on with ");
    size_t shown = utf8_valid_prefix(data + fitting, strnlen(data + fitting, EXCERPT_SIZE));
    if (!unfinished)
        json_write_string(out, data + fitting, shown ? shown : 1, false);
}

static int check_text(grammar *rules, const grammar_arguments *args, error *err) {
    buffer text = {0}, report = {0};
    verdict result = {0};
    matcher *m = matcher_create(rules, NULL, err);
    bool is_json = args->schema || args->schema_file || args->any_object;
    bool ok = m && file_read_text(&text, args->file ? args->file : "-", TEXT_LIMIT, err) &&
              judge(m, &text, is_json, &result, err);
    if (result.accepted)
        buffer_puts(&report, args->json ? "{\"accepted\": true}" : "accepted");
    else
        describe_rejection(&report, &text, result.fitting, args->json);
    if (ok && buffer_ok(&report, err))
        puts(report.data);
    buffer_free(&report);
    buffer_free(&text);
    matcher_free(m);
    return result.accepted ? EXIT_DONE : EXIT_FAILED;
}

static int run(void *arguments, word_list operands, error *err) {
    (void)operands;
    grammar *rules = compile(arguments, err);
    int status = rules ? check_text(rules, arguments, err) : EXIT_USAGE;
    grammar_free(rules);
    return status;
}

const command grammar_command = {
    .name = "grammar",
    .operands = "",
    .summary = "Check a text against a JSON Schema, a grammar or a regex",
    .example = "ingot grammar --schema person.json < reply.json",
    .options = options,
    .defaults = &(const grammar_arguments){0},
    .size = sizeof(grammar_arguments),
    .run = run,
};
