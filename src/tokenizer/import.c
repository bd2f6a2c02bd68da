/* From a Hugging Face folder to metadata: pick a reader, apply the settings files, store the result. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/draft.h"

typedef struct importer {
    draft draft;
    const char *folder;
    folder_settings settings;
    token_list ends;
} importer;

/* NULL if the folder has no such file. Running out of memory is recorded in the metadata. */
static const char *existing_path(importer *imp, const char *name) {
    const char *path = arena_printf(&imp->draft.mem, "%s/%s", imp->folder, name);
    if (!path)
        imp->draft.meta->failed = true;
    return path && file_exists(path) ? path : NULL;
}

static bool read_optional(importer *imp, const char *name, json_t **out, error *err) {
    const char *path = existing_path(imp, name);
    return !path || (*out = json_read_object(path, err));
}

static bool read_settings(importer *imp, error *err) {
    folder_settings *s = &imp->settings;
    return read_optional(imp, "tokenizer_config.json", &s->tokenizer_config, err) &&
           read_optional(imp, "special_tokens_map.json", &s->special_tokens_map, err) &&
           read_optional(imp, "added_tokens.json", &s->added_tokens, err) &&
           read_optional(imp, "config.json", &s->config, err) &&
           read_optional(imp, "generation_config.json", &s->generation_config, err);
}

static bool read_vocabulary(importer *imp, error *err) {
    const char *path, *merges;
    if ((path = existing_path(imp, "tokenizer.json")))
        return read_tokenizer_json(&imp->draft, path, err);
    if ((path = existing_path(imp, "tokenizer.model")))
        return read_sentencepiece_model(&imp->draft, path, &imp->settings, err);
    if ((path = existing_path(imp, "vocab.json")) && (merges = existing_path(imp, "merges.txt")))
        return read_vocab_and_merges(&imp->draft, path, merges, &imp->settings, err);
    if ((path = existing_path(imp, "vocab.txt")))
        return read_wordpiece_list(&imp->draft, path, &imp->settings, err);
    return fail(err,
                "%s has no tokenizer.json, tokenizer.model, vocab.txt, or vocab.json with merges.txt; "
                "copy the tokenizer's files there from the model that this one was made from",
                imp->folder);
}

static bool is_id(const draft *d, int64_t id) {
    return id >= 0 && id < (int64_t)d->tokens.count;
}

static bool has_token(const draft *d, int64_t id) {
    return is_id(d, id) && d->tokens.items[id].text.data;
}

/* tokenizer.json has the last word on its ids. The other formats can't rename a piece or flag it, so there
 * the settings do. */
static bool add_listed_tokens(importer *imp, error *err) {
    draft *d = &imp->draft;
    bool may_replace = !existing_path(imp, "tokenizer.json");
    const char *key;
    json_t *value;
    json_object_foreach (json_object_get(imp->settings.tokenizer_config, "added_tokens_decoder"), key,
                         value) {
        char *end;
        int64_t id = strtoll(key, &end, 10),
                known = draft_find(d, json_meta_string(json_member(value, "content")));
        if (end == key || *end)
            id = TOKEN_NONE;
        bool wanted = known == TOKEN_NONE ? may_replace || !has_token(d, id) : may_replace && known == id;
        if (wanted && !draft_declare(d, id, value, err))
            return fail_in(err, "%s/tokenizer_config.json", imp->folder);
    }
    if (!draft_index(d, err))
        return false;
    json_object_foreach (imp->settings.added_tokens, key, value) {
        int64_t id = json_is_integer(value) ? json_integer_value(value) : TOKEN_NONE;
        meta_string text = {key, strlen(key)};
        if (!has_token(d, id) && draft_find(d, text) == TOKEN_NONE &&
            !draft_set(d, id, text, TOKEN_USER_DEFINED, err))
            return fail_in(err, "%s/added_tokens.json", imp->folder);
    }
    return draft_index(d, err);
}

