#include "convert/source_folder.h"

#include <stdio.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/ngram_table.h"
#include "convert/packed_layouts.h"
#include "convert/packed_settings.h"
#include "model/model.h"
#include "model/modules.h"

/* Matches a checkpoint's tensors with a family's. */
typedef struct binder {
    source *src;
    const model_shape *shape;
    bool *used;                  /* for each of the checkpoint's tensors */
    const stored_matrix *shards; /* of the n-gram table */
} binder;

static const safe_tensor *find_stored(const binder *b, const tensor_spec *spec) {
    for (size_t i = 0; i < COUNT_OF(spec->sources); i++) {
        const safe_tensor *t =
            spec->sources[i] ? safetensors_find(&b->src->checkpoint, spec->sources[i]) : NULL;
        if (t)
            return t;
    }
    return NULL;
}

static const safe_tensor *find_stored_as(const binder *b, const char *gguf_name) {
    for (size_t i = 0; i < b->src->specs.count; i++)
        if (strcmp(b->src->specs.items[i].name, gguf_name) == 0)
            return find_stored(b, &b->src->specs.items[i]);
    return NULL;
}

/* A tied model's one matrix may be saved under either name, or twice. Two that differ are both kept, as
 * transformers keeps them. */
static const safe_tensor *choose_stored(const binder *b, const tensor_spec *spec) {
    const safe_tensor *t = find_stored(b, spec);
    if (t)
        b->used[t - b->src->checkpoint.tensors.items] = true;
    if (b->shape->tied && !t && strcmp(spec->name, "token_embd.weight") == 0)
        return find_stored_as(b, "output.weight");
    if (b->shape->tied && t && strcmp(spec->name, "output.weight") == 0) {
        const safe_tensor *embedding = find_stored_as(b, "token_embd.weight");
        return embedding && !checkpoint_same_bytes(embedding, t) ? t : NULL;
    }
    return t;
}

static bool fail_absent(const binder *b, const tensor_spec *spec, error *err) {
    return fail(err, "%s: the weights lack tensor %s, which config.json calls for; download both again",
                b->src->origin.path, spec->sources[0]);
}

static bool is_half(const tensor_spec *spec) {
    return spec->flags & (RULE_FIRST_HALF | RULE_SECOND_HALF);
}

/* Leaves out->values NULL for an optional tensor that is absent. */
static bool bind_matrix(const binder *b, const tensor_spec *spec, stored_matrix *out, error *err) {
    const safe_tensor *stored = choose_stored(b, spec);
    if (!stored)
        return spec->optional || fail_absent(b, spec, err);
    if (spec->optional && packed_is_empty_bias(&b->src->checkpoint, stored))
        return true;
    if (!stored_matrix_bind(out, stored, spec->transposed, err))
        return false;
    /* An expert that has tensors of its own has its gate and up apart. */
    bool halved = is_half(spec) && !(spec->flags & RULE_EXPERTS);
    bool alternates = spec->flags & RULE_ALTERNATING, is_second = halved && spec->flags & RULE_SECOND_HALF;
    size_t rows = spec->dims[1], all_rows = halved && !alternates ? 2 * rows : rows + spec->skipped_rows;
    size_t all_columns = alternates ? 2 * spec->dims[0] : spec->dims[0];
    if (reordering_selects(&spec->row_order))
        all_rows = spec->row_order.span * spec->row_order.ways;
    if (out->columns != all_columns || out->rows != all_rows)
        return fail(err,
                    "%s: tensor %s is %zu by %zu but config.json makes it %zu by %zu; download both again",
                    stored->file->path, stored->name, out->rows, out->columns, all_rows, all_columns);
    out->rows = rows;
    out->columns = spec->dims[0];
    out->top = is_second && !alternates ? rows : spec->skipped_rows;
    out->left = is_second && alternates;
    out->column_step = alternates ? 2 : 1;
    return true;
}

/* Copies the spec with `middle` in place of the '#' in its source names. What follows the '#' is dropped
 * unless `keeps_rest`. */
static bool fill_mark(const binder *b, const tensor_spec *spec, const char *middle, bool keeps_rest,
                      tensor_spec *out, error *err) {
    *out = *spec;
    for (size_t i = 0; i < COUNT_OF(spec->sources); i++) {
        const char *name = spec->sources[i];
        if (!name)
            continue;
        int mark = (int)strcspn(name, "#");
        out->sources[i] =
            arena_printf(&b->src->mem, "%.*s%s%s", mark, name, middle, keeps_rest ? name + mark + 1 : "");
        if (!out->sources[i])
            return fail_memory(err);
    }
    return true;
}

