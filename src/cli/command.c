#include "cli/command.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"
#include "cli/console.h"
#include "cli/llama_cpp_flags.h"

typedef struct parser {
    const command *cmd;
    arena mem;
    char *arguments;
    word_list operands;
    size_t most_words;
    bool wants_help;
    const char *key_type, *value_type; /* as -ctk and -ctv gave them */
} parser;

static bool ends_table(const option *row) {
    return !row->names && !row->group;
}

/* Finds the option named state->typed and moves *field to it; on the way it offers every name to `state`. */
static const option *find_option(parser *p, const option *table, suggestion *state, char **field) {
    for (const option *row = table; row && !ends_table(row); row++) {
        char *inner = *field + row->offset;
        const option *found = row->group ? find_option(p, row->group, state, &inner) : NULL;
        for (const char *at = row->names; !found && at && *at; at += strspn(at, " ")) {
            size_t length = strcspn(at, " ");
            const char *name = arena_copy(&p->mem, at, length);
            if (name && strcmp(name, state->typed) == 0)
                found = row;
            else if (name)
                suggestion_offer(state, name);
            at += length;
        }
        if (found) {
            *field = inner;
            return found;
        }
    }
    return NULL;
}

static bool add_word(parser *p, word_list *list, const char *word, error *err) {
    if (!list->items)
        list->items = ARENA_NEW(&p->mem, const char *, p->most_words);
    if (!list->items)
        return fail_memory(err);
    list->items[list->count++] = word;
    return true;
}

static bool store_number(const option *row, void *field, const char *text, error *err) {
    char *end;
    errno = 0;
    long long whole = row->kind == OPTION_REAL ? 0 : strtoll(text, &end, 10);
    double value = row->kind == OPTION_REAL ? strtod(text, &end) : (double)whole;
    if (end == text || *end || errno || !(value >= row->min && value <= row->max))
        return fail_as(err, ERROR_USAGE, "'%s' is not a %snumber from %.10g to %.10g", text,
                       row->kind == OPTION_REAL ? "" : "whole ", row->min, row->max);
    if (row->kind == OPTION_REAL)
        *(double *)field = value;
    else if (row->kind == OPTION_LONG)
        *(int64_t *)field = whole;
    else if (row->kind == OPTION_AMOUNT && whole <= 0)
        *(int *)field = whole ? 0 : -1;
    else
        *(int *)field = (int)whole;
    return true;
}

static bool store(parser *p, const option *row, void *field, const char *text, error *err) {
    switch (row->kind) {
    case OPTION_TEXT:
        *(const char **)field = text;
        return true;
    case OPTION_LIST:
        return add_word(p, field, text, err);
    case OPTION_SIZE:
        return parse_size(text, field, err);
    case OPTION_CHOICE:
        *(int *)field = choice_find(row->value, text, err);
        return *(int *)field >= 0;
    default:
        return store_number(row, field, text, err);
    }
}

static bool gives_model(const command *cmd, const char *name) {
    static const char *const names[] = {"-m", "--model", "-hf", "-hfr", "--hf-repo"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(name, names[i]) == 0)
            return strncmp(cmd->operands, "MODEL", strlen("MODEL")) == 0;
    return false;
}

/* llama.cpp has one cache type for keys and one for values. Here they share one, so the more precise of the
 * two serves for both. Returns the value to store for this option. */
static const char *settle_cache_type(parser *p, const char *name, const char *value) {
    static const char by_precision[] = "q4_0|q8_0|f16|f32";
    if (!strcmp(name, "-ctk") || !strcmp(name, "--cache-type-k"))
        p->key_type = value;
    else if (!strcmp(name, "-ctv") || !strcmp(name, "--cache-type-v"))
        p->value_type = value;
    else
        return value;
    int keys = p->key_type ? choice_find(by_precision, p->key_type, NULL) : -1;
    int values = p->value_type ? choice_find(by_precision, p->value_type, NULL) : -1;
    if (keys < 0 || values < 0 || keys == values)
        return value;
    const char *better = keys > values ? p->key_type : p->value_type;
    log_line(LOG_WARN, "keys and values share one cache type, so both are %s, the more precise of the two",
             better);
    return better;
}

/* Passes over a flag of llama.cpp's that asks for what ingot does anyway, and refuses any other. `nearest` is
 * the option that it may be a typo of, or NULL. */
static bool take_unknown(const llama_cpp_use *use, const char *nearest, int *at, error *err) {
    bool takes_next;
    if (llama_cpp_names_default(use, &takes_next)) {
        *at += takes_next;
        return true;
    }
    const char *advice = llama_cpp_advice(use, nearest != NULL);
    if (advice)
        return fail_as(err, ERROR_USAGE, "%s is llama.cpp's; %s", use->name, advice);
    if (nearest)
        return fail_as(err, ERROR_USAGE, "unknown option %s; did you mean %s?", use->name, nearest);
    return fail_as(err, ERROR_USAGE, "unknown option %s; see `ingot %s --help`", use->name, use->command);
}