/* Finds a special token, given as its text or as an object, and makes it a control token unless declared. */
static int32_t claim_special(draft *d, const json_t *name) {
    int32_t id =
        draft_find(d, json_meta_string(json_is_object(name) ? json_object_get(name, "content") : name));
    if (id == TOKEN_NONE)
        return id;
    draft_token *token = &d->tokens.items[id];
    if (!token->declared && (token->kind == TOKEN_NORMAL || token->kind == TOKEN_USER_DEFINED))
        token->kind = TOKEN_CONTROL;
    return id;
}

static const json_t *setting(const importer *imp, const char *key) {
    const json_t *value = json_member(imp->settings.tokenizer_config, key);
    return value ? value : json_member(imp->settings.special_tokens_map, key);
}

static const json_t *model_setting(const importer *imp, const char *key) {
    const json_t *value = json_member(imp->settings.config, key);
    return value ? value : json_member(json_member(imp->settings.config, "text_config"), key);
}

/* A setting such as eos_token_id holds one id or a list. TOKEN_NONE past its end. */
static int32_t listed_id(const draft *d, const json_t *value, size_t index) {
    if (json_is_array(value) || index)
        value = json_array_get(value, index);
    double id = json_is_number(value) ? json_number_value(value) : -1;
    return id >= 0 && id < (double)d->tokens.count && id == (int32_t)id ? (int32_t)id : TOKEN_NONE;
}

/* The tokenizer's settings name a role's token; failing that its own file does, and then the model's. */
static int32_t role_id(importer *imp, const char *name_key, int32_t own, const char *id_key) {
    int32_t id = claim_special(&imp->draft, setting(imp, name_key));
    if (id == TOKEN_NONE)
        id = own;
    return id == TOKEN_NONE && id_key ? listed_id(&imp->draft, model_setting(imp, id_key), 0) : id;
}

static void store_id(metadata *meta, const char *key, int32_t id) {
    if (id != TOKEN_NONE)
        meta_set_u32(meta, key, (uint32_t)id);
}

static void store_roles(importer *imp) {
    draft *d = &imp->draft;
    int32_t bos = role_id(imp, "bos_token", d->bos, "bos_token_id");
    int32_t eos = role_id(imp, "eos_token", d->eos, "eos_token_id");
    if (!d->framing_known) {
        const json_t *add_bos = setting(imp, "add_bos_token");
        d->add_bos = add_bos ? json_is_true(add_bos) : d->add_bos;
        d->add_eos = json_is_true(setting(imp, "add_eos_token"));
    }
    /* What goes around a text can only be stored as BOS and EOS. */
    d->bos = d->framing_known && d->add_bos ? d->bos : bos;
    d->eos = d->framing_known && d->add_eos ? d->eos : eos;
    d->unknown = role_id(imp, "unk_token", d->unknown, NULL);
    int32_t separator = strcmp(d->model, MODEL_WORDPIECE) == 0 ? d->eos : TOKEN_NONE;
    store_id(d->meta, KEY_BOS, d->bos);
    store_id(d->meta, KEY_EOS, d->eos);
    store_id(d->meta, KEY_UNKNOWN, d->unknown);
    store_id(d->meta, KEY_SEPARATOR, role_id(imp, "sep_token", separator, NULL));
    store_id(d->meta, KEY_PADDING, role_id(imp, "pad_token", TOKEN_NONE, "pad_token_id"));
    store_id(d->meta, KEY_MASK, role_id(imp, "mask_token", TOKEN_NONE, NULL));
    meta_set_bool(d->meta, KEY_ADD_BOS, d->add_bos && d->bos != TOKEN_NONE);
    meta_set_bool(d->meta, KEY_ADD_EOS, d->add_eos && d->eos != TOKEN_NONE);
    if (separator != TOKEN_NONE) /* or llama.cpp puts it twice between the texts of a pair */
        meta_set_bool(d->meta, KEY_ADD_SEPARATOR, !d->add_eos);

    static const char *const lists[] = {"additional_special_tokens", "extra_special_tokens"};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (size_t k = 0; k < json_array_size(setting(imp, lists[i])); k++)
            claim_special(d, json_array_get(setting(imp, lists[i]), k));
}

