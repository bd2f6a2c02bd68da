#include "convert/model_card.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/utf8.h"
#include "base/util.h"

#define CARD_NAME "README.md"
/* It names a page, so a mirror does not change it. */
#define MODEL_PAGES "https://huggingface.co/"
#define BLANKS " \t"

enum {
    CARD_LIMIT = 16 << 20,
    MOST_VALUES = 64,
    LONGEST_VALUE = 1024,
};

void model_card_fetch(const model_source *origin) {
    if (origin->kind != SOURCE_FOLDER || !origin->repo || !origin->commit)
        return;
    arena mem = {0};
    error why;
    hub_reference card = {.repo = origin->repo, .revision = origin->commit, .path = CARD_NAME};
    if (!hub_fetch_file(&card, &mem, &why) && why.kind != ERROR_NOT_FOUND && why.kind != ERROR_CANCELLED)
        log_line(LOG_WARN, "the file will name no licence, since the model's card is missing: %s",
                 why.message);
    arena_free(&mem);
}

/* The value of one key of the YAML header: a scalar, or the items of a list. */
typedef struct card_values {
    const char *items[MOST_VALUES];
    size_t count;
} card_values;

static const char *next_line(const char *text) {
    text += strcspn(text, "\n");
    return text + (*text == '\n');
}

static bool is_fence(const char *line) {
    return strncmp(line, "---", 3) == 0 && strchr("\n", line[3 + strspn(line + 3, BLANKS)]);
}

/* Adds the scalar at `text`, which is quoted or ends at one of `ends` or a comment. Returns what follows. */
static const char *read_scalar(card_values *out, const char *text, const char *ends, arena *mem) {
    text += strspn(text, BLANKS);
    bool quoted = *text == '"' || *text == '\'';
    size_t size = quoted ? strcspn(text + 1, (char[]){*text, '\n', 0}) : strcspn(text, ends);
    text += quoted;
    const char *after = text + size + (quoted && text[size] == text[-1]);
    const char *comment = quoted ? NULL : memmem(text - 1, size + 1, " #", 2);
    size = comment ? (size_t)MAX(comment - text, 0) : size;
    while (size && isspace((unsigned char)text[size - 1]))
        size--;
    bool usable =
        size && size <= LONGEST_VALUE && out->count < MOST_VALUES && utf8_valid_prefix(text, size) == size;
    const char *value = usable ? arena_copy(mem, text, size) : NULL;
    /* Anchors, tags, mappings and block scalars are not read. */
    if (value && (quoted || (!strchr("&*!{|>~", *value) && strcmp(value, "null") != 0)))
        out->items[out->count++] = value;
    return after;
}

static card_values read_values(const char *text, arena *mem) {
    card_values out = {0};
    text += strspn(text, BLANKS);
    if (*text == '[') {
        do {
            text = read_scalar(&out, text + 1 + strspn(text + 1, BLANKS "\n"), ",]\n", mem);
            text += strspn(text, BLANKS "\n");
        } while (*text == ',');
        return out;
    }
    read_scalar(&out, text, "\n", mem);
    if (out.count)
        return out;
    /* A list's items, or a long value, are on the lines below. */
    for (const char *line = next_line(text); *line && strchr(BLANKS "-#\n", *line) && !is_fence(line);
         line = next_line(line)) {
        const char *first = line + strspn(line, BLANKS);
        read_scalar(&out, first + (*first == '-'), "\n", mem);
    }
    return out;
}

static card_values find_values(const char *card, const char *key, arena *mem) {
    card += strspn(card, BLANKS "\n");
    size_t length = strlen(key);
    for (const char *line = next_line(card); is_fence(card) && *line && !is_fence(line);
         line = next_line(line))
        if (strncmp(line, key, length) == 0 && line[length] == ':')
            return read_values(line + length + 1, mem);
    return (card_values){0};
}

/* Empty if there is none. */
static const char *read_card(const char *folder, arena *mem) {
    const char *path = folder ? arena_printf(mem, "%s/" CARD_NAME, folder) : NULL;
    buffer text = {0};
    error why;
    bool found = path && file_exists(path);
    if (found && !file_read_text(&text, path, CARD_LIMIT, &why)) {
        log_line(LOG_WARN, "the file will name no licence: %s", why.message);
        found = false;
    }
    const char *card = found ? arena_copy(mem, buffer_text(&text), text.size) : NULL;
    buffer_free(&text);
    return card ? card : "";
}

static void set_joined(metadata *meta, const char *key, card_values values) {
    buffer text = {0};
    for (size_t i = 0; i < values.count; i++)
        buffer_printf(&text, "%s%s", i ? "," : "", values.items[i]);
    if (text.size)
        meta_set_string(meta, key, text.data);
    meta->failed |= text.failed;
    buffer_free(&text);
}

static const char *base_model_key(size_t index, const char *field, char out[64]) {
    snprintf(out, 64, "general.base_model.%zu.%s", index, field);
    return out;
}

/* A trainer may name a folder of its own machine, and that is left out. */
static void set_base_models(metadata *meta, card_values names, arena *mem) {
    uint32_t count = 0;
    for (size_t i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        name += strncmp(name, MODEL_PAGES, strlen(MODEL_PAGES)) == 0 ? strlen(MODEL_PAGES) : 0;
        hub_reference ref;
        const char *slash = isalnum((unsigned char)*name) && hub_parse(&ref, name, mem, NULL) && !ref.path
                                ? strchr(ref.repo, '/')
                                : NULL;
        const char *url = slash ? arena_printf(mem, MODEL_PAGES "%s", ref.repo) : NULL;
        const char *organization = url ? arena_copy(mem, ref.repo, (size_t)(slash - ref.repo)) : NULL;
        if (!organization)
            continue;
        char key[64];
        meta_set_string(meta, base_model_key(count, "name", key), slash + 1);
        meta_set_string(meta, base_model_key(count, "organization", key), organization);
        meta_set_string(meta, base_model_key(count++, "repo_url", key), url);
    }
    if (count)
        meta_set_u32(meta, BASE_MODEL_COUNT_KEY, count);
}

void model_card_import(metadata *meta, const source *src) {
    arena mem = {0};
    const char *adapter = source_separate_adapter(src);
    const char *own = read_card(src->file ? NULL : src->origin.path, &mem), *tuned = read_card(adapter, &mem);
    const char *licensed = find_values(tuned, "license", &mem).count ? tuned : own;
    set_joined(meta, LICENSE_KEY, find_values(licensed, "license", &mem));
    set_joined(meta, LICENSE_NAME_KEY, find_values(licensed, "license_name", &mem));
    set_joined(meta, LICENSE_LINK_KEY, find_values(licensed, "license_link", &mem));
    /* With an adapter merged in, the source is itself the base. */
    set_base_models(meta,
                    adapter && src->origin.repo ? (card_values){{src->origin.repo}, 1}
                                                : find_values(adapter ? tuned : own, "base_model", &mem),
                    &mem);
    arena_free(&mem);
}

const char *model_card_base_model(const metadata *meta, size_t index) {
    char key[64];
    const char *url = meta_get_string(meta, base_model_key(index, "repo_url", key));
    return url && strncmp(url, MODEL_PAGES, strlen(MODEL_PAGES)) == 0 ? url + strlen(MODEL_PAGES) : NULL;
}
