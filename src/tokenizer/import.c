/* From a Hugging Face folder to metadata: pick a reader, apply the settings files, store the result. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/report.h"
#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/draft.h"
#include "tokenizer/roles.h"

typedef struct importer {
    draft draft;
    tokenizer_folders folders;
    const char *folder; /* the one that holds the vocabulary */
    folder_settings settings;
} importer;

/* NULL if the folder has no such file. Running out of memory is recorded in the metadata. */
static const char *existing_path(importer *imp, const char *name) {
    const char *path = arena_printf(&imp->draft.mem, "%s/%s", imp->folder, name);
    if (!path)
        imp->draft.meta->failed = true;
    return path && file_exists(path) ? path : NULL;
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
    if ((path = existing_path(imp, "tiktoken.model")))
        return read_tiktoken(&imp->draft, path, &imp->settings, err);
    if ((path = existing_path(imp, "tekken.json")))
        return read_tekken(&imp->draft, path, err);
    return fail(err,
                "%s has no tokenizer.json, tokenizer.model, vocab.txt, or vocab.json with merges.txt; "
                "copy the tokenizer's files there from the model that this one was made from",
                imp->folder);
}

/* Mistral Small 3.1, and models made from it, were published with Llama 3's pattern by mistake. Their
 * vocabulary is known by its 1,000 control tokens, after which comes the byte 0. */
static void correct_tekken_pattern(importer *imp) {
    draft *d = &imp->draft;
    const char *pre = meta_get_string(d->meta, KEY_PRE);
    if (!pre || (strcmp(pre, "llama-bpe") != 0 && strcmp(pre, "dbrx") != 0) ||
        draft_find(d, (meta_string){"[INST]", strlen("[INST]")}) != 3 ||
        draft_find(d, (meta_string){"\xc4\x80", 2}) != 1000)
        return;
    log_line(LOG_NOTE,
             "%s: tokenizer.json has Llama 3's pattern with Mistral's vocabulary; using Mistral's pattern",
             imp->folder);
    draft_use_byte_level(d, pre_tokenizer_named("tekken"), true, false);
}

static void apply_normalizer_settings(importer *imp) {
    draft *d = &imp->draft;
    bool is_wordpiece = strcmp(d->model, MODEL_WORDPIECE) == 0;
    if (is_wordpiece && (settings_name_bert(&imp->settings) || settings_name_class(&imp->settings, "MPNet")))
        draft_use_bert_settings(d, &imp->settings);
    if (strcmp(d->model, MODEL_UNIGRAM) == 0 && settings_name_class(&imp->settings, "XLMRoberta"))
        draft_use_xlm_roberta_settings(d, &imp->settings);
    /* sentence-transformers lowers the case itself, and leaves accents to the tokenizer. */
    if (json_is_true(json_member(imp->settings.sentence_config, "do_lower_case")))
        meta_set_bool(d->meta, is_wordpiece ? KEY_LOWERCASE : KEY_LOWERCASE_FIRST, true);
}

static bool is_id(const draft *d, int64_t id) {
    return id >= 0 && id < (int64_t)d->tokens.count;
}

static bool has_token(const draft *d, int64_t id) {
    return is_id(d, id) && d->tokens.items[id].text.data;
}

/* Adds the tokens that the settings list. They never change a token of tokenizer.json, but may rename or
 * flag one of the older formats, which have no such fields. */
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
            return fail_in(err, "%s/tokenizer_config.json",
                           tokenizer_folder_of(imp->folders, "tokenizer_config.json"));
    }
    if (!draft_index(d, err))
        return false;
    json_object_foreach (imp->settings.added_tokens, key, value) {
        int64_t id = json_is_integer(value) ? json_integer_value(value) : TOKEN_NONE;
        meta_string text = {key, strlen(key)};
        if (!has_token(d, id) && draft_find(d, text) == TOKEN_NONE &&
            !draft_set(d, id, text, TOKEN_USER_DEFINED, err))
            return fail_in(err, "%s/added_tokens.json",
                           tokenizer_folder_of(imp->folders, "added_tokens.json"));
    }
    return draft_index(d, err);
}

/* Without its BOS or EOS token the model would be prompted wrongly, or never stop. */
static bool check_roles_fit(const importer *imp, size_t size, error *err) {
    static const char *const roles[] = {"bos_token", "eos_token"};
    for (size_t i = 0; size && i < COUNT_OF(roles); i++) {
        meta_string text = role_text(settings_of_tokenizer(&imp->settings, roles[i]));
        int32_t id = draft_find(&imp->draft, text);
        if (id >= (int32_t)size)
            return fail(err,
                        "%s: the %s %.64s has id %d, but the model has embeddings for only %zu tokens; save "
                        "the model or adapter with its resized embeddings",
                        imp->folder, roles[i], text.data, id, size);
    }
    return true;
}

