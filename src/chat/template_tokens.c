#include "chat/template_tokens.h"

#include <string.h>

#include "base/util.h"
#include "tokenizer/keys.h"

static const struct {
    const char *name, *id_key;
} roles[] = {
    {"unk_token", KEY_UNKNOWN},
    {"sep_token", KEY_SEPARATOR},
    {"pad_token", KEY_PADDING},
    {"mask_token", KEY_MASK},
};

enum {
    MOST_TOKENS = 256, /* bounds the work that a file can add to each rendering */
};

static bool add(template_tokens *out, const char *name, const char *text, arena *mem, error *err) {
    if (out->count == MOST_TOKENS)
        return fail(err, "the tokenizer names more than %d special tokens for its template", MOST_TOKENS);
    template_token token = {arena_printf(mem, "%s", name), arena_printf(mem, "%s", text)};
    out->items[out->count++] = token;
    return (token.name && token.text) || fail_memory(err);
}

bool template_tokens_read(template_tokens *out, const metadata *meta, arena *mem, error *err) {
    *out = (template_tokens){ARENA_NEW(mem, template_token, MOST_TOKENS), 0};
    bool ok = out->items || fail_memory(err);
    size_t prefix = strlen(KEY_TEMPLATE_TOKEN);
    for (size_t i = 0; ok && i < meta->entries.count; i++) {
        const char *key = meta->entries.items[i].key;
        const char *text = strncmp(key, KEY_TEMPLATE_TOKEN, prefix) == 0 ? meta_get_string(meta, key) : NULL;
        ok = !text || add(out, key + prefix, text, mem, err);
    }
    const meta_entry *vocabulary = meta_find_array(meta, KEY_TOKENS, META_STRING);
    for (size_t i = 0; ok && vocabulary && i < COUNT_OF(roles); i++) {
        int64_t id = -1;
        meta_get_int(meta, roles[i].id_key, &id);
        if (id >= 0 && (uint64_t)id < vocabulary->count && !template_tokens_find(out, roles[i].name))
            ok = add(out, roles[i].name, ((const meta_string *)vocabulary->values)[id].data, mem, err);
    }
    return ok;
}

const template_token *template_tokens_find(const template_tokens *tokens, const char *name) {
    for (size_t i = 0; i < tokens->count; i++)
        if (strcmp(tokens->items[i].name, name) == 0)
            return &tokens->items[i];
    return NULL;
}
