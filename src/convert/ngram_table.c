#include "convert/ngram_table.h"

#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/ngrams.h"

enum {
    NAME_SIZE = 256,
};

/* The module that holds the table and the lists. */
typedef struct finder {
    const safetensors *set;
    char module[NAME_SIZE];
    bool *used;
} finder;

static const safe_tensor *take(const finder *f, const char *name) {
    char full[2 * NAME_SIZE];
    snprintf(full, sizeof full, "%s%s", f->module, name);
    const safe_tensor *t = safetensors_find(f->set, full);
    if (t)
        f->used[t - f->set->tensors.items] = true;
    return t;
}

static void find_module(finder *f, const model_shape *shape, const char *member) {
    for (const safe_tensor *t = f->set->tensors.items; t < f->set->tensors.items + f->set->tensors.count; t++)
        if (file_has_ending(t->name, member) && !family_ignores_source(shape->family, t->name))
            snprintf(f->module, sizeof f->module, "%.*s", (int)(strlen(t->name) - strlen(member)), t->name);
}

/* The multipliers have more bits than a float holds, so no other type will do. */
static bool read_list(const finder *f, const ngram_list *list, error *err) {
    const safe_tensor *t = take(f, list->source);
    if (!t || strcmp(t->dtype, "I64") != 0 || t->value_count != list->count)
        return fail(err, "the n-gram table needs tensor %s%s, of %zu I64 values; download the model again",
                    f->module, list->source, list->count);
    return file_read_at(t->file, t->offset, list->values, list->count * sizeof *list->values, err);
}

static const safe_tensor *take_shard(const finder *f, size_t index) {
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "ngram_embedding.shard_%zu.weight", index);
    const safe_tensor *t = take(f, name);
    return t || index ? t : take(f, "ngram_embedding.weight");
}

/* FP8 shards share one scale, which a GGUF keeps as a tensor of its own. */
static bool bind_shard(const finder *f, const safe_tensor *t, const ngram_shape *n, stored_matrix *out,
                       error *err) {
    if (t->packing || t->dim_count != 2 || t->shape[1] != (uint64_t)n->head_size || !t->value_count)
        return fail(err, "%s: tensor %s is not plain rows of %d values, as config.json makes it",
                    t->file->path, t->name, n->head_size);
    *out = (stored_matrix){.values = t, .rows = t->shape[0], .columns = t->shape[1]};
    return (strcmp(t->dtype, "F8_E4M3") == 0 && take(f, "ngram_embedding.weight_scale")) ||
           stored_matrix_bind(out, t, false, err);
}

static bool bind_shards(const finder *f, ngram_shape *n, stored_matrix *shards, error *err) {
    const safe_tensor *t;
    size_t rows = 0;
    for (size_t i = 0; (t = take_shard(f, i)); i++) {
        if (!bind_shard(f, t, n, &shards[i], err))
            return false;
        if (rows != i * shards[0].rows || shards[i].rows > shards[0].rows)
            return fail(err, "%s: the n-gram table's shards differ in length before the last", t->file->path);
        rows += shards[i].rows;
    }
    n->rows = (int)MIN(rows, INT32_MAX);
    return shape_check_size("the number of rows in the n-gram table", (int64_t)rows, INT32_MAX, err);
}

const stored_matrix *ngram_table_open(const safetensors *set, model_shape *shape, bool *used, arena *mem,
                                      error *err) {
    finder f = {.set = set, .used = used};
    ngram_list lists[NGRAM_LISTS];
    ngram_lists(&shape->ngrams.hash, lists);
    find_module(&f, shape, lists[0].source);
    stored_matrix *shards = ARENA_NEW(mem, stored_matrix, set->tensors.count);
    bool ok = shards || fail_memory(err);
    for (size_t i = 0; ok && i < NGRAM_LISTS; i++)
        ok = read_list(&f, &lists[i], err);
    return ok && bind_shards(&f, &shape->ngrams, shards, err) && ngrams_check(shape, err) ? shards : NULL;
}
