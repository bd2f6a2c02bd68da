#include "model/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cache_layout.h"
#include "base/util.h"
#include "model/builder_state.h"
#include "model/folded.h"
#include "model/fusions.h"
#include "model/ngrams.h"
#include "model/scales.h"
#include "model/vision/layout.h"
#include "quant/quant.h"

#define DIMS_FORMAT "%" PRIu64 " x %" PRIu64 " x %" PRIu64

static bool check_expert_ids(const tensor *t, int experts, error *err) {
    if (t->type != TYPE_I32)
        return fail(err, "tensor %s has the type %s, but must be i32; convert the model again", t->name,
                    type_name(t->type));
    for (size_t at = 0; t->data && at < t->size; at += sizeof(int32_t)) {
        int32_t id;
        memcpy(&id, (const uint8_t *)t->data + at, sizeof id);
        if (id < 0 || id >= experts)
            return fail(err, "tensor %s names expert %d of %d; download or convert the model again", t->name,
                        id, experts);
    }
    return true;
}

void model_stack_groups(const metadata *meta, tensor *t) {
    char key[128];
    int64_t groups = 0;
    if (!file_has_ending(t->name, ".attn_output_a.weight") || t->dim_count != 2)
        return;
    snprintf(key, sizeof key, "%.80s.attention.output_group_count",
             meta_get_string(meta, "general.architecture"));
    if (meta_get_int(meta, key, &groups) && groups > 0 && t->dims[1] % (uint64_t)groups == 0) {
        t->dims[1] /= (uint64_t)groups;
        t->dims[t->dim_count++] = (uint64_t)groups;
    }
}

static bool check_tensor(const model_shape *shape, const tensor *t, const tensor_spec *spec, error *err) {
    if (memcmp(t->dims, spec->dims, sizeof t->dims) != 0)
        return fail(err,
                    "tensor %s is " DIMS_FORMAT ", but the metadata calls for " DIMS_FORMAT
                    "; convert the model again",
                    t->name, t->dims[0], t->dims[1], t->dims[2] * t->dims[3], spec->dims[0], spec->dims[1],
                    spec->dims[2]);
    if (spec->flags & RULE_EXPERT_IDS)
        return check_expert_ids(t, shape->experts, err);
    if (!quant_can_decode(t->type))
        return fail(err, "tensor %s has the type %s, which cannot hold weights; use another quant", t->name,
                    type_name(t->type));
    return true;
}

const meta_entry *model_tensor_key(const gguf *file, const char *name) {
    char key[sizeof TENSOR_KEY_PREFIX + 2 * TENSOR_NAME_SIZE];
    snprintf(key, sizeof key, TENSOR_KEY_PREFIX "%s", name);
    return meta_find_array(&file->meta, key, META_F32);
}

static bool check_key(const gguf *file, const tensor_spec *spec, error *err) {
    const meta_entry *entry = model_tensor_key(file, spec->name);
    return (entry && entry->count == spec->dims[0] * spec->dims[1]) ||
           fail(err,
                "the key " TENSOR_KEY_PREFIX "%s is missing or has the wrong size; convert the model again",
                spec->name);
}

/* A tensor that the family does not know stands for a feature that we would silently leave out. */
static bool check_tensors(model *m, const tensor_specs *specs, bool *known, error *err) {
    const gguf *file = m->file;
    const tensor_spec *missing = NULL;
    for (const tensor_spec *spec = specs->items; spec < specs->items + specs->count; spec++) {
        if (spec->flags & RULE_IN_METADATA) {
            if (!check_key(file, spec, err))
                return false;
            continue;
        }
        const tensor *t = gguf_find_tensor(file, spec->name);
        if (t && !check_tensor(&m->shape, t, spec, err))
            return false;
        if (t)
            known[t - file->tensors] = true;
        else if (!spec->optional && !missing)
            missing = spec;
    }
    if (!scales_attach(m, known, err))
        return false;
    for (size_t i = 0; i < file->tensor_count; i++)
        if (!known[i])
            return fail(err,
                        "tensor %.100s has no place in the model that the metadata describes; the file is "
                        "damaged, or of a variant that is not supported",
                        file->tensors[i].name);
    return !missing || fail(err, "tensor %s is missing; download or convert the model again", missing->name);
}

