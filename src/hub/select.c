#include "hub/select.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/util.h"
#include "hub/names.h"

#define FIVE_DIGITS "[0-9][0-9][0-9][0-9][0-9]"
#define FOR_EACH_NAME(files, name)                                                                           \
    for (const char *name = json_object_iter_key(json_object_iter(files)); name; /* NOLINT */                \
         (name) = json_object_iter_key(json_object_iter_next(files, json_object_key_to_iter(name))))

enum {
    PART_SUFFIX_SIZE = sizeof "-00001-of-00002.gguf" - 1,
    PART_COUNT_AT = sizeof "-00001-of-" - 1,
};

static const char default_quant[] = "q4_k_m";

/* Shell patterns, relative to the model's folder. Numbered folders are sentence-transformers' modules. */
static const char *const metadata_files[] = {
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "quantize_config.json",
    "hadamard_packing.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]*_*/config.json",
    NULL,
};
static const char *const vocabulary_files[] = {"vocab.json",     "merges.txt",  "vocab.txt",
                                               "tiktoken.model", "tekken.json", NULL};
static const char *const whole_weights[] = {"model.safetensors", "adapter_model.safetensors", NULL};
static const char *const module_weights[] = {"[0-9]*_*/model.safetensors", NULL};
static const char *const pickles[] = {"*model*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", NULL};

static bool is_under(const char *name, const char *folder) {
    return strncmp(name, folder, strlen(folder)) == 0;
}

static bool matches(const char *name, const char *folder, const char *const *patterns) {
    for (; *patterns && is_under(name, folder); patterns++)
        if (fnmatch(*patterns, name + strlen(folder), FNM_PATHNAME) == 0)
            return true;
    return false;
}

static bool any_matches(json_t *files, const char *folder, const char *const *patterns) {
    FOR_EACH_NAME(files, name) {
        if (matches(name, folder, patterns))
            return true;
    }
    return false;
}

static bool add_matches(file_names *out, json_t *files, const char *folder, const char *const *patterns,
                        error *err) {
    FOR_EACH_NAME(files, name) {
        if (matches(name, folder, patterns) && !array_push(out, name))
            return fail_memory(err);
    }
    return true;
}

/* The listed name that is `folder` followed by `name`, or NULL. */
static const char *find(json_t *files, const char *folder, const char *name) {
    char path[LONGEST_FILE_NAME + 1];
    if (snprintf(path, sizeof path, "%s%s", folder, name) >= (int)sizeof path)
        return NULL;
    return json_object_iter_key(json_object_iter_at(files, path));
}

bool select_has_folder(json_t *files, const char *folder) {
    FOR_EACH_NAME(files, name) {
        if (is_under(name, folder))
            return true;
    }
    return false;
}

const char *select_index(json_t *files, const char *folder) {
    return find(files, folder, "model.safetensors") ? NULL
                                                    : find(files, folder, "model.safetensors.index.json");
}

bool select_has_safetensors(json_t *files, const char *folder) {
    return any_matches(files, folder, whole_weights) || select_index(files, folder);
}

bool select_metadata(file_names *out, json_t *files, const char *folder, error *err) {
    return add_matches(out, files, folder, metadata_files, err) &&
           (find(files, folder, "tokenizer.json") || add_matches(out, files, folder, vocabulary_files, err));
}

static bool add_shards(file_names *out, json_t *files, const char *folder, json_t *weight_map, error *err) {
    if (!json_object_size(weight_map))
        return fail(err, "model.safetensors.index.json has no weight_map; the upload is damaged");
    size_t first = out->count;
    FOR_EACH_NAME(weight_map, tensor) {
        const char *shard = json_member_string(weight_map, tensor);
        const char *name = shard ? find(files, folder, shard) : NULL;
        if (!name)
            return fail_as(
                err, ERROR_NOT_FOUND,
                "model.safetensors.index.json names the shard '%.200s', which is missing; try another "
                "revision",
                shard ? shard : "");
        size_t at = first;
        while (at < out->count && out->items[at] != name)
            at++;
        if (at == out->count && !array_push(out, name))
            return fail_memory(err);
    }
    return true;
}

