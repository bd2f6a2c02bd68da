#include "convert/served_adapter.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "chat/chat_template.h"
#include "convert/plan.h"
#include "model/model.h"
#include "quant/quant.h"
#include "tokenizer/keys.h"

#define MERGE_IT "merge it with `ingot convert --lora`"
#define LARGEST_VALUE 65504.0f /* a backend may keep the factors as f16 */

typedef struct reader {
    const char *path;
    arena *mem;
    ARRAY(low_rank) changes;
    sha256 hash;
    uint64_t bytes;
} reader;

typedef struct factors {
    float *a, *b;
    size_t rank;
} factors;

/* Only a plain matmul can take an adapter as it runs. `weight` is NULL if the model has no such tensor. */
static bool reserve_factors(reader *r, const tensor *weight, const char *name, size_t rank, factors *out,
                            error *err) {
    if (!weight)
        return fail(err, "%s: changes %.100s, which this model lacks; the adapter is for another one",
                    r->path, name);
    if (!plan_is_quantizable(weight) || weight->dims[2] > 1 || file_has_ending(name, "token_embd.weight"))
        return fail(err, "%s: changes %s, which cannot differ from one request to the next; " MERGE_IT,
                    r->path, name);
    if (rank < 1 || rank > LORA_MAX_RANK)
        return fail(err, "%s: has rank %zu for %s, but the limit is %d; " MERGE_IT, r->path, rank, name,
                    LORA_MAX_RANK);
    *out = (factors){ARENA_NEW(r->mem, float, (rank * weight->dims[0])),
                     ARENA_NEW(r->mem, float, (rank * weight->dims[1])), rank};
    return (out->a && out->b) || fail_memory(err);
}

static bool scale_within_range(float *values, size_t count, float scale) {
    bool fits = true;
    for (size_t i = 0; i < count; i++) {
        values[i] *= scale;
        fits = fits && values[i] >= -LARGEST_VALUE && values[i] <= LARGEST_VALUE;
    }
    return fits;
}

static bool add_change(reader *r, const tensor *weight, factors f, float scale, error *err) {
    size_t a_count = f.rank * weight->dims[0], b_count = f.rank * weight->dims[1];
    if (!scale_within_range(f.a, a_count, 1) || !scale_within_range(f.b, b_count, scale))
        return fail(err, "%s: holds NaN or huge values for %s; the adapter is damaged", r->path,
                    weight->name);
    low_rank change = {arena_printf(r->mem, "%s", weight->name), (int)f.rank, f.a, f.b};
    sha256_add(&r->hash, weight->name, strlen(weight->name) + 1);
    sha256_add(&r->hash, &change.rank, sizeof change.rank);
    sha256_add(&r->hash, f.a, a_count * sizeof *f.a);
    sha256_add(&r->hash, f.b, b_count * sizeof *f.b);
    r->bytes += (a_count + b_count) * sizeof(float);
    return (change.name && array_push(&r->changes, change)) || fail_memory(err);
}

static bool read_peft_change(reader *r, const source *src, const source_tensor *t, error *err) {
    const lora_change *change = &t->change;
    if (change->replacement.values || change->tokens.values)
        return fail(
            err,
            "%s: replaces %s whole or in part, which cannot differ from one request to the next; " MERGE_IT,
            r->path, t->info.name);
    if (!change->right.values)
        return true;
    /* A tied model's file has no output matrix, and its embedding is refused. */
    const tensor *weight = gguf_find_tensor(src->file, t->info.name);
    weight = weight ? weight : gguf_find_tensor(src->file, "token_embd.weight");
    factors f;
    if (!reserve_factors(r, weight, weight->name, change->right.rows, &f, err))
        return false;
    read_scratch scratch = {0};
    float *spare = scratch_take(&scratch.left, weight->dims[0], sizeof *spare, err);
    bool ok = spare && stored_matrix_read(&change->right, 0, f.rank, f.a, &scratch, err);
    if (ok)
        spec_order_columns(t->spec, f.a, f.rank, spare);
    for (size_t row = 0; ok && row < weight->dims[1]; row++)
        ok = stored_matrix_read(&change->left, reordered(&t->spec->row_order, row), 1, f.b + row * f.rank,
                                &scratch, err);
    read_scratch_free(&scratch);
    return ok && add_change(r, weight, f, change->scale, err);
}

static bool same_entry(const meta_entry *a, const meta_entry *b) {
    if (!a || !b || a->type != b->type || a->count != b->count)
        return !a && !b;
    if (a->type != META_STRING)
        return memcmp(a->values, b->values, a->count * meta_type_size(a->type)) == 0;
    const meta_string *left = a->values, *right = b->values;
    for (size_t i = 0; i < a->count; i++)
        if (left[i].size != right[i].size || memcmp(left[i].data, right[i].data, left[i].size) != 0)
            return false;
    return true;
}