static bool needs_named(const model_shape *s, int first, int end, const char *name) {
    if (strncmp(name, "blk.", 4) == 0) {
        long layer = MIN(strtol(name + 4, NULL, 10), s->layers - 1); /* the MTP layer goes with the last */
        return layer >= first && layer < end;
    }
    if (s->ngrams.hash.size && strncmp(name, NGRAM_TABLE, strlen(NGRAM_TABLE)) == 0)
        return s->ngrams.layer >= first && s->ngrams.layer < end;
    if (strcmp(name, "token_embd.weight") == 0)
        return first == 0 || s->side_width || (s->tied && end == s->layers);
    if (strncmp(name, "output", 6) == 0 || strncmp(name, "cls", 3) == 0)
        return end == s->layers;
    return first == 0 || strncmp(name, "rope_", 5) == 0 || strncmp(name, "per_layer_", 10) == 0;
}

bool model_layers_need(const model *whole, int first, int end, const tensor *t) {
    return needs_named(&whole->shape, first, end, t->name);
}

/* A shard holds only the tensors that its layers need. */
static void excuse_other_layers(const model *m, tensor_specs *specs) {
    for (tensor_spec *spec = specs->items; spec < specs->items + specs->count; spec++)
        spec->optional = spec->optional || !needs_named(&m->shape, m->first, m->end, spec->name);
}

/* LongRoPE's factors make sense only as a pair. */
static bool check_rope_factors(const gguf *file, error *err) {
    return !gguf_find_tensor(file, "rope_factors_long.weight") ==
               !gguf_find_tensor(file, "rope_factors_short.weight") ||
           fail(err, "only one of the tensors rope_factors_long and rope_factors_short is there; convert the "
                     "model again");
}

/* llama.cpp's converter counts an MTP layer that the config names, even if the checkpoint lacks it. */
static bool holds_mtp(const model *m) {
    char name[TENSOR_NAME_SIZE];
    snprintf(name, sizeof name, "blk.%d.nextn.eh_proj.weight", m->shape.layers);
    return gguf_find_tensor(m->file, name) != NULL;
}

static bool check_model(model *m, error *err) {
    for (size_t i = 0; i < m->file->tensor_count; i++)
        model_stack_groups(&m->file->meta, &m->file->tensors[i]);
    m->shape.mtp_layers = holds_mtp(m) ? m->shape.mtp_layers : 0;
    m->shape.tied = !gguf_find_tensor(m->file, "output.weight");
    const tensor *table = gguf_find_tensor(m->file, NGRAM_TABLE ".weight");
    m->shape.ngrams.rows = (int)MIN(table ? table->dims[1] : INT32_MAX, INT32_MAX);
    /* llama.cpp's files of encoders that rerank leave the pooling to a flag. */
    if (m->shape.family->encoder && m->shape.family->classifier_tensors &&
        gguf_find_tensor(m->file, "cls.output.weight"))
        m->shape.pooling = POOLING_RANK;
    arena mem = {0};
    tensor_specs specs = {0};
    bool *known = ARENA_NEW(&mem, bool, m->file->tensor_count);
    bool ok = (known || fail_memory(err)) && shape_complete(&m->shape, err) &&
              shape_list_tensors(&m->shape, &mem, &specs, err) && fusions_apply(m->file, &specs, &mem, err);
    m->shape.sees_images |= vision_suits_text_model(&m->file->meta);
    if (ok)
        excuse_other_layers(m, &specs);
    ok = ok && check_tensors(m, &specs, known, err) && check_rope_factors(m->file, err) &&
         folded_attach(m, &specs, err);
    free(specs.items);
    arena_free(&mem);
    return ok;
}

static bool check_whole(model *m, error *err) {
    const tensor *embedding = gguf_find_tensor(m->file, "token_embd.weight");
    if (!embedding)
        return fail(err, "there is no tensor token_embd.weight, so this is not a whole model");
    m->shape.vocabulary = (int)MIN(embedding->dims[1], INT32_MAX);
    return check_model(m, err);
}

