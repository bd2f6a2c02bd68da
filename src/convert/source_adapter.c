#include "convert/source_adapter.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "model/model.h"
#include "tokenizer/files.h"

static const char embedding_name[] = "token_embd.weight", head_name[] = "output.weight";

static bool names_whole_adapter(source *src, const model_shape *shape) {
    tensor_specs specs = {0};
    bool ok = shape_list_tensors(shape, &src->mem, &specs, NULL);
    for (size_t i = 0; ok && i < specs.count; i++)
        ok = lora_bind(&src->adapter, &specs.items[i], &(lora_change){0}, NULL);
    ok = ok && lora_check_all_used(&src->adapter, NULL);
    memset(src->adapter.used, 0, src->adapter.weights.tensors.count * sizeof *src->adapter.used);
    free(specs.items);
    return ok;
}

/* A GGUF does not say which of the families that share its architecture it came from, but the adapter may. */
static void choose_family(source *src, model_shape *shape) {
    const family *first = shape->family;
    while (shape->family && !names_whole_adapter(src, shape))
        shape->family = family_next_alike(shape->family);
    shape->family = shape->family ? shape->family : first;
}

/* An adapter knows tensors by their Hugging Face names, which only the family can tell. */
static bool find_gguf_specs(source *src, error *err) {
    model *m = model_open(src->origin.path, err);
    if (m)
        choose_family(src, &m->shape);
    bool ok = m && model_check_unscaled(m, "--lora", err) &&
              shape_list_tensors(&m->shape, &src->mem, &src->specs, err);
    if (ok) {
        src->family = m->shape.family;
        src->vocabulary = (size_t)m->shape.vocabulary;
    }
    model_close(m);
    for (size_t i = 0; ok && i < src->specs.count; i++) {
        const tensor *t = gguf_find_tensor(src->file, src->specs.items[i].name);
        if (t)
            src->tensors.items[t - src->file->tensors].spec = &src->specs.items[i];
    }
    return ok;
}

static bool same_values(const stored_matrix *a, const stored_matrix *b) {
    return a->values == b->values || (a->values && b->values && checkpoint_same_bytes(a->values, b->values));
}

static bool same_change(const lora_change *a, const lora_change *b) {
    return !a->right.values && !b->right.values && same_values(&a->replacement, &b->replacement) &&
           a->tokens.rows == b->tokens.rows && same_values(&a->tokens, &b->tokens) &&
           (!a->tokens.rows || memcmp(a->token_ids, b->token_ids, a->tokens.rows * sizeof(size_t)) == 0);
}

/* In PEFT, tied matrices share their frozen weights and the embedding's trainable tokens, but not the rest.
 */
static void share_tied_parts(lora_change *embedding, lora_change *head) {
    if (!head->tokens.values && (head->frozen || !head->replacement.values)) {
        head->tokens = embedding->tokens;
        head->token_ids = embedding->token_ids;
    }
    if (embedding->frozen && !head->replacement.values)
        head->replacement = embedding->replacement;
    if (head->frozen && !embedding->replacement.values)
        embedding->replacement = head->replacement;
}

/* A tied model gets an output matrix of its own if the adapter makes that differ from the embedding. */
static bool untie_if_needed(source *src, error *err) {
    source_tensor *embedding = (source_tensor *)source_find(src, embedding_name);
    const tensor_spec *head = NULL;
    for (size_t i = 0; i < src->specs.count; i++)
        if (strcmp(src->specs.items[i].name, head_name) == 0)
            head = &src->specs.items[i];
    if (!embedding || !head || source_find(src, head_name))
        return true;
    source_tensor copy = *embedding;
    copy.info.name = head->name;
    copy.spec = head;
    if (!lora_bind(&src->adapter, head, &copy.change, err))
        return false;
    share_tied_parts(&embedding->change, &copy.change);
    return same_change(&embedding->change, &copy.change) || array_push(&src->tensors, copy) ||
           fail_memory(err);
}

