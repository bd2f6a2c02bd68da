#include "convert/plan.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"
#include "convert/kept_codes.h"
#include "convert/packed_layouts.h"
#include "model/model.h"
#include "model/ngrams.h"
#include "quant/quant.h"
#include "quant/search.h"

#define TYPE_UNSET TYPE_LIMIT

typedef struct type_override {
    pattern *names;
    tensor_type type;
    bool used;
} type_override;

/* A recipe's type names and patterns, parsed. */
typedef struct choices {
    type_override *overrides;
    size_t override_count;
    tensor_type output, embedding;
    bool has_ngrams;
    arena mem;
} choices;

static bool parse_type(const char *name, tensor_type *out, error *err) {
    *out = TYPE_UNSET;
    if (!name || (type_from_name(name, out) && quant_can_encode(*out)))
        return true;
    buffer known = {0};
    suggestion near = {.typed = name};
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!type_layout_of(type) || !quant_can_encode(type))
            continue;
        buffer_printf(&known, "%s%s", known.size ? ", " : "", type_name(type));
        suggestion_offer(&near, type_name(type));
    }
    if (near.best)
        buffer_printf(&known, "; did you mean %s?", near.best);
    fail_as(err, ERROR_USAGE, "'%s' is not a tensor type that ingot writes; choose from %s", name,
            buffer_text(&known));
    buffer_free(&known);
    return false;
}

static bool parse_override(type_override *out, const char *text, arena *mem, error *err) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return fail_as(err, ERROR_USAGE, "'%s' is not REGEX=TYPE, such as ffn_down=q6_k", text);
    const char *names = arena_printf(mem, "%.*s", (int)(equals - text), text);
    if (!names)
        return fail_memory(err);
    out->names = parse_type(equals + 1, &out->type, err) ? pattern_compile(names, err) : NULL;
    return out->names != NULL;
}

static bool choices_parse(choices *c, const recipe *r, error *err) {
    *c = (choices){0};
    c->overrides = ARENA_NEW(&c->mem, type_override, r->tensor_type_count);
    if (!c->overrides)
        return fail_memory(err);
    for (; c->override_count < r->tensor_type_count; c->override_count++)
        if (!parse_override(&c->overrides[c->override_count], r->tensor_types[c->override_count], &c->mem,
                            err))
            return fail_in(err, "--tensor-type");
    return (parse_type(r->output_type, &c->output, err) || fail_in(err, "--output-tensor-type")) &&
           (parse_type(r->embedding_type, &c->embedding, err) || fail_in(err, "--token-embedding-type"));
}

static void choices_free(choices *c) {
    for (size_t i = 0; i < c->override_count; i++)
        pattern_free(c->overrides[i].names);
    arena_free(&c->mem);
}

const mix *plan_default_mix(const safetensors *weights, uint64_t parameter_count) {
    return packed_has_codes(weights) ? mix_find("native", NULL) : mix_default(parameter_count);
}

bool recipe_check(const recipe *r, error *err) {
    choices c;
    bool ok = choices_parse(&c, r, err);
    choices_free(&c);
    return ok;
}

void recipe_describe(const recipe *r, buffer *out) {
    if (!r->measured)
        buffer_printf(out, "-q %s%s", r->mix->name, r->pure ? " --pure" : "");
    if (r->calibration)
        buffer_printf(out, "%s%s", r->measured ? "" : " ", r->calibration);
    for (size_t i = 0; i < r->tensor_type_count; i++)
        buffer_printf(out, " --tensor-type '%s'", r->tensor_types[i]);
    if (r->output_type)
        buffer_printf(out, " --output-tensor-type %s", r->output_type);
    if (r->embedding_type)
        buffer_printf(out, " --token-embedding-type %s", r->embedding_type);
}

bool plan_is_quantizable(const tensor *t) {
    /* Norms, routers, position tables, convolution kernels and small mixing weights. */
    static const char *const kept[] = {
        "_norm.weight",
        "ffn_gate_inp.weight",
        "position_embd",
        "token_types",
        "attn_rel_b.",
        "ssm_conv1d",
        "shortconv.conv.",
        "altup",
        "laurel",
        "per_layer_model_proj",
        ".patch_embd",
        "time_mix_first.",
        "time_mix_w0.",
        "time_mix_w1.",
        "time_mix_w2.",
        "time_mix_v0.",
        "time_mix_v1.",
        "time_mix_v2.",
        "time_mix_a0.",
        "time_mix_a1.",
        "time_mix_a2.",
        "time_mix_g1.",
        "time_mix_g2.",
        "time_mix_decay_w",
        "time_mix_lerp_fused.",
        "cls.output.",
        "ple_conv1d",
        "indexer.q_proj",
        "indexer.k_proj",
        "_fn.weight",
        "_compressor_ape.",
    };
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        if (strstr(t->name, kept[i]))
            return false;
    return tensor_rows(t) > 1 && file_has_ending(t->name, "weight") && quant_can_decode(t->type);
}

