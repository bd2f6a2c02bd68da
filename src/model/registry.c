#include "model/family.h"

#include "base/util.h"
#include "model/words.h"

/* Where two share a GGUF architecture, the first one that agrees about experts runs the file. Where
 * two share a model_type, the one with a model_switch must come first. */
// clang-format off
#define FAMILIES(X) \
    X(llama) X(mistral) X(mixtral) X(ministral3) X(mistral3) X(idefics3) \
    X(qwen2) X(qwen3) X(qwen3_moe) X(qwen3_vl) X(qwen3_vl_moe) \
    X(qwen3_5) X(qwen3_5_moe) X(qwen3_next) X(qwen4) X(qwen4_moe) \
    X(embedding_gemma) X(gemma3) X(gemma4_moe) X(gemma4) X(gemma4_unified) \
    X(granite) X(granite_moe) X(granite4_moe) X(granite4) \
    X(deepseek_v3) X(deepseek_v2) X(deepseek_v32) X(deepseek_v4) \
    X(glm4_moe) X(glm4_moe_lite) X(glm_dsa) \
    X(gpt2) X(gpt_oss) X(phi3) X(smollm3) X(muse_glimmer) X(minimax_m2) \
    X(bert) X(nomic_bert) X(roberta) X(mpnet)
// clang-format on

#define DECLARE(name) extern const family name##_family;
#define ADDRESS(name) &name##_family,
FAMILIES(DECLARE)
static const family *const families[] = {FAMILIES(ADDRESS)};

static bool suits(const family *fam, const json_t *config, bool has_experts) {
    if (!config)
        return has_experts == (fam->expert_config != NULL);
    const char *type = json_member_string(config, "model_type");
    if (fam->text_type && !(type && strcmp(type, fam->text_type) == 0))
        return false;
    if (!fam->model_switch)
        return true;
    const json_t *value = json_member(config, fam->model_switch);
    return json_is_true(value) || json_number_value(value) > 0;
}

/* `config` is NULL for a GGUF. */
static const family *find(const char *name, const json_t *config, bool has_experts, error *err) {
    char known[768] = "", first[WORD_SIZE];
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *names = config ? families[i]->model_types : families[i]->architecture;
        if (has_word(names, name) && suits(families[i], config, has_experts))
            return families[i];
        if (next_word(&names, first) && !has_word(known, first))
            snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", i ? " " : "", first);
    }
    if (!config && strcmp(name, "clip") == 0)
        fail(err, "this is a model's vision tower; run the model, and name this file with --mmproj");
    else
        fail(err, "the architecture '%.80s' is not supported; choose a model of one of these: %s", name,
             known);
    return NULL;
}

const family *family_for_model_type(const char *name, const json_t *config, error *err) {
    return find(name, config, false, err);
}

const family *family_for_architecture(const char *name, bool has_experts, error *err) {
    return find(name, NULL, has_experts, err);
}

const family *family_next_alike(const family *fam) {
    bool is_past = false;
    for (size_t i = 0; i < COUNT_OF(families); is_past = is_past || families[i] == fam, i++)
        if (is_past && strcmp(families[i]->architecture, fam->architecture) == 0 &&
            !families[i]->expert_config == !fam->expert_config)
            return families[i];
    return NULL;
}
