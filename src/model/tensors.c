/* From a family's tables and a shape to the list of a model's tensors. */
#include "model/family.h"

#include "model/rope.h"
#include "model/words.h"

typedef struct lister {
    const model_shape *shape;
    arena *mem;
    tensor_specs *out;
    char prefix[WORD_SIZE], source_prefix[WORD_SIZE];
} lister;

static uint64_t extent_size(const model_shape *s, extent which) {
    const int sizes[] = {
        [EXTENT_NONE] = 1,
        [EXTENT_WIDTH] = s->width,
        [EXTENT_FFN] = s->ffn_width,
        [EXTENT_VOCABULARY] = s->vocabulary,
        [EXTENT_CONTEXT] = s->context,
        [EXTENT_HEAD] = s->head_size,
        [EXTENT_QUERIES] = s->heads * s->head_size,
        [EXTENT_KEYS] = s->kv_heads * s->head_size,
        [EXTENT_EXPERTS] = s->experts,
        [EXTENT_EXPERT_FFN] = s->expert_width,
        [EXTENT_TOKEN_TYPES] = s->token_types,
        [EXTENT_ONE] = 1,
        [EXTENT_QKV] = (s->heads + 2 * s->kv_heads) * s->head_size,
    };
    return (uint64_t)sizes[which];
}

static bool add_spec(lister *l, const tensor_rule *rule, bool is_bias) {
    const model_shape *s = l->shape;
    const char *suffix = is_bias ? "bias" : "weight";
    bool is_matrix = rule->rows != EXTENT_NONE && !is_bias;
    extent length = is_bias && rule->rows != EXTENT_NONE ? rule->rows : rule->columns;
    tensor_spec spec = {
        .name = arena_printf(l->mem, "%s%s.%s", l->prefix, rule->name, suffix),
        .dim_count = is_matrix ? 2 : 1,
        .dims = {extent_size(s, length), is_matrix ? extent_size(s, rule->rows) : 1, 1, 1},
        .optional = is_bias ? !(rule->flags & RULE_BIAS) : rule->flags & RULE_UNLESS_TIED && s->tied,
        .transposed = is_matrix && rule->flags & RULE_TRANSPOSED,
        .interleaved_head = rule->flags & RULE_INTERLEAVED ? s->head_size : 0,
    };
    if (rule->flags & RULE_EXPERTS)
        spec.dims[spec.dim_count++] = (uint64_t)s->experts;
    const char *root = s->family->source_root;
    const char *source = arena_printf(l->mem, "%s%s%s.%s", root, l->source_prefix, rule->source, suffix);
    if (!spec.name || !source)
        return false;
    bool outside_root = rule->flags & RULE_UNLESS_TIED; /* the head is not part of the base model */
    spec.sources[outside_root] = source;
    spec.sources[!outside_root] = source + strlen(root);
    return array_push(l->out, spec);
}

static bool add_rules(lister *l, const tensor_rule *rules) {
    for (const tensor_rule *rule = rules; rule->name; rule++)
        if (!add_spec(l, rule, false) ||
            (rule->flags & (RULE_BIAS | RULE_OPTIONAL_BIAS) && !add_spec(l, rule, true)))
            return false;
    return true;
}

static bool add_rope_divisors(lister *l) {
    const rope_settings *r = &l->shape->rope;
    tensor_spec spec = {
        .name = "rope_freqs.weight",
        .dim_count = 1,
        .dims = {(uint64_t)r->dims / 2, 1, 1, 1},
        .optional = r->scaling != ROPE_LLAMA3,
    };
    if (!spec.optional) {
        float *divisors = ARENA_NEW(l->mem, float, spec.dims[0]);
        if (!divisors)
            return false;
        rope_llama3_divisors(r, divisors);
        spec.generated = divisors;
    }
    return array_push(l->out, spec);
}

bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err) {
    const family *fam = shape->family;
    lister l = {.shape = shape, .mem = mem, .out = out};
    bool ok = (!fam->uses_rope || add_rope_divisors(&l)) && add_rules(&l, fam->tensors);
    if (ok && shape->pooling == POOLING_RANK)
        ok = add_rules(&l, fam->classifier_tensors);
    for (int layer = 0; ok && layer < shape->layers; layer++) {
        snprintf(l.prefix, sizeof l.prefix, "blk.%d.", layer);
        snprintf(l.source_prefix, sizeof l.source_prefix, "%s%d.", fam->source_layers, layer);
        ok = add_rules(&l, fam->layer_tensors);
    }
    return ok || fail_memory(err);
}

bool family_ignores_source(const family *fam, const char *source_name) {
    size_t length = strlen(source_name);
    char ending[WORD_SIZE];
    for (const char *list = fam->source_unused; next_word(&list, ending);)
        if (length >= strlen(ending) && strcmp(source_name + length - strlen(ending), ending) == 0)
            return true;
    return false;
}