static bool store_ends(importer *imp, error *err) {
    draft *d = &imp->draft;
    const json_t *lists[] = {json_member(imp->settings.generation_config, "eos_token_id"),
                             model_setting(imp, "eos_token_id")};
    bool *seen = ARENA_NEW(&d->mem, bool, d->tokens.count);
    if (!seen)
        return fail_memory(err);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        for (size_t k = 0; k < MAX(json_array_size(lists[i]), 1); k++) {
            if (json_is_string(json_is_array(lists[i]) ? json_array_get(lists[i], k) : lists[i]))
                return fail(err,
                            "%s/%sconfig.json: eos_token_id must be one or more token ids, without quotes",
                            imp->folder, i ? "" : "generation_");
            int32_t id = listed_id(d, lists[i], k);
            if (id == TOKEN_NONE || id == d->eos || seen[id])
                continue;
            seen[id] = true;
            if (!array_push(&imp->ends, id))
                return fail_memory(err);
        }
    }
    /* GGUF's own keys have room for one more, which lets other programs stop there too. */
    if (imp->ends.count)
        store_id(d->meta, KEY_EOT, imp->ends.items[imp->ends.count - 1]);
    if (d->eos != TOKEN_NONE && !array_push(&imp->ends, d->eos))
        return fail_memory(err);
    meta_set_array(d->meta, KEY_ENDS, META_I32, imp->ends.items, imp->ends.count);
    return true;
}

/* Added tokens that the model has no row for can be left out; a longer vocabulary is another model's. */
static bool fit_vocabulary(importer *imp, size_t size, error *err) {
    draft *d = &imp->draft;
    if (size > VOCABULARY_LIMIT)
        return fail(
            err, "%s: a vocabulary of %zu tokens is above the limit of %d; check vocab_size in config.json",
            imp->folder, size, VOCABULARY_LIMIT);
    for (size_t id = size; size && id < d->tokens.count; id++)
        if (d->tokens.items[id].kind == TOKEN_NORMAL)
            return fail(err,
                        "%s: the tokenizer has %zu tokens but the model only %zu; use the tokenizer that the "
                        "model was trained with",
                        imp->folder, d->tokens.count, size);
    if (size && size < d->tokens.count) {
        log_line(LOG_WARN, "%s: leaving out %zu added tokens that the model has no embedding for",
                 imp->folder, d->tokens.count - size);
        d->tokens.count = size;
        d->bos = is_id(d, d->bos) ? d->bos : TOKEN_NONE;
        d->eos = is_id(d, d->eos) ? d->eos : TOKEN_NONE;
        d->unknown = is_id(d, d->unknown) ? d->unknown : TOKEN_NONE;
        return draft_index(d, err);
    }
    while (d->tokens.count < size)
        if (!array_push(&d->tokens, (draft_token){.kind = TOKEN_UNUSED}))
            return fail_memory(err);
    return true;
}

/* Appends a token as GGUF spells it. */
static void spell(buffer *out, const draft *d, size_t id) {
    const draft_token *token = &d->tokens.items[id];
    meta_string text = token->text;
    if (!text.size) {
        buffer_printf(out, "[PAD%zu]", id);
    } else if (token->kind == TOKEN_NORMAL && strcmp(d->model, MODEL_WORDPIECE) == 0) {
        size_t marker = text.size > 2 && memcmp(text.data, "##", 2) == 0 ? 2 : 0;
        buffer_puts(out, marker ? "" : SPACE_MARK);
        buffer_append(out, text.data + marker, text.size - marker);
    } else if (token->kind == TOKEN_USER_DEFINED && !token->declared &&
               strcmp(d->model, MODEL_SENTENCEPIECE) == 0) {
        unmark_spaces(out, text); /* a user-defined piece is looked for in the raw text */
    } else {
        buffer_append(out, text.data, text.size);
    }
}