static bool has_role(const importer *imp, int32_t id) {
    json_t *files[] = {imp->settings.tokenizer_config, imp->settings.special_tokens_map}, *value;
    const char *name;
    for (size_t i = 0; i < COUNT_OF(files); i++)
        json_object_foreach (files[i], name, value)
            if (file_has_ending(name, "_token") && draft_find(&imp->draft, role_text(value)) == id)
                return true;
    return false;
}

/* An adapter was trained on the tokens that it added, unless they only stand for padding or an image. */
static bool check_adapter_tokens_fit(const importer *imp, size_t size, error *err) {
    const draft *d = &imp->draft;
    for (size_t id = size; size && imp->folder == imp->folders.adapter && id < d->tokens.count; id++)
        if (d->tokens.items[id].text.size && !has_role(imp, (int32_t)id))
            return fail(err,
                        "%s: the token %.64s has id %zu, but the model has embeddings for only %zu tokens; "
                        "save the adapter with save_embedding_layers=True",
                        imp->folder, d->tokens.items[id].text.data, id, size);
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
    if (!check_roles_fit(imp, size, err) || !check_adapter_tokens_fit(imp, size, err))
        return false;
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
        /* If the scores come from merges, a token that no merge produces gets the lowest score. */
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
    if (strcmp(d->model, MODEL_SENTENCEPIECE) == 0 || strcmp(d->model, MODEL_UNIGRAM) == 0)
        meta_set_array(d->meta, KEY_SCORES, META_F32, scores, count);
    if (byte_level || d->merges.count)
        meta_set_array(d->meta, byte_level ? KEY_MERGES : KEY_PIECE_MERGES, META_STRING, d->merges.items,
                       d->merges.count);
    return true;
}

/* Describes a GGUF's special tokens as its config.json did. NULL when memory runs out. */
static json_t *config_of_gguf(const metadata *meta) {
    static const char *const single_ends[] = {KEY_EOT, KEY_EOM, KEY_EOS};
    const meta_entry *listed = meta_find(meta, KEY_ENDS);
    json_t *config = json_object(), *ends = json_array();
    int64_t id;
    for (size_t i = 0; listed && meta_int_at(listed, i, &id); i++)
        ends = json_appended(ends, json_integer(id));
    for (size_t i = 0; i < COUNT_OF(single_ends); i++)
        if (meta_get_int(meta, single_ends[i], &id))
            ends = json_appended(ends, json_integer(id));
    json_put(&config, "eos_token_id", ends);
    if (meta_get_int(meta, KEY_BOS, &id))
        json_put(&config, "bos_token_id", json_integer(id));
    return config;
}

static bool is_tokenizer_key(const char *key) {
    /* These two describe the model, despite their names. */
    if (file_has_ending(key, ".suppress_tokens") || file_has_ending(key, ".token_type_count"))
        return false;
    return strncmp(key, "tokenizer.ggml.", strlen("tokenizer.ggml.")) == 0 ||
           strncmp(key, "ingot.tokenizer.", strlen("ingot.tokenizer.")) == 0;
}

static bool remove_gguf_tokenizer(importer *imp, error *err) {
    metadata *meta = imp->draft.meta;
    imp->settings.config = config_of_gguf(meta);
    for (size_t i = meta->entries.count; i-- > 0;)
        if (is_tokenizer_key(meta->entries.items[i].key))
            meta_remove(meta, meta->entries.items[i].key);
    return imp->settings.config || fail_memory(err);
}

static bool import_all(importer *imp, size_t vocab_size, error *err) {
    if (!settings_read(&imp->settings, imp->folders, err) ||
        !(imp->folders.model || remove_gguf_tokenizer(imp, err)) || !read_vocabulary(imp, err) ||
        !add_listed_tokens(imp, err) || !fit_vocabulary(imp, vocab_size, err))
        return false;
    correct_tekken_pattern(imp);
    apply_normalizer_settings(imp);
    roles_store(&imp->draft, &imp->settings);
    return roles_store_ends(&imp->draft, &imp->settings, imp->folders, err) &&
           store_vocabulary(&imp->draft, err);
}

bool tokenizer_import_folders(metadata *meta, tokenizer_folders folders, size_t vocab_size, error *err) {
    importer imp = {
        .draft = {.meta = meta, .bos = TOKEN_NONE, .eos = TOKEN_NONE, .unknown = TOKEN_NONE},
        .folders = folders,
        .folder = tokenizer_folder_of(folders, "tokenizer.json"),
    };
    bool ok = import_all(&imp, vocab_size, err);
    draft_free(&imp.draft);
    settings_free(&imp.settings);
    return meta->failed ? fail_memory(err) : ok;
}

bool tokenizer_import(metadata *meta, const char *folder, size_t vocab_size, error *err) {
    return tokenizer_import_folders(meta, (tokenizer_folders){.model = folder}, vocab_size, err);
}