/* Trainers save the tokenizer beside an adapter. The model's own will be used, so the two must agree. */
static bool check_settings(const reader *r, const source *src, error *err) {
    static const struct {
        const char *key, *what;
    } settings[] = {{KEY_TOKENS, "vocabulary"}, {KEY_EOS, "end token"}, {CHAT_TEMPLATE_KEY, "chat template"}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (!same_entry(meta_find(&src->meta, settings[i].key), meta_find(&src->file->meta, settings[i].key)))
            return fail(err,
                        "%s: has another %s than the model, which all requests share; " MERGE_IT
                        ", or remove its tokenizer and template files if the model's will do",
                        r->path, settings[i].what);
    return true;
}

static bool read_peft(reader *r, const char *model_path, error *err) {
    source *src = lora_check_folder(r->path, err)
                      ? source_open(&(model_source){SOURCE_GGUF, .path = model_path}, r->path, err)
                      : NULL;
    bool ok = src && check_settings(r, src, err);
    for (size_t i = 0; ok && i < src->tensors.count; i++)
        ok = read_peft_change(r, src, &src->tensors.items[i], err);
    source_close(src);
    return ok;
}

static bool check_gguf_keys(const gguf *file, const gguf *base, error *err) {
    const char *type = meta_get_string(&file->meta, "adapter.type");
    const char *architecture = meta_get_string(&file->meta, "general.architecture");
    if (!type || strcmp(type, "lora") != 0)
        return fail(err, "%s: is not a LoRA adapter", file->path);
    if (meta_find(&file->meta, "adapter.alora.invocation_tokens"))
        return fail(err, "%s: is an activated LoRA, which is not supported", file->path);
    return (architecture &&
            strcmp(architecture, meta_get_string(&base->meta, "general.architecture")) == 0) ||
           fail(err, "%s: is for another architecture than the model's", file->path);
}

static bool read_gguf_change(reader *r, const gguf *file, const gguf *base, const tensor *a, error *err) {
    char name[TENSOR_NAME_SIZE], other[2 * TENSOR_NAME_SIZE];
    snprintf(name, sizeof name, "%.*s", (int)(strlen(a->name) - strlen(".lora_a")), a->name);
    snprintf(other, sizeof other, "%s.lora_b", name);
    const tensor *weight = gguf_find_tensor(base, name), *b = gguf_find_tensor(file, other);
    factors f;
    if (!reserve_factors(r, weight, name, tensor_rows(a), &f, err))
        return false;
    if (!b || a->dims[0] != weight->dims[0] || b->dims[0] != f.rank || tensor_rows(b) != weight->dims[1] ||
        !quant_can_decode(a->type) || !quant_can_decode(b->type))
        return fail(err, "%s: its factors of %s don't fit this model; the adapter is for another one",
                    r->path, name);
    quant_decode(a->type, a->data, f.a, f.rank * weight->dims[0]);
    quant_decode(b->type, b->data, f.b, f.rank * weight->dims[1]);
    double alpha = 0;
    meta_get_real(&file->meta, "adapter.lora.alpha", &alpha);
    return add_change(r, weight, f, alpha != 0 ? (float)(alpha / (double)f.rank) : 1, err);
}

static bool read_gguf(reader *r, const char *model_path, error *err) {
    gguf *file = gguf_open(r->path, err);
    model *m = file ? model_open(model_path, err) : NULL;
    bool ok = m && check_gguf_keys(file, m->file, err);
    for (size_t i = 0; ok && i < file->tensor_count; i++)
        if (file_has_ending(file->tensors[i].name, ".lora_a"))
            ok = read_gguf_change(r, file, m->file, &file->tensors[i], err);
    if (ok && 2 * r->changes.count != file->tensor_count)
        ok = fail(err, "%s: holds other tensors than pairs of lora_a and lora_b; convert the adapter again",
                  r->path);
    model_close(m);
    gguf_close(file);
    return ok;
}

bool served_adapter_read(lora_adapter *out, const char *path, const char *model_path, arena *mem,
                         error *err) {
    reader r = {.path = path, .mem = mem};
    bool ok = (file_is_folder(path) ? read_peft : read_gguf)(&r, model_path, err) &&
              (r.changes.count || fail(err, "%s: changes no matrix; save the adapter again", path));
    *out = (lora_adapter){.change_count = r.changes.count, .bytes = r.bytes};
    ok = sha256_finish(&r.hash, &out->identity, ok ? err : NULL) && ok;
    if (ok)
        out->changes = (const void *)arena_copy(mem, r.changes.items, r.changes.count * sizeof(low_rank));
    free(r.changes.items);
    return ok && (out->changes || fail_memory(err));
}
