/* From a family's tables and a shape to the list of a model's tensors. */
#include "model/family.h"

#include "model/modules.h"
#include "model/rope.h"
#include "model/words.h"

typedef struct lister {
    const model_shape *shape;
    const layer_spec *layer; /* NULL outside the layers */
    bool shared_kv;
    arena *mem;
    tensor_specs *out;
    const char *root;
    char prefix[WORD_SIZE], source_prefix[WORD_SIZE];
} lister;

static tensor_axis measure(const lister *l, extent *which, unsigned flags) {
    tensor_axis along = which ? which((extent_site){l->shape, l->layer}) : axis_of(1);
    if (l->layer && flags & RULE_INTERLEAVED && (which == extent_queries || which == extent_keys))
        along.order = (reordering){.span = (size_t)l->layer->head_size, .unit = 1, .ways = 2};
    return along;
}

/* The last two names are for the text model of a multimodal checkpoint, as transformers 5 and 4 save it. */
static bool name_sources(const lister *l, const tensor_rule *rule, const char *suffix, tensor_spec *spec) {
    bool outside_root = rule->flags & RULE_UNLESS_TIED; /* the head is not part of the base model */
    const char *second = strchr(rule->source, ' ');
    const char *rooted = arena_printf(l->mem, "%s%s%.*s%s", l->root, l->source_prefix,
                                      (int)strcspn(rule->source, " "), rule->source, suffix);
    if (!rooted)
        return false;
    const char *bare = rooted + strlen(l->root);
    spec->sources[outside_root] = rooted;
    if (second) {
        spec->sources[2] = arena_printf(l->mem, "%s%s%s%s", l->root, l->source_prefix, second + 1, suffix);
        if (!spec->sources[2])
            return false;
        spec->sources[3] = spec->sources[2] + strlen(l->root);
    }
    if (l->root != l->shape->family->source_root) { /* the MTP layer lies beside the model, or within it */
        spec->sources[1] = arena_printf(l->mem, "%s%s", l->shape->family->source_root, rooted);
        return spec->sources[1] != NULL;
    }
    spec->sources[!outside_root] = bare;
    if (!l->shape->family->source_towers)
        return true;
    spec->sources[2] = arena_printf(l->mem, "%slanguage_model.%s", l->root, bare);
    spec->sources[3] = arena_printf(l->mem, "language_model.%s", spec->sources[0]);
    return spec->sources[2] && spec->sources[3];
}

static bool fill_constant(const lister *l, tensor_spec *spec) {
    float *values = ARENA_NEW(l->mem, float, spec->dims[0]);
    for (size_t i = 0; values && i < spec->dims[0]; i++)
        values[i] = spec->flags & RULE_QUERY_SCALE ? l->shape->query_scale : 1;
    spec->generated = values;
    return values != NULL;
}

static bool add_spec(lister *l, const tensor_rule *rule, bool is_bias) {
    const model_shape *s = l->shape;
    unsigned flags = rule->flags;
    const char *suffix = is_bias ? ".bias" : flags & RULE_WHOLE_NAMES ? "" : ".weight";
    bool is_matrix = rule->rows && !is_bias;
    bool idle = flags & RULE_IDLE || (flags & RULE_IF_CACHES && l->shared_kv) ||
                (flags & RULE_IF_SELECTS && l->layer && l->layer->shares_selection);
    tensor_axis columns = measure(l, is_bias && rule->rows ? rule->rows : rule->columns, flags);
    tensor_axis rows = measure(l, is_matrix ? rule->rows : NULL, flags);
    if (!columns.size || !rows.size)
        return true;
    tensor_spec spec = {
        .name = arena_printf(l->mem, "%s%s%s", flags & RULE_UNNUMBERED ? "" : l->prefix, rule->name, suffix),
        .dim_count = is_matrix ? 2 : 1,
        .dims = {(uint64_t)columns.size, (uint64_t)rows.size, 1, 1},
        .optional = idle || flags & RULE_OPTIONAL || (is_bias && !(flags & RULE_BIAS)) ||
                    (flags & RULE_UNLESS_TIED && s->tied) ||
                    (flags & RULE_UNLESS_KEYS_ARE_VALUES && l->layer && l->layer->keys_are_values),
        .idle = idle,
        .transposed = is_matrix && flags & RULE_TRANSPOSED,
        .skipped_rows = is_matrix && rule->rows == extent_context ? (size_t)s->skipped_positions : 0,
        .flags = flags,
        .row_order = rows.order,
        .column_order = columns.order,
    };
    if (flags & RULE_EXPERTS)
        spec.dims[spec.dim_count++] = (uint64_t)s->experts;
    if (flags & RULE_HEADS && l->layer) {
        spec.dims[spec.dim_count++] = (uint64_t)l->layer->heads;
        int head_rows = l->layer->head_size - s->rope.dims + s->latent.value_size;
        spec.head_rows = (size_t)head_rows;
    }
    if (flags & RULE_GROUPS) {
        spec.dims[spec.dim_count++] = (uint64_t)s->compressed.groups;
        spec.head_rows = (size_t)rows.size;
    }
    return spec.name && (rule->source ? name_sources(l, rule, suffix, &spec) : fill_constant(l, &spec)) &&
           array_push(l->out, spec);
}

