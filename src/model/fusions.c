#include "model/fusions.h"

#include <stdio.h>
#include <string.h>

#include "base/util.h"

enum {
    MOST_PARTS = 3,
};

typedef struct fusion {
    const char *whole, *parts[MOST_PARTS];
} fusion;

static const fusion fusions[] = {
    {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
    {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}},
    {"hc_attn_down_inject", {"hc_attn_down", "hc_attn_inject"}},
    {"hc_ffn_down_inject", {"hc_ffn_down", "hc_ffn_inject"}},
    {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
};

/* The name of another module's tensor in the same layer. NULL unless `name` is the weight of `module`. */
static const char *sibling(const char *name, const char *module, const char *other, const char *suffix,
                           char out[TENSOR_NAME_SIZE]) {
    snprintf(out, TENSOR_NAME_SIZE, "%s.weight", module);
    if (!file_has_ending(name, out))
        return NULL;
    int prefix = (int)(strlen(name) - strlen(out));
    snprintf(out, TENSOR_NAME_SIZE, "%.*s%s%s", prefix, name, other, suffix);
    return out;
}

const char *model_fusion_twin(const char *name, char out[TENSOR_NAME_SIZE]) {
    for (const fusion *f = fusions; f < fusions + COUNT_OF(fusions); f++)
        if (!f->parts[2] && (sibling(name, f->whole, f->parts[0], ".weight", out) ||
                             sibling(name, f->parts[0], f->whole, ".weight", out) ||
                             sibling(name, f->parts[1], f->whole, ".weight", out)))
            return out;
    return NULL;
}

/* Finds the specs of the parts, which closely follow `first`. False if one is absent or never read. */
static bool find_parts(const fusion *f, const char *first_name, const char *suffix, tensor_spec *first,
                       const tensor_spec *end, tensor_spec *parts[MOST_PARTS]) {
    char name[TENSOR_NAME_SIZE];
    for (int i = 0; i < MOST_PARTS && f->parts[i]; i++) {
        sibling(first_name, f->parts[0], f->parts[i], suffix, name);
        for (tensor_spec *spec = first; spec < end && spec - first < (ptrdiff_t)2 * MOST_PARTS; spec++)
            if (spec->name && !spec->idle && strcmp(spec->name, name) == 0)
                parts[i] = spec;
        if (!parts[i])
            return false;
    }
    return parts[0] != NULL;
}

/* The first part becomes the whole, and the others lose their names. False if memory runs out. */
static bool fuse(const fusion *f, const char *first_name, const char *suffix, tensor_spec *first,
                 const tensor_spec *end, arena *mem) {
    tensor_spec *parts[MOST_PARTS] = {0};
    if (!find_parts(f, first_name, suffix, first, end, parts))
        return true;
    int outputs = parts[0]->dim_count > 1;
    for (int i = 1; i < MOST_PARTS && parts[i]; i++) {
        parts[0]->dims[outputs] += parts[i]->dims[outputs];
        parts[i]->name = NULL;
    }
    char name[TENSOR_NAME_SIZE];
    parts[0]->name = arena_printf(mem, "%s", sibling(first_name, f->parts[0], f->whole, suffix, name));
    return parts[0]->name != NULL;
}

bool fusions_apply(const gguf *file, tensor_specs *specs, arena *mem, error *err) {
    tensor_spec *end = specs->items + specs->count, *kept = specs->items;
    for (tensor_spec *spec = specs->items; spec < end; spec++) {
        const char *name = spec->name;
        for (const fusion *f = fusions; name && f < fusions + COUNT_OF(fusions); f++) {
            char whole[TENSOR_NAME_SIZE];
            if (sibling(name, f->parts[0], f->whole, ".weight", whole) && gguf_find_tensor(file, whole) &&
                !(fuse(f, name, ".weight", spec, end, mem) && fuse(f, name, ".bias", spec, end, mem)))
                return fail_memory(err);
        }
        if (name)
            *kept++ = *spec;
    }
    specs->count = (size_t)(kept - specs->items);
    return true;
}
