/* These choices are llama-quantize's, quirks included: a file with the same name must have the same bytes. */
#include "convert/mix.h"

#include <strings.h>

#include "base/spelling.h"
#include "base/util.h"

typedef enum condition {
    ALWAYS,
    FIRST_TWO,
    FIRST_FOUR,
    FIRST_SIXTEENTH,
    FIRST_EIGHTH,
    FIRST_EIGHTH_WITH_IMATRIX,
    FIRST_EIGHTH_WITHOUT_IMATRIX,
    FIRST_EIGHTH_BY_ORDINAL,
    BETWEEN_EIGHTHS, /* neither the first nor the last eighth */
    WITHOUT_IMATRIX,
    ENDS_AND_THIRDS, /* the first and last eighth, and every third between */
    WIDE_GROUPS,     /* GQA with four or more query heads for each KV head */
    WIDE_GROUPS_OR_FOUR_EXPERTS,
    EIGHT_EXPERTS,
    EIGHT_EXPERTS_ENDS_AND_THIRDS,
} condition;

/* The first rule that holds decides. A table ends with a zeroed row. */
typedef struct mix_rule {
    tensor_role role;
    condition when;
    tensor_type type;
} mix_rule;

static const mix_rule no_rules[] = {{0}}, native_rules[] = {{0}};
static const mix_rule q4_0_rules[] = {{ROLE_DOWN, FIRST_EIGHTH_WITH_IMATRIX, TYPE_Q4_1}, {0}};
static const mix_rule q5_0_rules[] = {{ROLE_DOWN, FIRST_EIGHTH_WITH_IMATRIX, TYPE_Q5_1}, {0}};
static const mix_rule q2_k_rules[] = {
    {ROLE_VALUE, WIDE_GROUPS, TYPE_Q4_K},    {ROLE_VALUE, ALWAYS, TYPE_Q3_K},
    {ROLE_DOWN, ALWAYS, TYPE_Q3_K},          {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, ALWAYS, TYPE_Q3_K}, {0},
};
static const mix_rule q3_k_s_rules[] = {{ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K}, {0}};
static const mix_rule q3_k_m_rules[] = {
    {ROLE_VALUE, FIRST_TWO, TYPE_Q5_K},
    {ROLE_VALUE, ALWAYS, TYPE_Q4_K},
    {ROLE_DOWN, FIRST_SIXTEENTH, TYPE_Q5_K},
    {ROLE_DOWN, ALWAYS, TYPE_Q4_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, ALWAYS, TYPE_Q4_K},
    {0},
};
static const mix_rule q3_k_l_rules[] = {
    {ROLE_VALUE, ALWAYS, TYPE_Q5_K},
    {ROLE_DOWN, ALWAYS, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q3_K},
    {ROLE_ATTENTION_OUT, ALWAYS, TYPE_Q5_K},
    {0},
};
static const mix_rule q4_k_s_rules[] = {
    {ROLE_VALUE, FIRST_FOUR, TYPE_Q5_K},
    {ROLE_DOWN, FIRST_EIGHTH, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {0},
};
static const mix_rule medium_k_rules[] = {
    {ROLE_VALUE, ENDS_AND_THIRDS, TYPE_Q6_K},
    {ROLE_DOWN, ENDS_AND_THIRDS, TYPE_Q6_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {0},
};
static const mix_rule iq4_rules[] = {
    {ROLE_VALUE, WIDE_GROUPS, TYPE_Q5_K},
    {ROLE_DOWN, FIRST_EIGHTH_WITHOUT_IMATRIX, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {0},
};
static const mix_rule iq3_m_rules[] = {
    {ROLE_VALUE, ALWAYS, TYPE_Q4_K},
    {ROLE_DOWN, FIRST_EIGHTH, TYPE_Q4_K},
    {ROLE_DOWN, EIGHT_EXPERTS_ENDS_AND_THIRDS, TYPE_Q4_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, ALWAYS, TYPE_Q4_K},
    {0},
};
static const mix_rule iq3_s_rules[] = {
    {ROLE_VALUE, WIDE_GROUPS, TYPE_Q4_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {0},
};
static const mix_rule iq3_xs_rules[] = {
    {ROLE_QUERY, ALWAYS, TYPE_IQ3_XXS},
    {ROLE_KEY, ALWAYS, TYPE_IQ3_XXS},
    {ROLE_VALUE, WIDE_GROUPS, TYPE_Q4_K},
    {ROLE_GATE, BETWEEN_EIGHTHS, TYPE_IQ3_XXS},
    {ROLE_UP, BETWEEN_EIGHTHS, TYPE_IQ3_XXS},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {0},
};
static const mix_rule iq3_xxs_rules[] = {
    {ROLE_EMBEDDING, ALWAYS, TYPE_IQ3_S},
    {ROLE_QUERY, ALWAYS, TYPE_IQ2_S},
    {ROLE_KEY, ALWAYS, TYPE_IQ2_S},
    {ROLE_VALUE, WIDE_GROUPS, TYPE_Q4_K},
    {ROLE_VALUE, WITHOUT_IMATRIX, TYPE_IQ3_S},
    {ROLE_DOWN, FIRST_EIGHTH_WITHOUT_IMATRIX, TYPE_Q4_K},
    {ROLE_DOWN, WITHOUT_IMATRIX, TYPE_Q3_K},
    {ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K},
    {ROLE_ATTENTION_OUT, ALWAYS, TYPE_IQ3_S},
    {0},
};
/* The mixes of one and two bits differ only in the type of their sensitive tensors, and of attn_output. */
#define LOW_BIT_RULES(sensitive)                                                                             \
    {ROLE_EMBEDDING, ALWAYS, sensitive}, {ROLE_KEY, EIGHT_EXPERTS, TYPE_Q4_K},                               \
        {ROLE_VALUE, WIDE_GROUPS_OR_FOUR_EXPERTS, TYPE_Q4_K}, {ROLE_VALUE, ALWAYS, sensitive},               \
        {ROLE_DOWN, FIRST_EIGHTH_BY_ORDINAL, sensitive}, {                                                   \
        ROLE_ATTENTION_OUT, EIGHT_EXPERTS, TYPE_Q5_K                                                         \
    }
static const mix_rule iq2_m_rules[] = {
    LOW_BIT_RULES(TYPE_IQ3_S), {ROLE_ATTENTION_OUT, ALWAYS, TYPE_IQ3_S}, {0}};
static const mix_rule iq2_xs_rules[] = {LOW_BIT_RULES(TYPE_Q2_K), {0}};
static const mix_rule iq1_rules[] = {
    LOW_BIT_RULES(TYPE_Q2_K), {ROLE_ATTENTION_OUT, ALWAYS, TYPE_IQ2_XXS}, {0}};
static const mix_rule ternary_rules[] = {{ROLE_EMBEDDING, ALWAYS, TYPE_Q4_K}, {0}};

static const mix mixes[] = {
    {"f32", 0, TYPE_F32, no_rules},
    {"f16", 1, TYPE_F16, no_rules},
    {"bf16", 32, TYPE_BF16, no_rules},
    {"q8_0", 7, TYPE_Q8_0, no_rules},
    {"q6_k", 18, TYPE_Q6_K, no_rules},
    {"q5_k_m", 17, TYPE_Q5_K, medium_k_rules},
    {"q5_k_s", 16, TYPE_Q5_K, no_rules},
    {"q5_1", 9, TYPE_Q5_1, no_rules},
    {"q5_0", 8, TYPE_Q5_0, q5_0_rules},
    {"q4_k_m", 15, TYPE_Q4_K, medium_k_rules},
    {"q4_k_s", 14, TYPE_Q4_K, q4_k_s_rules},
    {"q4_1", 3, TYPE_Q4_1, no_rules},
    {"q4_0", 2, TYPE_Q4_0, q4_0_rules},
    {"iq4_nl", 25, TYPE_IQ4_NL, iq4_rules},
    {"iq4_xs", 30, TYPE_IQ4_XS, iq4_rules},
    {"q3_k_l", 13, TYPE_Q3_K, q3_k_l_rules},
    {"q3_k_m", 12, TYPE_Q3_K, q3_k_m_rules},
    {"q3_k_s", 11, TYPE_Q3_K, q3_k_s_rules},
    {"q2_k", 10, TYPE_Q2_K, q2_k_rules},
    {"iq3_m", 27, TYPE_IQ3_S, iq3_m_rules},
    {"iq3_s", 26, TYPE_IQ3_S, iq3_s_rules},
    {"iq3_xs", 22, TYPE_IQ3_S, iq3_xs_rules},
    {"iq3_xxs", 23, TYPE_IQ3_XXS, iq3_xxs_rules},
    {"iq2_m", 29, TYPE_IQ2_S, iq2_m_rules},
    {"iq2_s", 28, TYPE_IQ2_XS, iq2_m_rules},
    {"iq2_xs", 20, TYPE_IQ2_XS, iq2_xs_rules},
    {"iq2_xxs", 19, TYPE_IQ2_XXS, iq2_xs_rules},
    {"iq1_m", 31, TYPE_IQ1_M, iq1_rules},
    {"iq1_s", 24, TYPE_IQ1_S, iq1_rules},
    {"q2_0", 41, TYPE_Q2_0, ternary_rules},
    {"tq2_0", 37, TYPE_TQ2_0, ternary_rules},
    {"tq1_0", 36, TYPE_TQ1_0, ternary_rules},
    {"mxfp4_moe", 38, TYPE_MXFP4, no_rules},
    {"native", 7, TYPE_Q8_0, native_rules},
};

const mix *mix_find(const char *name, error *err) {
    static const char *const aliases[][2] = {
        {"q3_k", "q3_k_m"}, {"q4_k", "q4_k_m"}, {"q5_k", "q5_k_m"}, {"mxfp4", "mxfp4_moe"}};
    for (size_t i = 0; i < COUNT_OF(aliases); i++)
        if (strcasecmp(name, aliases[i][0]) == 0)
            name = aliases[i][1];
    for (size_t i = 0; i < COUNT_OF(mixes); i++)
        if (strcasecmp(name, mixes[i].name) == 0)
            return &mixes[i];
    buffer known = {0};
    suggestion near = {.typed = name};
    for (size_t i = 0; i < COUNT_OF(mixes); i++) {
        buffer_printf(&known, "%s%s", i ? ", " : "", mixes[i].name);
        suggestion_offer(&near, mixes[i].name);
    }
    if (near.best)
        buffer_printf(&known, "; did you mean %s?", near.best);
    fail_as(err, ERROR_USAGE, "'%s' is not a quant that ingot writes; choose from %s", name,
            buffer_text(&known));
    buffer_free(&known);
    return NULL;
}

const mix *mix_at(size_t index) {
    return index < COUNT_OF(mixes) ? &mixes[index] : NULL;
}

const mix *mix_default(uint64_t parameter_count) {
    return mix_find(parameter_count < 1000000000 ? "q8_0" : "q4_k_m", NULL);
}

bool mix_keeps_codes(const mix *m) {
    return m->rules == native_rules;
}

static bool holds(condition when, const mix_site *site) {
    int64_t at = site->position, eighth = site->count / 8;
    bool at_an_end = at < eighth || at >= 7 * site->count / 8;
    bool end_or_third = at_an_end || (at - eighth) % 3 == 2;
    switch (when) {
    case FIRST_TWO:
        return at < 2;
    case FIRST_FOUR:
        return at < 4;
    case FIRST_SIXTEENTH:
        return at < site->count / 16;
    case FIRST_EIGHTH:
        return at < eighth;
    case FIRST_EIGHTH_WITH_IMATRIX:
        return at < eighth && site->has_imatrix;
    case FIRST_EIGHTH_WITHOUT_IMATRIX:
        return at < eighth && !site->has_imatrix;
    case FIRST_EIGHTH_BY_ORDINAL:
        return site->ordinal < eighth;
    case BETWEEN_EIGHTHS:
        return !at_an_end;
    case WITHOUT_IMATRIX:
        return !site->has_imatrix;
    case ENDS_AND_THIRDS:
        return end_or_third;
    case EIGHT_EXPERTS_ENDS_AND_THIRDS:
        return end_or_third && site->experts == 8;
    case WIDE_GROUPS_OR_FOUR_EXPERTS:
        return site->queries_per_key >= 4 || site->experts >= 4;
    case WIDE_GROUPS:
        return site->queries_per_key >= 4;
    case EIGHT_EXPERTS:
        return site->experts == 8;
    default:
        return true;
    }
}

static tensor_type apply_rules(const mix *m, const mix_site *site) {
    const mix_rule *rule = m->rules;
    while (rule->role && !(rule->role == site->role && holds(rule->when, site)))
        rule++;
    return rule->role ? rule->type : m->base;
}

static bool is_low_bit(const mix *m) {
    return m->rules == iq1_rules || m->rules == iq2_xs_rules || m->rules == iq2_m_rules;
}

static tensor_type output_type(const mix *m, uint64_t columns) {
    if (m->base == TYPE_Q8_0 || columns % (uint64_t)type_layout_of(m->base)->block_values)
        return TYPE_Q8_0;
    return is_low_bit(m) || m->base == TYPE_IQ3_XXS ? TYPE_Q5_K : TYPE_Q6_K;
}

tensor_type mix_choose(const mix *m, const mix_site *site) {
    if (!type_is_quantized(m->base))
        return m->base;
    if (m->base == TYPE_MXFP4)
        return site->stacked ? TYPE_MXFP4 : TYPE_Q8_0;
    if (site->role == ROLE_OUTPUT)
        return output_type(m, site->columns);
    tensor_type type = apply_rules(m, site);
    if (is_low_bit(m))
        return type;
    if ((site->role == ROLE_KEY || site->role == ROLE_VALUE) && holds(EIGHT_EXPERTS, site))
        return TYPE_Q8_0;
    /* The 70B models, whose value matrices are tiny beside the rest. */
    bool seventy_billion = site->layers == 80 && site->queries_per_key > 1;
    return seventy_billion && site->role == ROLE_VALUE && (type == TYPE_Q3_K || type == TYPE_Q4_K) ? TYPE_Q5_K
                                                                                                   : type;
}

tensor_type mix_fit_rows(tensor_type type, uint64_t columns) {
    static const tensor_type with_short_blocks[TYPE_LIMIT] = {
        [TYPE_Q2_K] = TYPE_Q4_0,     [TYPE_Q3_K] = TYPE_Q4_0,      [TYPE_Q4_K] = TYPE_Q5_0,
        [TYPE_Q5_K] = TYPE_Q5_1,     [TYPE_Q6_K] = TYPE_Q8_0,      [TYPE_IQ4_XS] = TYPE_IQ4_NL,
        [TYPE_IQ3_S] = TYPE_IQ4_NL,  [TYPE_IQ3_XXS] = TYPE_IQ4_NL, [TYPE_IQ2_S] = TYPE_IQ4_NL,
        [TYPE_IQ2_XS] = TYPE_IQ4_NL, [TYPE_IQ2_XXS] = TYPE_IQ4_NL, [TYPE_IQ1_M] = TYPE_IQ4_NL,
        [TYPE_IQ1_S] = TYPE_IQ4_NL,  [TYPE_Q2_0] = TYPE_Q4_0,      [TYPE_TQ2_0] = TYPE_Q4_0,
        [TYPE_TQ1_0] = TYPE_Q4_0,
    };
    if (columns % (uint64_t)type_layout_of(type)->block_values == 0)
        return type;
    return with_short_blocks[type] ? mix_fit_rows(with_short_blocks[type], columns) : TYPE_F16;
}