static bool has_row_for_each_token(const source_tensor *t) {
    return t->spec && (file_has_ending(t->info.name, embedding_name) || strcmp(t->info.name, head_name) == 0);
}

/* The size that resize_token_embeddings() gave the vocabulary before training. */
static size_t trained_vocabulary(const source *src) {
    size_t size = src->vocabulary;
    for (const source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++) {
        if (!has_row_for_each_token(t))
            continue;
        if (t->change.replacement.values)
            return t->change.replacement.rows;
        for (size_t i = 0; i < t->change.tokens.rows; i++)
            size = MAX(size, t->change.token_ids[i] + 1);
    }
    return size;
}

static bool check_added_rows(source *src, const source_tensor *t, error *err) {
    size_t added = t->change.added_rows, found = 0;
    bool *trained = ARENA_NEW(&src->mem, bool, added);
    if (!trained)
        return fail_memory(err);
    for (size_t i = 0; i < t->change.tokens.rows; i++) {
        size_t id = t->change.token_ids[i];
        if (id >= src->vocabulary && id - src->vocabulary < added && !trained[id - src->vocabulary]) {
            trained[id - src->vocabulary] = true;
            found++;
        }
    }
    return found == added || fail(err,
                                  "%s: adds %zu tokens but lacks their rows of %s; save the adapter with "
                                  "save_embedding_layers=True, or merge it with PEFT",
                                  src->adapter_folder, added, t->spec->sources[0]);
}

static bool resize_tensor(source *src, source_tensor *t, size_t size, error *err) {
    src->specs.items[t->spec - src->specs.items].dims[1] = t->info.dims[1] = size;
    if (!t->change.replacement.values && size > src->vocabulary)
        t->change.added_rows = size - src->vocabulary;
    return (!t->change.added_rows || check_added_rows(src, t, err)) && tensor_set_size(&t->info, err);
}

static bool resize_vocabulary(source *src, error *err) {
    size_t size = trained_vocabulary(src);
    if (size == src->vocabulary)
        return true;
    if (size > MODEL_MAX_VOCABULARY)
        return fail(err, "%s: a vocabulary of %zu tokens is above the limit of %d", src->adapter_folder, size,
                    MODEL_MAX_VOCABULARY);
    if (!tokenizer_has_vocabulary(src->adapter_folder))
        return fail(err,
                    "%s: has embeddings for %zu tokens where the model has %zu, but no tokenizer; save the "
                    "tokenizer that it was trained with into this folder",
                    src->adapter_folder, size, src->vocabulary);
    for (source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++)
        if (has_row_for_each_token(t) && !resize_tensor(src, t, size, err))
            return false;
    src->vocabulary = size;
    const char *key = arena_printf(&src->mem, "%s.vocab_size", src->family->architecture);
    if (key)
        meta_set_u32(&src->meta, key, (uint32_t)size);
    return key || fail_memory(err);
}

static bool accept_change(source_tensor *t, error *err) {
    if (!lora_check_change(&t->change, t->spec, err))
        return false;
    if (t->change.replacement.values) {
        t->matrix = t->change.replacement;
        t->experts = NULL;
        t->info.data = NULL;
        t->info.type = TYPE_F32;
    }
    return true;
}

bool source_merge_adapter(source *src, error *err) {
    if (!lora_open(&src->adapter, src->adapter_folder, err) || (src->file && !find_gguf_specs(src, err)))
        return false;
    for (source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++)
        if (t->spec && !lora_bind(&src->adapter, t->spec, &t->change, err))
            return false;
    if (!untie_if_needed(src, err) || !resize_vocabulary(src, err))
        return false;
    for (source_tensor *t = src->tensors.items; t < src->tensors.items + src->tensors.count; t++)
        if (t->spec && !accept_change(t, err))
            return false;
    if (!array_push(&src->adapter_files, src->adapter.weights.files[0].path) ||
        !array_push(&src->adapter_files, src->adapter.config_path))
        return fail_memory(err);
    return lora_check_all_used(&src->adapter, err);
}