static bool is_embedding(const char *name) {
    return strcmp(name, "token_embd.weight") == 0 || strcmp(name, "per_layer_token_embd.weight") == 0;
}

static tensor_role role_of(const char *name) {
    static const struct {
        const char *part;
        tensor_role role;
    } roles[] = {
        {"attn_v.weight", ROLE_VALUE},
        {"attn_qkv.weight", ROLE_VALUE},
        {"attn_kv_b.weight", ROLE_VALUE},
        {"attn_k.weight", ROLE_KEY},
        {"attn_output.weight", ROLE_ATTENTION_OUT},
        {"attn_q.weight", ROLE_QUERY},
        {"ffn_up", ROLE_UP},
        {"ffn_gate", ROLE_GATE},
        {"ffn_down", ROLE_DOWN},
    };
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (strstr(name, roles[i].part))
            return roles[i].role;
    return is_embedding(name)                   ? ROLE_EMBEDDING
           : strcmp(name, "output.weight") == 0 ? ROLE_OUTPUT
                                                : ROLE_OTHER;
}

/* -1 outside the layers. */
static long layer_of(const char *name) {
    return strncmp(name, "blk.", 4) == 0 && isdigit((unsigned char)name[4]) ? strtol(name + 4, NULL, 10) : -1;
}

static int compare_by_layer(const void *a, const void *b) {
    const char *left = (*(tensor *const *)a)->name, *right = (*(tensor *const *)b)->name;
    long x = layer_of(left), y = layer_of(right);
    return x == y ? strcmp(left, right) : x < y ? -1 : 1;
}

/* Reads ARCH.NAME. If it has a value for each layer, the first is returned. */
static int64_t hyperparameter(const metadata *meta, const char *name, int64_t fallback) {
    char key[256];
    snprintf(key, sizeof key, "%s.%s", meta_get_string(meta, "general.architecture"), name);
    const meta_entry *entry = meta_find(meta, key);
    if (entry)
        meta_int_at(entry, 0, &fallback);
    return MIN(MAX(fallback, 0), INT32_MAX);
}

/* An MTP layer is not run when an importance matrix is made, nor in calibration. */
static int64_t first_mtp_layer(const source *src) {
    return hyperparameter(&src->meta, "block_count", INT32_MAX) -
           hyperparameter(&src->meta, "nextn_predict_layers", 0);
}

typedef struct planner {
    const recipe *recipe;
    const imatrix *importance;
    choices choices;
    mix_site site;
    bool tied;
    int64_t value_count, seen[ROLE_COUNT];
    size_t fallbacks;
} planner;

static bool choices_for(choices *c, const source *src, const recipe *r, error *err) {
    bool ok = choices_parse(c, r, err);
    c->has_ngrams = hyperparameter(&src->meta, "ple.ngram_size", 0) > 0;
    return ok;
}

static void describe_model(planner *p, const source *src) {
    int64_t heads = hyperparameter(&src->meta, "attention.head_count", 0);
    int64_t key_heads = hyperparameter(&src->meta, "attention.head_count_kv", heads);
    p->site = (mix_site){
        .layers = hyperparameter(&src->meta, "block_count", 0),
        .queries_per_key = key_heads ? heads / key_heads : 0,
        .experts = hyperparameter(&src->meta, "expert_count", 0),
        /* Calibration stands in for the importance matrix that the smallest mixes are made for. */
        .has_imatrix =
            p->importance || (p->recipe->calibration && quant_needs_importance(p->recipe->mix->base)),
    };
    p->tied = !source_find(src, "output.weight");
    for (size_t i = 0; i < src->tensors.count; i++)
        p->value_count += role_of(src->tensors.items[i].info.name) == ROLE_VALUE;
}

/* As in llama-quantize, tensors with an explicit type do not count toward the others' positions. */
static tensor_type ask_mix(planner *p, const tensor *t, tensor_role role) {
    mix_site site = p->site;
    site.role = role;
    site.columns = t->dims[0];
    site.stacked = t->dims[2] > 1 && strstr(t->name, "_exps.");
    site.ordinal = p->seen[role]++;
    site.position = role != ROLE_VALUE && site.experts > 1 ? layer_of(t->name) : site.ordinal;
    site.count = role == ROLE_VALUE ? p->value_count : site.layers;
    return mix_choose(p->recipe->mix, &site);
}