/* One tensor holds every expert's matrix, with gate and up together. As in transformers, the matrices count
 * as transposed only if they don't fit otherwise, unless the family says that they are. */
static bool bind_stacked(const tensor_spec *spec, const safe_tensor *stored, stored_matrix *experts,
                         error *err) {
    size_t columns = spec->dims[0], rows = spec->dims[1], count = spec->dims[2];
    size_t all_rows = is_half(spec) ? 2 * rows : rows;
    size_t step = spec->flags & RULE_ALTERNATING ? 2 : 1, second = step == 2 ? 1 : rows;
    bool transposed =
        (spec->transposed || stored->shape[1] != all_rows) && !(stored->packing && stored->packing->upright);
    if (stored->dim_count != 3 || stored->shape[0] != count || stored->shape[1 + transposed] != all_rows ||
        stored->shape[2 - transposed] != columns)
        return fail(err,
                    "%s: tensor %s is not %zu by %zu by %zu, as config.json makes it; download both again",
                    stored->file->path, stored->name, count, all_rows, columns);
    stored_matrix whole;
    if (!stored_matrix_bind(&whole, stored, transposed, err))
        return false;
    for (size_t expert = 0; expert < count; expert++) {
        stored_matrix *part = &experts[expert];
        *part = whole;
        part->rows = rows;
        part->columns = columns;
        part->top = expert * stored->shape[1];
        *(transposed ? &part->left : &part->top) += spec->flags & RULE_SECOND_HALF ? second : 0;
        part->row_step = step;
    }
    return true;
}

/* One matrix holds each head's rows for keys, and then its rows for values. A group has only the second kind.
 */
static bool bind_heads(const binder *b, const tensor_spec *spec, stored_matrix *heads, error *err) {
    tensor_spec all = *spec;
    all.transposed = false;
    all.dims[0] = spec->dims[spec->transposed];
    all.dims[1] = spec->head_rows * spec->dims[2];
    stored_matrix whole = {0};
    if (!bind_matrix(b, &all, &whole, err))
        return false;
    for (size_t head = 0; head < spec->dims[2]; head++)
        heads[head] = (stored_matrix){.values = whole.values,
                                      .rows = spec->dims[1],
                                      .columns = spec->dims[0],
                                      .transposed = spec->transposed,
                                      .top = spec->head_rows * head +
                                             (spec->transposed ? 0 : spec->head_rows - spec->dims[1])};
    return true;
}

static bool bind_numbered(const binder *b, const tensor_spec *spec, stored_matrix *experts, error *err) {
    for (size_t expert = 0; expert < spec->dims[2]; expert++) {
        char number[24];
        snprintf(number, sizeof number, "%zu", expert);
        tensor_spec one;
        if (!fill_mark(b, spec, number, true, &one, err) || !bind_matrix(b, &one, &experts[expert], err))
            return false;
    }
    return true;
}

static bool bind_experts(const binder *b, const tensor_spec *spec, stored_matrix *experts, error *err) {
    tensor_spec all = *spec;
    bool may_be_numbered = strchr(all.sources[0], '#');
    if (may_be_numbered &&
        !fill_mark(b, spec, is_half(spec) ? "gate_up_proj" : "down_proj", false, &all, err))
        return false;
    const safe_tensor *stacked = choose_stored(b, &all);
    if (!stacked && !may_be_numbered)
        return fail_absent(b, &all, err);
    return stacked ? bind_stacked(spec, stacked, experts, err) : bind_numbered(b, spec, experts, err);
}

static bool bind_stack(const binder *b, source_tensor *t, error *err) {
    stored_matrix *matrices = ARENA_NEW(&b->src->mem, stored_matrix, t->spec->dims[2]);
    if (!matrices)
        return fail_memory(err);
    if (!(t->spec->flags & (RULE_HEADS | RULE_GROUPS) ? bind_heads : bind_experts)(b, t->spec, matrices, err))
        return false;
    t->experts = matrices;
    t->matrix = matrices[0];
    return true;
}

