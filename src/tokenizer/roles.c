#include "tokenizer/roles.h"

#include <string.h>

#include "base/file.h"
#include "base/util.h"

meta_string role_text(const json_t *setting) {
    return json_meta_string(json_is_object(setting) ? json_object_get(setting, "content") : setting);
}

/* Finds a special token, and makes it a control token unless a file declared its kind. */
static int32_t claim_special(draft *d, const json_t *setting) {
    int32_t id = draft_find(d, role_text(setting));
    if (id == TOKEN_NONE)
        return id;
    draft_token *token = &d->tokens.items[id];
    if (!token->declared && (token->kind == TOKEN_NORMAL || token->kind == TOKEN_USER_DEFINED))
        token->kind = TOKEN_CONTROL;
    return id;
}

/* A setting such as eos_token_id holds one id or a list. TOKEN_NONE past its end. */
static int32_t listed_id(const draft *d, const json_t *value, size_t index) {
    if (json_is_array(value) || index)
        value = json_array_get(value, index);
    double id = json_is_number(value) ? json_number_value(value) : -1;
    return id >= 0 && id < (double)d->tokens.count && id == (int32_t)id ? (int32_t)id : TOKEN_NONE;
}

/* Tries the tokenizer's settings, then `own`, which the vocabulary's file gave, and then config.json. */
static int32_t role_id(draft *d, const folder_settings *s, const char *name, int32_t own,
                       const char *id_key) {
    int32_t id = claim_special(d, settings_of_tokenizer(s, name));
    if (id == TOKEN_NONE)
        id = own;
    return id == TOKEN_NONE && id_key ? listed_id(d, settings_of_model(s, id_key), 0) : id;
}

static void store_template_token(draft *d, const char *name, meta_string text) {
    const char *key = arena_printf(&d->mem, KEY_TEMPLATE_TOKEN "%s", name);
    if (key)
        meta_set_string(d->meta, key, text.data ? text.data : "");
    else
        d->meta->failed = true;
}

/* Whether a role that no setting names stays empty. Otherwise the class has a default, which is the role's
 * id. */
static bool class_has_no_default(const folder_settings *s, const char *role) {
    const char *name = json_member_string(s->tokenizer_config, "tokenizer_class");
    if (settings_name_class(s, "PreTrained") || (name && strcmp(name, "TokenizersBackend") == 0))
        return true;
    return strcmp(role, "pad_token") == 0 &&
           (settings_name_class(s, "Llama") || settings_name_class(s, "GPT2"));
}

/* A template gets the text of the role's token. Where transformers passes it something else, such as nothing
 * for a BOS that only config.json names, that is stored too. */
static void store_role(draft *d, const folder_settings *s, const char *name, const char *key, int32_t id) {
    const json_t *setting = settings_of_tokenizer(s, name);
    meta_string text = role_text(setting);
    if (id != TOKEN_NONE)
        meta_set_u32(d->meta, key, (uint32_t)id);
    if (text.data ? id == TOKEN_NONE || draft_find(d, text) != id
                  : id != TOKEN_NONE && (setting || class_has_no_default(s, name)))
        store_template_token(d, name, text);
}

static bool has_id_key(const char *name) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token",
                                        "sep_token", "pad_token", "mask_token"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (strcmp(name, roles[i]) == 0)
            return true;
    return false;
}

static void store_named_token(draft *d, const char *name, const json_t *setting) {
    if (!role_text(setting).data || has_id_key(name))
        return;
    claim_special(d, setting);
    store_template_token(d, name, role_text(setting));
}

/* transformers also passes a template the tokens that a model names for itself, such as image_token. */
static void store_named_tokens(draft *d, const folder_settings *s) {
    json_t *files[] = {s->tokenizer_config, s->special_tokens_map}, *value;
    const char *name;
    for (size_t i = 0; i < COUNT_OF(files); i++)
        json_object_foreach (files[i], name, value)
            if (file_has_ending(name, "_token"))
                store_named_token(d, name, settings_of_tokenizer(s, name));
    static const char *const groups[] = {"additional_special_tokens", "extra_special_tokens",
                                         "model_specific_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        json_t *group = (json_t *)settings_of_tokenizer(s, groups[i]);
        for (size_t k = 0; k < json_array_size(group); k++)
            claim_special(d, json_array_get(group, k));
        json_object_foreach (group, name, value)
            store_named_token(d, name, value);
    }
}