bool select_weights(file_names *out, json_t *files, const char *folder, const json_t *index, error *err) {
    if (select_has_safetensors(files, folder))
        return (!index || add_shards(out, files, folder, json_object_get(index, "weight_map"), err)) &&
               add_matches(out, files, folder, whole_weights, err) &&
               add_matches(out, files, folder, module_weights, err);
    if (any_matches(files, folder, pickles))
        return fail(err, "has only pickle weights, which can run code when they are read; use a copy in "
                         "safetensors, as save_pretrained() of transformers writes it");
    return fail_as(
        err, ERROR_NOT_FOUND,
        "has no model.safetensors, no index of shards and no GGUF; if the model is in a folder, name "
        "it as hf://org/repo@revision/folder");
}

/* Where "-00001-of-00002.gguf" starts, or NULL. */
static const char *part_suffix(const char *name) {
    if (fnmatch("*-" FIVE_DIGITS "-of-" FIVE_DIGITS ".gguf", name, 0) != 0)
        return NULL;
    return name + strlen(name) - PART_SUFFIX_SIZE;
}

bool select_parts(file_names *out, json_t *files, const char *name, error *err) {
    const char *suffix = part_suffix(name);
    long count = suffix ? strtol(suffix + PART_COUNT_AT, NULL, 10) : 0;
    if (!count)
        return array_push(out, name) || fail_memory(err);
    for (long part = 1; part <= count; part++) {
        char wanted[LONGEST_FILE_NAME + 64];
        snprintf(wanted, sizeof wanted, "%.*s-%05ld-of-%05ld.gguf", (int)(suffix - name), name, part, count);
        const char *listed = find(files, "", wanted);
        if (!listed)
            return fail_as(err, ERROR_NOT_FOUND, "the part %s is missing; try another quant or revision",
                           wanted);
        if (!array_push(out, listed))
            return fail_memory(err);
    }
    return true;
}

/* The size of a GGUF model's name without its ending; 0 for other files, projectors and later parts. */
static size_t gguf_stem(const char *name, const char *folder) {
    if (!is_under(name, folder) || fnmatch("*.gguf", name, FNM_CASEFOLD) != 0 || strcasestr(name, "mmproj"))
        return 0;
    const char *suffix = part_suffix(name);
    if (!suffix)
        return strlen(name) - strlen(".gguf");
    return strtol(suffix + 1, NULL, 10) == 1 ? (size_t)(suffix - name) : 0;
}

bool select_has_gguf(json_t *files, const char *folder) {
    FOR_EACH_NAME(files, name) {
        if (gguf_stem(name, folder))
            return true;
    }
    return false;
}

/* As a whole word: f16 is not in bf16, nor q4_0 in q4_0_8_8. */
static bool names_quant(const char *name, size_t stem, const char *quant) {
    size_t size = strlen(quant);
    for (size_t at = 0; at + size <= stem; at++)
        if (strncasecmp(name + at, quant, size) == 0 && (!at || strchr("-._/", name[at - 1])) &&
            strchr("-./", name[at + size]))
            return true;
    return false;
}

static void list_word(buffer *list, const char *word, size_t size) {
    buffer_printf(list, "%s%.*s", list->size ? ", " : "", (int)size, word);
}

/* By convention the quant is the last word of the file's name, or else of its folder's. */
static void list_quant(buffer *list, const char *name, size_t end) {
    size_t start = end;
    while (start && !strchr("-./", name[start - 1]))
        start--;
    const char *slash = strrchr(name, '/');
    if (strcspn(name + start, "0123456789") >= end - start && slash && slash < name + end)
        list_quant(list, name, (size_t)(slash - name));
    else
        list_word(list, name + start, end - start);
}

/* Some repositories hold one model twice: whole, and in parts under the same name. */
static bool has_whole_twin(json_t *files, const char *name, size_t stem) {
    char whole[LONGEST_FILE_NAME + 1];
    snprintf(whole, sizeof whole, "%.*s.gguf", (int)stem, name);
    return part_suffix(name) && find(files, "", whole);
}

