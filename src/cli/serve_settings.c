#include "cli/serve_settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/spelling.h"
#include "base/util.h"
#include "cli/model_names.h"
#include "cli/settings_file.h"
#include "convert/mix.h"

#define SOURCE_KEYS "model m hf hfr hf-repo"

enum {
    LONGEST_SHORT_OPTION = 5, /* as in -ncmoe */
};

/* Whether the words of `list`, without their dashes, hold this one. */
static bool is_among(const char *list, const char *key) {
    for (const char *at = list + strspn(list, "-"); *at; at += strspn(at, " -")) {
        size_t length = strcspn(at, " ");
        if (length == strlen(key) && strncmp(at, key, length) == 0)
            return true;
        at += length;
    }
    return false;
}

typedef struct option_search {
    const char *key;
    const option *found;
} option_search;

static void match_option(const option *row, void *context) {
    option_search *search = context;
    if (is_among(row->names, search->key))
        search->found = row;
}

static const option *option_named(const option *table, const char *key) {
    option_search search = {key, NULL};
    command_each_option(&(command){.options = table}, match_option, &search);
    return search.found;
}

/* A key may also be written as the flag, as llama.cpp's variable, or as a request's field: --top-p,
 * LLAMA_ARG_TOP_P, top_p. */
static char *normalise_key(const char *typed, arena *mem) {
    typed +=
        strncmp(typed, "LLAMA_ARG_", strlen("LLAMA_ARG_")) == 0 ? strlen("LLAMA_ARG_") : strspn(typed, "-");
    char *key = arena_printf(mem, "%s", typed);
    for (char *c = key; c && *c; c++)
        *c = *c == '_' ? '-' : (char)tolower((uint8_t)*c);
    return key;
}

const char *serve_settings_expand_home(const char *value, arena *mem) {
    const char *home = getenv("HOME");
    return home && strncmp(value, "~/", 2) == 0 ? arena_printf(mem, "%s%s", home, value + 1) : value;
}

static bool read_switch(const char *key, const char *value, bool *out, error *err) {
    int index = choice_find("false|true|off|on|no|yes|0|1|disabled|enabled", value, NULL);
    *out = index % 2 == 1;
    return index >= 0 || fail(err, "%s must be true or false, not '%s'", key, value);
}

static bool add_aliases(model_section *section, const char *value, arena *mem, error *err) {
    if (strpbrk(value, "\"'") || *value == '[')
        return fail(err, "write aliases without quotes or brackets, as in `alias = one, two`");
    const char **names = ARENA_NEW(mem, const char *, section->aliases.count + strlen(value) / 2 + 1);
    value = model_composed_name(value, mem);
    char *rest = value ? arena_printf(mem, "%s", value) : NULL;
    if (!names || !rest)
        return fail_memory(err);
    size_t count = 0;
    for (; count < section->aliases.count; count++)
        names[count] = section->aliases.items[count];
    while (rest) {
        char *name = strsep(&rest, ",");
        name += strspn(name, " \t");
        for (size_t size = strlen(name); size && strchr(" \t", name[size - 1]);)
            name[--size] = 0;
        if (*name)
            names[count++] = name;
    }
    section->aliases = (name_list){names, count};
    return true;
}

/* Also finds what the command would refuse only later, when the line is no longer known. */
static bool check_words(const char **words, arena *mem, error *err) {
    serve_arguments args;
    word_list stray;
    reply_config thinking = {0};
    bool ok = command_parse(&serve_command, &args, (word_list){words, words[1] ? 2 : 1}, &stray, mem, err) &&
              (!stray.count || fail(err, "%s does not take '%s'", words[0], stray.items[0])) &&
              (!args.model.quant || mix_find(args.model.quant, err)) &&
              reply_flags_read(&args.model.thinking, &thinking, err);
    reply_config_free(&thinking);
    const char *files[] = {args.model.session.template_path, args.model.session.vision.path, args.models_dir,
                           args.server.certificate_path, args.server.key_path};
    for (size_t i = 0; ok && i < COUNT_OF(files); i++)
        ok = !files[i] || file_exists(files[i]) || fail(err, "%s does not exist", files[i]);
    return ok;
}

static bool spell_known_option(option_words *out, const char *key, const char *value, arena *mem,
                               error *err) {
    bool is_switch = out->row->kind == OPTION_FLAG, is_on = true;
    if (is_switch ? !read_switch(key, value, &is_on, err) : !*value && !fail(err, "%s has no value", key))
        return false;
    if (!is_on)
        return true;
    const char *padded = arena_printf(mem, " %s ", out->row->names),
               *as_short = arena_printf(mem, " -%s ", key);
    out->words[0] =
        padded && as_short ? arena_printf(mem, strstr(padded, as_short) ? "-%s" : "--%s", key) : NULL;
    out->words[1] = is_switch ? NULL : value;
    return (out->words[0] || fail_memory(err)) && check_words(out->words, mem, err);
}

