/* From a family's tables and a shape to the list of a model's tensors. */
#include "model/family.h"

#include "model/rope.h"
#include "model/words.h"

typedef struct lister {
    const model_shape *shape;
    layer_shape own;
    bool shared_kv;
    arena *mem;
    tensor_specs *out;
    const char *root;
    char prefix[WORD_SIZE], source_prefix[WORD_SIZE];
} lister;

static uint64_t extent_size(const lister *l, extent which) {
    const model_shape *s = l->shape;
    const delta_shape *d = &s->delta;
    int head = l->own.head_size;
    const int sizes[] = {
        [EXTENT_NONE] = 1,
        [EXTENT_WIDTH] = s->width,
        [EXTENT_FFN] = l->own.ffn_width,
        [EXTENT_VOCABULARY] = s->vocabulary,
        [EXTENT_CONTEXT] = s->context,
        [EXTENT_HEAD] = head,
        [EXTENT_QUERIES] = s->heads * head,
        [EXTENT_KEYS] = l->own.kv_heads * head,
        [EXTENT_QKV] = (s->heads + 2 * l->own.kv_heads) * head,
        [EXTENT_EXPERTS] = s->experts,
        [EXTENT_EXPERT_FFN] = s->expert_width,
        [EXTENT_TOKEN_TYPES] = s->token_types,
        [EXTENT_ONE] = 1,
        [EXTENT_TWO_WIDTHS] = 2 * s->width,
        [EXTENT_TWO_FFNS] = 2 * l->own.ffn_width,
        [EXTENT_GATED_QUERIES] = 2 * s->heads * head,
        [EXTENT_SIDE] = s->side_width,
        [EXTENT_ALL_SIDES] = s->layers * s->side_width,
        [EXTENT_DELTA_HEAD] = d->head_size,
        [EXTENT_TAPS] = d->taps,
        [EXTENT_DELTA_HEADS] = d->value_heads,
        [EXTENT_DELTA_VALUES] = d->value_heads * d->head_size,
        [EXTENT_DELTA_QKV] = (2 * d->key_heads + d->value_heads) * d->head_size,
    };
    return (uint64_t)sizes[which];
}

static reordering order_along(const lister *l, extent which, unsigned flags) {
    if (flags & RULE_INTERLEAVED && (which == EXTENT_QUERIES || which == EXTENT_KEYS))
        return (reordering){.span = (size_t)l->own.head_size, .unit = 1, .ways = 2};
    const delta_shape *d = &l->shape->delta;
    if (which < EXTENT_DELTA_HEADS || d->key_heads == d->value_heads)
        return (reordering){0};
    size_t unit = which == EXTENT_DELTA_HEADS ? 1 : (size_t)d->head_size,
           span = unit * (size_t)d->value_heads;
    return (reordering){extent_size(l, which) - span, span, unit, (size_t)d->key_heads};
}

/* The last two are for a text model inside another, as transformers 5 and 4 name it. */
static bool name_sources(const lister *l, const tensor_rule *rule, const char *suffix, tensor_spec *spec) {
    bool outside_root = rule->flags & RULE_UNLESS_TIED; /* the head is not part of the base model */
    const char *rooted = arena_printf(l->mem, "%s%s%s%s", l->root, l->source_prefix, rule->source, suffix);
    if (!rooted)
        return false;
    const char *bare = rooted + strlen(l->root);
    spec->sources[outside_root] = rooted;
    if (l->root != l->shape->family->source_root) { /* a predictor lies beside the model, or within it */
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

static bool add_spec(lister *l, const tensor_rule *rule, bool is_bias) {
    const model_shape *s = l->shape;
    unsigned flags = rule->flags;
    const char *suffix = is_bias ? ".bias" : flags & RULE_WHOLE_NAMES ? "" : ".weight";
    bool is_matrix = rule->rows != EXTENT_NONE && !is_bias, idle = flags & RULE_IF_CACHES && l->shared_kv;
    extent columns = is_bias && rule->rows != EXTENT_NONE ? rule->rows : rule->columns;
    extent rows = is_matrix ? rule->rows : EXTENT_NONE;
    tensor_spec spec = {
        .name = arena_printf(l->mem, "%s%s%s", l->prefix, rule->name, suffix),
        .dim_count = is_matrix ? 2 : 1,
        .dims = {extent_size(l, columns), extent_size(l, rows), 1, 1},
        .optional = idle || (is_bias && !(flags & RULE_BIAS)) || (flags & RULE_UNLESS_TIED && s->tied) ||
                    (flags & RULE_UNLESS_KEYS_ARE_VALUES && s->keys_are_values && !l->own.window),
        .idle = idle,
        .transposed = is_matrix && flags & RULE_TRANSPOSED,
        .flags = flags,
        .row_order = order_along(l, rows, flags),
        .column_order = order_along(l, columns, flags),
    };
    if (flags & RULE_EXPERTS)
        spec.dims[spec.dim_count++] = (uint64_t)s->experts;
    return spec.name && name_sources(l, rule, suffix, &spec) && array_push(l->out, spec);
}

static bool add_rules(lister *l, const tensor_rule *rules) {
    unsigned unmet =
        (l->own.recurrent ? RULE_IF_ATTENDS : RULE_IF_RECURRENT) | (l->shape->side_width ? 0 : RULE_IF_SIDE);
    for (const tensor_rule *rule = rules; rule->name; rule++)
        if (!(rule->flags & unmet) &&
            (!add_spec(l, rule, false) ||
             (rule->flags & (RULE_BIAS | RULE_OPTIONAL_BIAS) && !add_spec(l, rule, true))))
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

static bool add_layer(lister *l, int layer, int source_layer) {
    const family *fam = l->shape->family;
    l->own = shape_of_layer(l->shape, layer);
    l->shared_kv = l->own.kv_source_layer != layer;
    snprintf(l->prefix, sizeof l->prefix, "blk.%d.", layer);
    snprintf(l->source_prefix, sizeof l->source_prefix, "%s%d.", fam->source_layers, source_layer);
    return add_rules(l, fam->layer_tensors);
}

static bool add_mtp(lister *l) {
    l->root = l->shape->family->source_mtp;
    bool ok = add_layer(l, l->shape->layers, 0);
    l->source_prefix[0] = 0;
    return ok && add_rules(l, l->shape->family->mtp_tensors);
}

bool shape_list_tensors(const model_shape *shape, arena *mem, tensor_specs *out, error *err) {
    const family *fam = shape->family;
    lister l = {.shape = shape, .mem = mem, .out = out, .root = fam->source_root};
    bool ok = (!fam->uses_rope || add_rope(&l)) && add_rules(&l, fam->tensors);
    if (ok && shape->pooling == POOLING_RANK)
        ok = add_rules(&l, fam->classifier_tensors);
    for (int layer = 0; ok && layer < shape->layers; layer++)
        ok = add_layer(&l, layer, layer);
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

bool family_source_is_mtp(const family *fam, const char *source_name) {
    size_t root = strlen(fam->source_root);
    const char *module = source_name + (strncmp(source_name, fam->source_root, root) == 0 ? root : 0);
    return fam->source_mtp && strncmp(module, fam->source_mtp, strlen(fam->source_mtp)) == 0;
}