/* Calibration cannot judge these. Attention's stacks have no one input, and an indexer has no effect
 * on a passage that is shorter than its selection. The last gate of residual streams runs with the head,
 * and the text reaches few rows of an n-gram table. They keep 8 bits. */
static bool escapes_calibration(const choices *c, const char *name) {
    return strstr(name, "output_hc_") || (c->has_ngrams && strstr(name, NGRAM_TABLE)) ||
           strstr(name, ".attn_k_b.") || strstr(name, ".attn_v_b.") || strstr(name, ".attn_output_a.") ||
           strstr(name, ".indexer");
}

static tensor_type named_type(choices *c, const char *name, bool calibrates) {
    tensor_role role = role_of(name);
    tensor_type named = role == ROLE_EMBEDDING ? c->embedding : role == ROLE_OUTPUT ? c->output : TYPE_UNSET;
    for (type_override *o = c->overrides; o < c->overrides + c->override_count; o++) {
        if (pattern_finds(o->names, name)) {
            o->used = true;
            named = named == TYPE_UNSET ? o->type : named;
        }
    }
    return named == TYPE_UNSET && calibrates && escapes_calibration(c, name) ? TYPE_Q8_0 : named;
}

static tensor_type wanted_type(planner *p, const source_tensor *from) {
    const tensor *t = &from->info;
    const choices *c = &p->choices;
    tensor_role role = role_of(t->name);
    tensor_type named = named_type(&p->choices, t->name, p->recipe->calibration != NULL);
    if (named != TYPE_UNSET)
        return named;
    tensor_type kept = mix_keeps_codes(p->recipe->mix) ? kept_type(from) : TYPE_UNSET;
    if (kept != TYPE_UNSET)
        return kept;
    if (p->recipe->pure)
        return p->recipe->mix->base;
    if (role == ROLE_EMBEDDING && p->tied)
        return c->output != TYPE_UNSET ? c->output : ask_mix(p, t, ROLE_OUTPUT);
    return ask_mix(p, t, role);
}

/* As in llama-quantize, the embedding and the output matrix are exempt: an importance matrix seldom has them.
 */
static bool check_importance(const planner *p, const tensor *t, error *err) {
    tensor_role role = role_of(t->name);
    if (!quant_needs_importance(t->type) || role == ROLE_EMBEDDING || role == ROLE_OUTPUT ||
        plan_importance(p->importance, t) || (p->recipe->calibration && quant_grid(t->type)))
        return true;
    if (p->importance)
        return fail(
            err,
            "the importance matrix has nothing for %s, and %s needs it; make a new one with `ingot imatrix`, "
            "or pass --tensor-type %s=q2_k",
            t->name, type_name(t->type), t->name);
    return fail_as(err, ERROR_USAGE,
                   "%s would be %s, which needs an importance matrix; make one with `ingot imatrix` "
                   "and pass it with --imatrix%s",
                   t->name, type_name(t->type),
                   quant_grid(t->type)      ? ", or pass --calibrate"
                   : p->recipe->calibration ? ", without calibration"
                                            : "");
}

static bool plan_tensor(planner *p, const source *src, size_t index, tensor *t, error *err) {
    const source_tensor *from = &src->tensors.items[index];
    if (plan_is_quantizable(t)) {
        tensor_type wanted = wanted_type(p, from);
        if (p->recipe->measured)
            wanted = p->recipe->measured[index];
        if (quant_needs_importance(wanted) && layer_of(t->name) >= first_mtp_layer(src) &&
            !plan_importance(p->importance, t))
            wanted = TYPE_Q2_K;
        t->type = mix_fit_rows(wanted, t->dims[0]);
        p->fallbacks += t->type != wanted;
    }
    bool encoded = (t->type != from->info.type || !source_is_verbatim(from)) && !kept_fits(from, t->type);
    if (encoded && type_is_quantized(from->info.type) && type_is_quantized(t->type) &&
        !p->recipe->allow_requantize) {
        fail(err,
             "is %s already, and quantizing twice loses quality; start from the original weights, "
             "or pass --allow-requantize",
             type_name(from->info.type));
        return source_blame(from, err);
    }
    if (encoded && !quant_can_encode(t->type)) {
        fail(err, "cannot be written as %s; start from the original weights", type_name(t->type));
        return source_blame(from, err);
    }
    return (!encoded || check_importance(p, t, err)) && tensor_set_size(t, err);
}