/* The parser accepts those of llama.cpp's that change nothing, and has advice for others and for typos. */
static bool check_unknown_option(const char *key, const char *value, arena *mem, error *err) {
    static const char *const own_keys[] = {"model", "hf-repo", "alias", "load-on-startup"};
    const char *as_long[] = {arena_printf(mem, "--%s=%s", key, value), NULL},
               *as_short[] = {arena_printf(mem, "-%s", key), value};
    if (!as_long[0] || !as_short[0])
        return fail_memory(err);
    error other;
    if (check_words(as_long, mem, err) ||
        (strlen(key) <= LONGEST_SHORT_OPTION && !is_among("h", key) && check_words(as_short, mem, &other)))
        return true;
    suggestion state = {.typed = key};
    for (size_t i = 0; i < COUNT_OF(own_keys); i++)
        suggestion_offer(&state, own_keys[i]);
    return state.best && fail(err, "unknown key %s; did you mean %s?", key, state.best);
}

static bool add_option(model_section *section, bool is_shared, const char *key, const char *value, arena *mem,
                       error *err) {
    static const option verbose = {.names = "-v --verbose", .kind = OPTION_FLAG};
    const option *row = is_among(verbose.names, key) ? &verbose : option_named(serve_options, key);
    if (!row)
        return check_unknown_option(key, value, mem, err);
    if (row == option_named(serve_options, "config"))
        return fail(err, "a settings file can't name another");
    if (!is_shared && !option_named(served_model_options, key))
        return fail(err, "%s is for the whole server; move it to [*]", key);
    option_words **link = &section->options;
    while (*link)
        link = &(*link)->next;
    if (!(*link = ARENA_NEW(mem, option_words, 1)))
        return fail_memory(err);
    (*link)->row = row;
    return spell_known_option(*link, key, value, mem, err);
}

static bool read_setting(model_section *section, bool is_shared, const setting *given, arena *mem,
                         error *err) {
    const char *key = normalise_key(given->key, mem), *value = serve_settings_expand_home(given->value, mem);
    if (!key || !value)
        return fail_memory(err);
    if (is_shared && is_among("version", key))
        return strcmp(value, "1") == 0 || fail(err, "the only version is 1");
    if (!is_among(SOURCE_KEYS " alias a load-on-startup", key))
        return add_option(section, is_shared, key, value, mem, err);
    if (is_among("load-on-startup", key))
        return read_switch(key, value, &section->loads_at_start, err);
    if (is_shared)
        return fail(err, "%s belongs under a model's heading, such as [chat]", key);
    if (!is_among(SOURCE_KEYS, key))
        return add_aliases(section, value, mem, err);
    if (section->source)
        return fail(err, "[%s] has its model on line %d already", section->name, section->source_line);
    section->source = value;
    section->source_line = given->line;
    return *value || fail(err, "%s has no value", key);
}

model_section *serve_settings_read(const char *path, arena *mem, error *err) {
    model_section *shared = NULL, **link = &shared;
    for (const settings_section *at = settings_file_read(path, mem, err); at; at = at->next) {
        model_section *section = *link = ARENA_NEW(mem, model_section, 1);
        /* A name with a slash may be a path, whose bytes must stay. */
        const char *name = strchr(at->name, '/') ? at->name : model_composed_name(at->name, mem);
        if (!section || !name) {
            fail_memory(err);
            return NULL;
        }
        *section = (model_section){.name = name, .line = at->line, .loads_at_start = shared->loads_at_start};
        for (const setting *given = at->settings; given; given = given->next) {
            if (read_setting(section, section == shared, given, mem, err))
                continue;
            fail_in(err, "%s:%d", file_label(path), given->line);
            err->kind = ERROR_USAGE;
            return NULL;
        }
        link = &section->next;
    }
    *err = shared ? (error){0} : *err;
    return shared;
}

/* No flag turns a switch off again, so the one that turned it on must go. */
static bool is_turned_off(const option *row, const option_words *later) {
    while (later && (later->row != row || later->words[0]))
        later = later->next;
    return later != NULL;
}

typedef ARRAY(const char *) growing_words;

static bool add_words(growing_words *out, const option_words *lines, const option_words *later) {
    for (; lines; lines = lines->next)
        for (size_t i = 0; i < COUNT_OF(lines->words) && lines->words[i]; i++)
            if (!is_turned_off(lines->row, lines->next) && !is_turned_off(lines->row, later) &&
                !array_push(out, lines->words[i]))
                return false;
    return true;
}

bool serve_settings_merge(serve_arguments *out, const model_section *shared, const model_section *own,
                          word_list typed, arena *mem, error *err) {
    const option_words *own_options = own ? own->options : NULL;
    growing_words all = {0};
    bool ok =
        add_words(&all, shared ? shared->options : NULL, own_options) && add_words(&all, own_options, NULL);
    for (size_t i = 0; ok && i < typed.count; i++)
        ok = array_push(&all, typed.items[i]);
    ok = (ok || fail_memory(err)) &&
         command_parse(&serve_command, out, (word_list){all.items, all.count}, &(word_list){0}, mem, err);
    free(all.items);
    return ok;
}