/* llama.cpp leaves control tokens out of a reply, and its parser of tool calls needs to see these. */
static bool must_show(const draft_token *token) {
    static const char *const shown[] = {"<|channel>",   "<channel|>",       "<|tool_call>",
                                        "<tool_call|>", "<|tool_response>", "<tool_response|>",
                                        "<|\"|>"};
    for (size_t i = 0; token->kind == TOKEN_CONTROL && i < COUNT_OF(shown); i++)
        if (token->text.size == strlen(shown[i]) && memcmp(token->text.data, shown[i], token->text.size) == 0)
            return true;
    return false;
}

static bool store_vocabulary(draft *d, error *err) {
    size_t count = d->tokens.count;
    meta_string *texts = ARENA_NEW(&d->mem, meta_string, count);
    int32_t *kinds = ARENA_NEW(&d->mem, int32_t, count);
    float *scores = ARENA_NEW(&d->mem, float, count);
    uint8_t *matching = ARENA_NEW(&d->mem, uint8_t, count), any_matching = 0;
    bool ok = texts && kinds && scores && matching;
    buffer text = {0};
    for (size_t id = 0; ok && id < count; id++) {
        const draft_token *token = &d->tokens.items[id];
        buffer_truncate(&text, 0);
        spell(&text, d, id);
        texts[id] = (meta_string){arena_copy(&d->mem, text.data, text.size), text.size};
        ok = texts[id].data && !text.failed;
        kinds[id] = token->text.size ? (int32_t)token->kind : TOKEN_UNUSED;
        /* Where merges gave the scores, a token that none makes comes last. */
        scores[id] = d->merges.count && token->score == 0 ? -1e9f : token->score;
        matching[id] = token->kind == TOKEN_CONTROL ? token->matching & ~MATCH_NORMALIZED : token->matching;
        if (must_show(token)) {
            kinds[id] = TOKEN_USER_DEFINED;
            matching[id] |= MATCH_CONTROL;
        }
        any_matching |= matching[id];
    }
    buffer_free(&text);
    if (!ok)
        return fail_memory(err);
    meta_set_string(d->meta, KEY_MODEL, d->model);
    meta_set_array(d->meta, KEY_TOKENS, META_STRING, texts, count);
    meta_set_array(d->meta, KEY_KINDS, META_I32, kinds, count);
    if (any_matching)
        meta_set_array(d->meta, KEY_MATCHING, META_U8, matching, count);
    bool byte_level = strcmp(d->model, MODEL_BYTE_LEVEL) == 0;
    if (strcmp(d->model, MODEL_SENTENCEPIECE) == 0)
        meta_set_array(d->meta, KEY_SCORES, META_F32, scores, count);
    if (byte_level || d->merges.count)
        meta_set_array(d->meta, byte_level ? KEY_MERGES : KEY_PIECE_MERGES, META_STRING, d->merges.items,
                       d->merges.count);
    return true;
}

static bool import_all(importer *imp, size_t vocab_size, error *err) {
    if (!read_settings(imp, err) || !read_vocabulary(imp, err) || !add_listed_tokens(imp, err) ||
        !fit_vocabulary(imp, vocab_size, err))
        return false;
    store_roles(imp);
    return store_ends(imp, err) && store_vocabulary(&imp->draft, err);
}

bool tokenizer_import(metadata *meta, const char *folder, size_t vocab_size, error *err) {
    importer imp = {
        .draft = {.meta = meta, .bos = TOKEN_NONE, .eos = TOKEN_NONE, .unknown = TOKEN_NONE},
        .folder = folder,
    };
    bool ok = import_all(&imp, vocab_size, err);
    draft_free(&imp.draft);
    free(imp.ends.items);
    json_decref(imp.settings.tokenizer_config);
    json_decref(imp.settings.special_tokens_map);
    json_decref(imp.settings.added_tokens);
    json_decref(imp.settings.config);
    json_decref(imp.settings.generation_config);
    return meta->failed ? fail_memory(err) : ok;
}