static bool plan_in_layer_order(planner *p, const source *src, tensor *out, error *err) {
    size_t count = src->tensors.count;
    tensor **order = ARENA_NEW(&p->choices.mem, tensor *, count);
    if (!order)
        return fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        const tensor *given = &src->tensors.items[i].info;
        out[i] = (tensor){.name = given->name, .type = given->type, .dim_count = given->dim_count};
        memcpy(out[i].dims, given->dims, sizeof given->dims);
        order[i] = &out[i];
    }
    qsort(order, count, sizeof *order, compare_by_layer);
    for (size_t i = 0; i < count; i++)
        if (!plan_tensor(p, src, (size_t)(order[i] - out), order[i], err))
            return false;
    return true;
}

bool plan_tensors(const source *src, const recipe *r, const imatrix *importance, tensor *out, error *err) {
    if (r->calibration && mix_keeps_codes(r->mix))
        return fail_as(err, ERROR_USAGE,
                       "calibration would replace the codes that -q native keeps; name another quant");
    planner p = {.recipe = r, .importance = importance};
    describe_model(&p, src);
    bool ok = choices_for(&p.choices, src, r, err) && plan_in_layer_order(&p, src, out, err);
    for (size_t i = 0; ok && !r->tentative && i < p.choices.override_count; i++)
        if (!p.choices.overrides[i].used)
            log_line(LOG_WARN, "--tensor-type %s matches no matrix; --dry-run lists their names",
                     r->tensor_types[i]);
    if (ok && p.fallbacks)
        log_line(LOG_NOTE, "%s: the rows of %zu tensors don't divide into blocks, so those get a larger type",
                 r->mix->name, p.fallbacks);
    if (ok && !r->tentative && !r->calibration)
        kept_report(src, out);
    choices_free(&p.choices);
    return ok;
}

bool plan_named_types(const source *src, const recipe *r, tensor_type *out, error *err) {
    choices c;
    bool ok = choices_for(&c, src, r, err), tied = !source_find(src, "output.weight");
    for (size_t i = 0; ok && i < src->tensors.count; i++) {
        const char *name = src->tensors.items[i].info.name;
        out[i] = named_type(&c, name, true);
        if (out[i] == TYPE_UNSET && tied && is_embedding(name))
            out[i] = c.output;
    }
    choices_free(&c);
    return ok;
}

static size_t inputs_of(const tensor *t) {
    return t->dims[0] * t->dims[2] * t->dims[3];
}

const imatrix_entry *plan_importance(const imatrix *matrix, const tensor *t) {
    const imatrix_entry *entry = matrix ? imatrix_find(matrix, t->name) : NULL;
    char twin[TENSOR_NAME_SIZE];
    if (matrix && !entry && model_fusion_twin(t->name, twin))
        entry = imatrix_find(matrix, twin);
    return entry && entry->columns * entry->matrices == inputs_of(t) ? entry : NULL;
}

static bool check_entry(const source *src, const imatrix_entry *entry, const char *path, error *err) {
    static const char remedy[] = "it was computed on another model, so make a new one with `ingot imatrix`";
    const source_tensor *t = source_find(src, entry->name);
    char twin[TENSOR_NAME_SIZE];
    if (!t && model_fusion_twin(entry->name, twin))
        t = source_find(src, twin);
    size_t inputs = entry->columns * entry->matrices;
    if (!t && layer_of(entry->name) >= 0)
        return fail(err, "%s: has tensor %s, which this model lacks; %s", path, entry->name, remedy);
    if (t && inputs != inputs_of(&t->info) && !is_embedding(entry->name))
        return fail(err, "%s: has %zu inputs for tensor %s, but this model has %zu; %s", path, inputs,
                    entry->name, inputs_of(&t->info), remedy);
    return true;
}

bool plan_check_imatrix(const source *src, const imatrix *matrix, const char *path, error *err) {
    for (size_t i = 0; i < matrix->entries.count; i++)
        if (!check_entry(src, &matrix->entries.items[i], path, err))
            return false;
    const char *missing = NULL;
    size_t covered = 0, missing_count = 0;
    int64_t end = first_mtp_layer(src);
    for (size_t i = 0; i < src->tensors.count; i++) {
        const tensor *t = &src->tensors.items[i].info;
        if (plan_importance(matrix, t))
            covered++;
        else if (plan_is_quantizable(t) && layer_of(t->name) >= 0 && layer_of(t->name) < end &&
                 missing_count++ == 0)
            missing = t->name;
    }
    if (covered == 0)
        return fail(err, "%s: names none of this model's tensors; make a new one with `ingot imatrix`", path);
    if (missing)
        log_line(LOG_WARN, "%s: has nothing for %zu tensors, such as %s; is it this model's?", path,
                 missing_count, missing);
    return true;
}