static bool check_shard(model *m, int first, int end, int vocabulary, error *err) {
    if (!model_check_range(m, first, end, err))
        return false;
    m->first = first;
    m->end = end;
    m->shape.vocabulary = vocabulary;
    return check_model(m, err);
}

model *model_open(const char *path, error *err) {
    gguf *file = gguf_open(path, err);
    return file ? model_adopt(file, err) : NULL;
}

static model *read_shape(gguf *file, error *err) {
    model *m = calloc(1, sizeof *m);
    if (!m) {
        gguf_close(file);
        fail_memory(err);
        return NULL;
    }
    m->file = file;
    if (!shape_from_metadata(&m->shape, &file->meta, file->path, err)) {
        model_close(m);
        return NULL;
    }
    m->end = m->shape.layers;
    return m;
}

static model *refuse(model *m, error *err) {
    fail_in(err, "%s", m->file->path);
    model_close(m);
    return NULL;
}

model *model_adopt(gguf *file, error *err) {
    model *m = read_shape(file, err);
    if (!m || check_whole(m, err))
        return m;
    if (meta_find(&file->meta, MODEL_SHARD_KEY))
        fail(err, "is one stage of a split; serve its folder with mpirun, or restore the model with `ingot "
                  "split --join`");
    return refuse(m, err);
}

model *model_adopt_layers(gguf *file, int first, int end, int vocabulary, error *err) {
    model *m = read_shape(file, err);
    return !m || check_shard(m, first, end, vocabulary, err) ? m : refuse(m, err);
}

bool model_can_cut(const model *m, int layer) {
    const model_shape *s = &m->shape;
    if (layer <= 0 || layer >= s->layers)
        return layer == 0 || layer == s->layers;
    for (int later = MAX(layer, s->layers - s->shared_kv_layer_count); later < s->layers; later++)
        if (s->layer_specs[later].kv_source_layer < layer)
            return false;
    return layer >= s->deepstack && !s->layer_specs[layer].shares_selection;
}

bool model_check_range(const model *m, int first, int end, error *err) {
    if (first < m->first || first >= end || end > m->end)
        return fail(err, "layers %d up to %d are not within the model's %d up to %d", first, end, m->first,
                    m->end);
    int bad = !model_can_cut(m, first) ? first : !model_can_cut(m, end) ? end : 0;
    return !bad ||
           fail(err,
                "the model cannot be divided before layer %d: later layers need more than the residual "
                "from earlier ones",
                bad);
}

bool model_has_mtp(const model *m) {
    return m->shape.mtp_layers && m->first == 0 && m->end == m->shape.layers;
}

sequence_bytes shape_sequence_bytes(const model_shape *shape, int context, cache_type type) {
    cache_layout layout = cache_layout_start(cache_format_on_host(type), context, false);
    for (int index = 0; index < shape->layers; index++) {
        const layer_spec *layer = &shape->layer_specs[index];
        op mixing = layer->mixer->outline(shape, layer);
        if (mixing.kind != OP_ATTENTION || layer->kv_source_layer == index)
            cache_layout_add(&layout, &mixing);
    }
    const op ngram_ops[] = {ngrams_outline_lookup(shape), ngrams_outline_gate(shape)};
    for (size_t i = 0; shape->ngrams.hash.size && i < COUNT_OF(ngram_ops); i++)
        cache_layout_add(&layout, &ngram_ops[i]);
    return (sequence_bytes){layout.page_bytes / PAGE_TOKENS, layout.state_bytes};
}

bool model_check_generates(const model *m, error *err) {
    bool ranks = m->shape.pooling == POOLING_RANK;
    return !m->shape.pooling ||
           fail_as(err, ERROR_USAGE, "this model %s and cannot generate text; use /v1/%s of `ingot serve`",
                   ranks ? "ranks documents" : "gives embeddings", ranks ? "rerank" : "embeddings");
}

void model_close(model *m) {
    if (!m)
        return;
    gguf_close(m->file);
    arena_free(&m->mem);
    free(m);
}