static bool add_rules(lister *l, const tensor_rule *rules) {
    for (const tensor_rule *rule = rules; rule && rule->name; rule++)
        if (!add_spec(l, rule, false) ||
            (rule->flags & (RULE_BIAS | RULE_OPTIONAL_BIAS) && !add_spec(l, rule, true)))
            return false;
    return true;
}

/* Optional if there are no `values`. */
static bool add_divisors(lister *l, const char *name, const float *values) {
    size_t pairs = (size_t)l->shape->rope.dims / 2;
    float *copy = values ? ARENA_NEW(l->mem, float, pairs) : NULL;
    if (copy)
        memcpy(copy, values, pairs * sizeof *copy);
    tensor_spec spec = {
        .name = name, .dim_count = 1, .dims = {pairs, 1, 1, 1}, .optional = !values, .generated = copy};
    return (copy || !values) && array_push(l->out, spec);
}

static bool add_rope(lister *l) {
    const model_shape *s = l->shape;
    float divisors[MODEL_MAX_PAIRS];
    bool divided = s->rope.scaling >= ROPE_LLAMA3, is_long = s->rope.scaling == ROPE_LONG;
    if (divided)
        rope_divisors(&s->rope, divisors);
    return add_divisors(l, "rope_freqs.weight", divided ? divisors : NULL) &&
           add_divisors(l, "rope_factors_long.weight", is_long ? s->long_rope[1] : NULL) &&
           add_divisors(l, "rope_factors_short.weight", is_long ? s->long_rope[0] : NULL);
}

static bool add_layer(lister *l, int layer) {
    const family *fam = l->shape->family;
    l->layer = &l->shape->layer_specs[layer];
    l->shared_kv = l->layer->kv_source_layer != layer;
    snprintf(l->prefix, sizeof l->prefix, "blk.%d.", layer);
    bool has_own_root = layer == l->shape->layers && fam->source_mtp;
    if (has_own_root && fam->source_mtp_layer)
        snprintf(l->source_prefix, sizeof l->source_prefix, "%s", fam->source_mtp_layer);
    else
        snprintf(l->source_prefix, sizeof l->source_prefix, "%s%d.", fam->source_layers,
                 has_own_root ? 0 : layer);
    bool is_recurrent = l->layer->mixer == fam->recurrent_mixer;
    return add_rules(l, is_recurrent ? fam->recurrent_tensors : fam->attention_tensors) &&
           add_rules(l, fam->layer_tensors) &&
           add_rules(l, l->layer->has_experts ? fam->expert_tensors : fam->dense_tensors);
}

static bool add_mtp(lister *l) {
    const family *fam = l->shape->family;
    l->root = fam->source_mtp ? fam->source_mtp : l->root;
    bool ok = add_layer(l, l->shape->layers);
    if (fam->source_mtp && !fam->source_mtp_layer)
        l->source_prefix[0] = 0;
    return ok && add_rules(l, fam->mtp_tensors);
}

bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err) {
    const family *fam = shape->family;
    lister l = {.shape = shape, .mem = mem, .out = out, .root = fam->source_root};
    bool ok = (!fam->uses_rope || add_rope(&l)) && add_rules(&l, fam->tensors);
    ok = ok && add_rules(&l, shape->pooling == POOLING_RANK ? fam->classifier_tensors : dense_tensors);
    for (int layer = 0; ok && layer < shape->layers; layer++)
        ok = add_layer(&l, layer);
    return (ok && (!shape->mtp_layers || add_mtp(&l))) || fail_memory(err);
}

void spec_order_columns(const tensor_spec *spec, float *rows, size_t count, float *spare) {
    size_t columns = spec->dims[0];
    for (float *row = rows; spec->column_order.span && row < rows + count * columns; row += columns) {
        memcpy(spare, row, columns * sizeof *row);
        for (size_t i = 0; i < columns; i++)
            row[i] = spare[reordered(&spec->column_order, i)];
    }
}

bool family_ignores_source(const family *fam, const char *source_name) {
    size_t length = strlen(source_name);
    char ending[WORD_SIZE];
    for (const char *list = fam->source_unused; next_word(&list, ending);)
        if (length >= strlen(ending) && strcmp(source_name + length - strlen(ending), ending) == 0)
            return true;
    const char *module = source_name + (strncmp(source_name, "model.", 6) == 0 ? 6 : 0);
    char tower[WORD_SIZE];
    snprintf(tower, sizeof tower, "%.*s", (int)strcspn(module, "."), module);
    return has_word(fam->source_towers, tower);
}

bool shape_source_is_mtp(const model_shape *shape, const char *source_name) {
    const family *fam = shape->family;
    char numbered[WORD_SIZE];
    snprintf(numbered, sizeof numbered, "%s%d.", fam->source_layers, shape->layers);
    const char *start = fam->source_mtp ? fam->source_mtp : numbered;
    size_t root = strlen(fam->source_root);
    const char *module = source_name + (strncmp(source_name, fam->source_root, root) == 0 ? root : 0);
    return fam->mtp_tensors && strncmp(module, start, strlen(start)) == 0;
}