void roles_store(draft *d, const folder_settings *s) {
    int32_t bos = role_id(d, s, "bos_token", d->bos, "bos_token_id");
    int32_t eos = role_id(d, s, "eos_token", d->eos, "eos_token_id");
    if (!d->framing_known) {
        const json_t *add_bos = settings_of_tokenizer(s, "add_bos_token");
        d->add_bos = add_bos && !json_is_null(add_bos) ? json_is_true(add_bos) : d->add_bos;
        d->add_eos = json_is_true(settings_of_tokenizer(s, "add_eos_token"));
    }
    /* GGUF can only add BOS and EOS around a text, so the post-processor's tokens take those roles. */
    d->bos = d->framing_known && d->add_bos ? d->bos : bos;
    d->eos = d->framing_known && d->add_eos ? d->eos : eos;
    d->unknown = role_id(d, s, "unk_token", d->unknown, NULL);
    int32_t separator = d->add_separator || strcmp(d->model, MODEL_WORDPIECE) == 0 ? d->eos : TOKEN_NONE;
    store_role(d, s, "bos_token", KEY_BOS, d->bos);
    store_role(d, s, "eos_token", KEY_EOS, d->eos);
    store_role(d, s, "unk_token", KEY_UNKNOWN, d->unknown);
    store_role(d, s, "sep_token", KEY_SEPARATOR, role_id(d, s, "sep_token", separator, NULL));
    store_role(d, s, "pad_token", KEY_PADDING, role_id(d, s, "pad_token", TOKEN_NONE, "pad_token_id"));
    store_role(d, s, "mask_token", KEY_MASK, role_id(d, s, "mask_token", TOKEN_NONE, NULL));
    meta_set_bool(d->meta, KEY_ADD_BOS, d->add_bos && d->bos != TOKEN_NONE);
    meta_set_bool(d->meta, KEY_ADD_EOS, d->add_eos && d->eos != TOKEN_NONE);
    /* Without the key, llama.cpp puts two separators between WordPiece's texts, and we between Unigram's. */
    if (separator != TOKEN_NONE || strcmp(d->model, MODEL_UNIGRAM) == 0)
        meta_set_bool(d->meta, KEY_ADD_SEPARATOR, d->add_separator || !d->add_eos);
    store_named_tokens(d, s);
}

bool roles_store_ends(draft *d, const folder_settings *s, tokenizer_folders folders, error *err) {
    static const char *const files[] = {"generation_config.json", "config.json"};
    const json_t *lists[] = {json_member(s->generation_config, "eos_token_id"),
                             settings_of_model(s, "eos_token_id")};
    bool *seen = ARENA_NEW(&d->mem, bool, d->tokens.count);
    int32_t *ends = ARENA_NEW(&d->mem, int32_t, d->tokens.count);
    size_t count = 0;
    if (!seen || !ends)
        return fail_memory(err);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (size_t k = 0; k < MAX(json_array_size(lists[i]), 1); k++) {
            if (json_is_string(json_is_array(lists[i]) ? json_array_get(lists[i], k) : lists[i]))
                return fail(err, "%s/%s: eos_token_id must be one or more token ids, without quotes",
                            tokenizer_folder_of(folders, files[i]), files[i]);
            int32_t id = listed_id(d, lists[i], k);
            if (id == TOKEN_NONE || id == d->eos || seen[id])
                continue;
            seen[id] = true;
            ends[count++] = id;
        }
    }
    /* GGUF's EOT key has room for one more end token, which lets other programs stop there too. */
    if (count)
        meta_set_u32(d->meta, KEY_EOT, (uint32_t)ends[count - 1]);
    if (d->eos != TOKEN_NONE)
        ends[count++] = d->eos;
    meta_set_array(d->meta, KEY_ENDS, META_I32, ends, count);
    return true;
}