/* What a GGUF's name says that it is. */
typedef enum gguf_role {
    ROLE_MODEL,
    ROLE_IMATRIX_QUANT, /* M-imatrix-Q4_0.gguf: a model, but M-Q4_0.gguf wins over it */
    ROLE_MAYBE_HEAD,    /* M-MTP-Q4_0.gguf: a draft head, unless all the models are named so */
    ROLE_NO_MODEL,      /* mtp-M-Q4_0.gguf, imatrix.gguf */
} gguf_role;

static bool has_word(const char *name, const char *word) {
    for (const char *at = strcasestr(name, word); at; at = strcasestr(at + 1, word))
        if ((at == name || strchr("-._/", at[-1])) && strchr("-._/", at[strlen(word)]))
            return true;
    return false;
}

static gguf_role role_of(const char *name, const char *folder) {
    static const char *const heads[] = {"mtp", "dflash", "eagle3", "dspark"};
    const char *base = file_base_name(name);
    bool names_head = false;
    for (size_t i = 0; i < COUNT_OF(heads); i++) {
        size_t size = strlen(heads[i]);
        if (strncasecmp(base, heads[i], size) == 0 && strchr("-._", base[size]))
            return ROLE_NO_MODEL;
        names_head |= has_word(name + strlen(folder), heads[i]);
    }
    const char *imatrix = strcasestr(base, "imatrix");
    bool is_quantized = fnmatch("*[-._]q[1-8]*", base, FNM_CASEFOLD) == 0 ||
                        fnmatch("*[-._]iq[1-4]*", base, FNM_CASEFOLD) == 0;
    if (imatrix && (imatrix == base || !is_quantized || strcasestr(base, ".imatrix.gguf")))
        return ROLE_NO_MODEL;
    return names_head ? ROLE_MAYBE_HEAD : imatrix ? ROLE_IMATRIX_QUANT : ROLE_MODEL;
}

typedef struct choice {
    size_t count;
    const char *last;
    buffer names, quants; /* for messages */
} choice;

static void choice_free(choice *self) {
    buffer_free(&self->names);
    buffer_free(&self->quants);
}

/* The files whose role is `worst` or better, of this quant or (NULL) of any. */
static choice gather(json_t *files, const char *folder, gguf_role worst, const char *quant) {
    choice found = {0};
    FOR_EACH_NAME(files, name) {
        size_t stem = gguf_stem(name, folder);
        if (!stem || role_of(name, folder) > worst || has_whole_twin(files, name, stem) ||
            (quant && !names_quant(name, stem, quant)))
            continue;
        list_quant(&found.quants, name, stem);
        list_word(&found.names, name, strlen(name));
        found.last = name;
        found.count++;
    }
    return found;
}

const char *select_gguf(json_t *files, const char *folder, const char *quant, error *err) {
    gguf_role worst = ROLE_IMATRIX_QUANT;
    choice models = gather(files, folder, worst, NULL);
    if (!models.count)
        models = gather(files, folder, worst = ROLE_MAYBE_HEAD, NULL);
    if (!quant && models.count != 1)
        quant = default_quant;
    choice matching = gather(files, folder, ROLE_MODEL, quant);
    if (!matching.count)
        matching = gather(files, folder, worst, quant);
    if (!models.count)
        fail_as(err, ERROR_NOT_FOUND,
                "has only draft heads or importance matrices, and no model; name one of its files as "
                "hf://org/repo@revision/file");
    else if (!matching.count)
        fail_as(err, ERROR_NOT_FOUND, "has no %s GGUF; add one of these after a colon: %s", quant,
                buffer_text(&models.quants));
    else if (matching.count > 1)
        fail(err, "has several %s GGUFs; name one as hf://org/repo@revision/file: %s", quant,
             buffer_text(&matching.names));
    const char *found = matching.count == 1 ? matching.last : NULL;
    choice_free(&models);
    choice_free(&matching);
    return found;
}