/* The table is small, so it is read at once and then copied as a GGUF's tensor would be. */
static bool load_expert_ids(const binder *b, source_tensor *t, error *err) {
    const safe_tensor *stored = choose_stored(b, t->spec);
    if (!stored)
        return fail_absent(b, t->spec, err);
    size_t used = t->info.dims[0], tokens = t->info.dims[1];
    if (stored->dim_count != 2 || stored->shape[1] != used ||
        !checkpoint_holds_integers(stored, tokens * used))
        return fail(err,
                    "%s: tensor %s is not %zu by %zu integers, as config.json makes it; download both again",
                    stored->file->path, stored->name, tokens, used);
    int32_t *ids = ARENA_NEW(&b->src->mem, int32_t, (tokens * used));
    if (!ids)
        return fail_memory(err);
    for (size_t i = 0; i < tokens * used; i++) {
        int64_t id = checkpoint_integer_at(stored, i);
        if (id < 0 || id >= b->shape->experts)
            return fail(err, "%s: tensor %s names expert %lld of %d; download the model again",
                        stored->file->path, stored->name, (long long)id, b->shape->experts);
        ids[i] = (int32_t)id;
    }
    t->info.type = TYPE_I32;
    t->info.data = ids;
    return tensor_set_size(&t->info, err);
}

static bool bind_halves(const binder *b, source_tensor *t, error *err) {
    tensor_spec left = *t->spec;
    left.dims[0] /= 2;
    tensor_spec right = left;
    left.sources[2] = left.sources[3] = NULL;
    right.sources[0] = right.sources[2];
    right.sources[1] = arena_printf(&b->src->mem, "%s%s", b->shape->family->source_root, right.sources[0]);
    return bind_matrix(b, &left, &t->matrix, err) && bind_matrix(b, &right, &t->right, err);
}

static bool copy_to_metadata(const binder *b, const source_tensor *t, error *err) {
    size_t rows = t->info.dims[1], count = rows * t->info.dims[0];
    const char *key = arena_printf(&b->src->mem, TENSOR_KEY_PREFIX "%s", t->info.name);
    float *values = ARENA_NEW(&b->src->mem, float, count);
    read_scratch scratch = {0};
    bool ok = ((key && values) || fail_memory(err)) && source_read_rows(t, 0, rows, values, &scratch, err);
    if (ok)
        meta_set_array(&b->src->meta, key, META_F32, values, count);
    read_scratch_free(&scratch);
    return ok;
}

static bool bind_values(const binder *b, source_tensor *t, error *err) {
    const tensor_spec *spec = t->spec;
    if (spec->flags & RULE_EXPERT_IDS)
        return load_expert_ids(b, t, err);
    if (spec->flags & RULE_SIDE_BY_SIDE)
        return bind_halves(b, t, err);
    if (spec->flags & RULE_SHARDED && b->shards) {
        t->experts = b->shards;
        t->matrix = b->shards[0];
        return true;
    }
    return spec->dim_count == 3 ? bind_stack(b, t, err) : bind_matrix(b, spec, &t->matrix, err);
}

static bool bind_spec(const binder *b, const tensor_spec *spec, error *err) {
    source_tensor t = {.info = {spec->name, TYPE_F32, spec->dim_count, .data = spec->generated},
                       .spec = spec};
    memcpy(t.info.dims, spec->dims, sizeof t.info.dims);
    if (!spec->generated && !bind_values(b, &t, err))
        return false;
    if (spec->flags & RULE_IN_METADATA)
        return copy_to_metadata(b, &t, err);
    bool absent = spec->idle || (!t.info.data && !t.matrix.values);
    return absent || array_push(&b->src->tensors, t) || fail_memory(err);
}

static bool bind_tensors(source *src, model_shape *shape, error *err) {
    binder b = {src, shape, .used = ARENA_NEW(&src->mem, bool, src->checkpoint.tensors.count)};
    if (!b.used)
        return fail_memory(err);
    if (shape->ngrams.hash.size &&
        !(b.shards = ngram_table_open(&src->checkpoint, shape, b.used, &src->mem, err)))
        return fail_in(err, "%s", src->origin.path);
    if (!shape_list_tensors(shape, &src->mem, &src->specs, err))
        return false;
    for (size_t i = 0; i < src->specs.count; i++)
        if (!bind_spec(&b, &src->specs.items[i], err))
            return false;
    for (size_t i = 0; i < src->checkpoint.tensors.count; i++) {
        const safe_tensor *t = &src->checkpoint.tensors.items[i];
        if (!b.used[i] && !checkpoint_is_scale(t->name) && !packed_is_empty_bias(&src->checkpoint, t) &&
            !family_ignores_source(shape->family, t->name) &&
            !(shape->skips_mtp && shape_source_is_mtp(shape, t->name)))
            return fail(err,
                        "%s: tensor %s has no place in the %s model that config.json describes; "
                        "check that the two belong together",
                        t->file->path, t->name, shape->family->architecture);
    }
    return true;
}