/* Takes the option at argv[*at], and its value from after '=' or from the next word. */
static bool take_option(parser *p, int argc, char **argv, int *at, error *err) {
    static const option model_operand = {.kind = OPTION_LIST};
    static const char *const long_names[] = {"--help", "--verbose"};
    const char *word = argv[*at], *equals = word[1] == '-' ? strchr(word, '=') : NULL;
    const char *name = equals ? arena_copy(&p->mem, word, (size_t)(equals - word)) : word;
    if (!name)
        return fail_memory(err);
    suggestion state = {.typed = name};
    char *field = p->arguments;
    const option *row = find_option(p, p->cmd->options, &state, &field);
    if (!row && gives_model(p->cmd, name)) {
        row = &model_operand;
        field = (char *)&p->operands;
    }
    for (size_t i = 0; i < COUNT_OF(long_names); i++)
        suggestion_offer(&state, long_names[i]);
    if (!row) {
        llama_cpp_use use = {.command = p->cmd->name,
                             .name = name,
                             .value = equals ? equals + 1 : NULL,
                             .next = *at + 1 < argc ? argv[*at + 1] : NULL};
        return take_unknown(&use, state.best, at, err);
    }
    if (row->kind == OPTION_FLAG) {
        *(bool *)field = true;
        return !equals || fail_as(err, ERROR_USAGE, "%s takes no value", name);
    }
    if (!equals && *at + 1 == argc)
        return fail_as(err, ERROR_USAGE, "%s needs a value", name);
    const char *value = llama_cpp_translate(name, equals ? equals + 1 : argv[++*at]);
    return !value || store(p, row, field, settle_cache_type(p, name, value), err) || fail_in(err, "%s", name);
}

static bool parse(parser *p, int argc, char **argv, error *err) {
    bool options_ended = false;
    for (int at = 0; at < argc; at++) {
        const char *word = argv[at];
        if (options_ended || word[0] != '-' || !word[1]) {
            if (!add_word(p, &p->operands, word, err))
                return false;
        } else if (!strcmp(word, "--")) {
            options_ended = true;
        } else if (!strcmp(word, "-h") || !strcmp(word, "--help")) {
            return p->wants_help = true;
        } else if (!strcmp(word, "-v") || !strcmp(word, "--verbose")) {
            console_show_details();
        } else if (!take_option(p, argc, argv, &at, err)) {
            return false;
        }
    }
    const command *cmd = p->cmd;
    if (p->operands.count < cmd->min_operands)
        return fail_as(err, ERROR_USAGE, "%s needs %s; for example: %s", cmd->name, cmd->operands,
                       cmd->example);
    if (p->operands.count > cmd->max_operands)
        return fail_as(err, ERROR_USAGE, "unexpected argument '%s'; see `ingot %s --help`",
                       p->operands.items[cmd->max_operands], cmd->name);
    return true;
}

int command_run(const command *cmd, int argc, char **argv, error *err) {
    parser p = {.cmd = cmd, .most_words = (size_t)argc};
    p.arguments = arena_copy(&p.mem, cmd->defaults, cmd->size);
    int status = EXIT_FAILED;
    if (!p.arguments) {
        fail_memory(err);
    } else if (parse(&p, argc, argv, err)) {
        if (p.wants_help)
            command_print_help(cmd, stdout);
        if (cmd->words_offset)
            *(word_list *)(p.arguments + cmd->words_offset) = (word_list){(const char **)argv, (size_t)argc};
        status = p.wants_help ? EXIT_DONE : cmd->run(p.arguments, p.operands, err);
    }
    arena_free(&p.mem);
    return status;
}

bool command_parse(const command *cmd, void *arguments, word_list words, word_list *operands, arena *mem,
                   error *err) {
    parser p = {.cmd = cmd, .mem = *mem, .arguments = arguments, .most_words = words.count};
    memcpy(arguments, cmd->defaults, cmd->size);
    bool ok = parse(&p, (int)words.count, (char **)words.items, err);
    *mem = p.mem;
    *operands = p.operands;
    return ok;
}

static void visit_table(const option *table, option_visitor *visit, void *context) {
    for (const option *row = table; row && !ends_table(row); row++) {
        if (row->group)
            visit_table(row->group, visit, context);
        else
            visit(row, context);
    }
}

void command_each_option(const command *cmd, option_visitor *visit, void *context) {
    static const option everywhere[] = {
        {.names = "-v --verbose", .help = "log details"},
        {.names = "-h --help", .help = "show the command's options"},
        {0},
    };
    visit_table(cmd ? cmd->options : everywhere, visit, context);
}

static void print_option(const option *row, void *out) {
    enum {
        HELP_COLUMN = 32
    };
    int width = fprintf(out, "  ");
    for (const char *at = row->names; *at; at++)
        width += *at == ' ' ? fprintf(out, ", ") : fprintf(out, "%c", *at);
    if (row->value)
        width += fprintf(out, " %s", row->value);
    if (width > HELP_COLUMN - 2) {
        fputc('\n', out);
        width = 0;
    }
    fprintf(out, "%*s%s\n", HELP_COLUMN - width, "", row->help);
}

void command_print_help(const command *cmd, FILE *out) {
    fprintf(out, "usage: ingot %s %s%s[options]\n\n%s\n\noptions:\n", cmd->name, cmd->operands,
            *cmd->operands ? " " : "", cmd->summary);
    command_each_option(cmd, print_option, out);
    command_each_option(NULL, print_option, out);
    fprintf(out, "\nexample:\n  %s\n", cmd->example);
}