static void explain_no_config(const char *folder, error *err) {
    if (lora_in_folder(folder))
        fail(err, "%s: is an adapter, not a model; give its base model, and this folder as --lora", folder);
    else
        fail(err, "%s: has no config.json; give a Hugging Face model's folder or a GGUF file", folder);
}

static json_t *read_config(const char *folder, model_shape *shape, error *err) {
    arena mem = {0};
    const char *path = arena_printf(&mem, "%s/config.json", folder);
    json_t *config = NULL;
    if (!path)
        fail_memory(err);
    else if (!file_exists(path))
        explain_no_config(folder, err);
    else
        config = json_read_object(path, err);
    if (config && !(shape_from_config(shape, config, path, err) && packed_check_config(config, path, err))) {
        json_decref(config);
        config = NULL;
    }
    arena_free(&mem);
    return config;
}

static void describe_model(source *src, const model_shape *shape) {
    shape_to_metadata(shape, &src->meta);
    src->family = shape->family;
    src->vocabulary = (size_t)shape->vocabulary;
    src->pooled = shape->pooling != POOLING_NONE;
    src->gguf_only = shape->family->gguf_only;
    meta_set_string(&src->meta, "general.type", "model");
}

static json_t *read_shape(source *src, model_shape *shape, error *err) {
    json_t *config = read_config(src->origin.path, shape, err);
    if (config && shape_read_modules(shape, src->origin.path, err))
        return config;
    json_decref(config);
    return NULL;
}

bool source_describe_folder(source *src, error *err) {
    model_shape shape;
    json_t *config = read_shape(src, &shape, err);
    if (!config)
        return false;
    describe_model(src, &shape);
    json_decref(config);
    return true;
}

/* transformers saves a model without its MTP layer, whatever the config says. */
static bool open_weights(source *src, const json_t *config, model_shape *shape, error *err) {
    if (!safetensors_open_folder(&src->checkpoint, src->origin.path, err) ||
        !packed_assemble(&src->checkpoint, config, err))
        return false;
    _Static_assert((int)MODEL_MAX_DENSE <= (int)SAFE_MAX_MODULES, "each Dense module has a file");
    for (int i = 0; i < MODEL_MAX_DENSE && shape->dense[i].outputs; i++)
        if (!safetensors_add_module(&src->checkpoint, src->origin.path, dense_folders[i], err))
            return false;
    shape->mtp_layers = 0;
    for (size_t i = 0; i < src->checkpoint.tensors.count; i++)
        shape->mtp_layers |= shape_source_is_mtp(shape, src->checkpoint.tensors.items[i].name);
    if (shape->mtp_layers && shape->skips_mtp) {
        log_line(LOG_NOTE,
                 "the checkpoint's drafter is not a single MTP layer with attention, so it is left out");
        shape->mtp_layers = 0;
    }
    return true;
}

/* mlx-lm saves most dense models as transformers does. For the others it renames, stacks or transposes
 * tensors, so that binding fails. */
static bool explain_mlx(const source *src, error *err) {
    if (!src->checkpoint.saved_by_mlx || !err || err->kind == ERROR_MEMORY)
        return false;
    return fail(err,
                "%s: was saved by MLX, which rearranges this family's tensors; convert the original Hugging "
                "Face model",
                src->origin.path);
}

bool source_load_folder(source *src, error *err) {
    model_shape shape;
    json_t *config = read_shape(src, &shape, err);
    bool ok = config && open_weights(src, config, &shape, err) &&
              (bind_tensors(src, &shape, err) || explain_mlx(src, err));
    json_decref(config);
    if (ok)
        describe_model(src, &shape);
    for (size_t i = 0; ok && i < src->checkpoint.file_count; i++)
        ok = array_push(&src->files, src->checkpoint.files[i].path) || fail_memory(err);
    return ok;
}
