#include "model/family.h"

#include "base/util.h"
#include "model/words.h"

extern const family llama_family, mistral_family, qwen2_family, qwen3_family, gpt2_family;
extern const family mixtral_family, qwen3_moe_family, bert_family, nomic_bert_family;
extern const family qwen3_vl_family, qwen3_vl_moe_family, qwen3_5_family, qwen3_5_moe_family;
extern const family gemma3_family, gemma4_moe_family, gemma4_family, gemma4_unified_family, phi3_family;
extern const family granite_family, granite_moe_family, granite4_moe_family, granite4_family, smollm3_family;
extern const family ministral3_family, mistral3_family, muse_glimmer_family;
extern const family gpt_oss_family, glm4_moe_family, minimax_m2_family, qwen3_next_family;
extern const family deepseek_v3_family, deepseek_v2_family, glm4_moe_lite_family, deepseek_v32_family,
    glm_dsa_family;

/* Where two share a GGUF architecture, the first one that agrees about experts runs the file. */
static const family *const families[] = {
    &llama_family,          &mistral_family,      &qwen2_family,        &qwen3_family,
    &gpt2_family,           &mixtral_family,      &qwen3_moe_family,    &bert_family,
    &nomic_bert_family,     &qwen3_vl_family,     &qwen3_vl_moe_family, &qwen3_5_family,
    &qwen3_5_moe_family,    &gemma3_family,       &gemma4_moe_family,   &gemma4_family,
    &gemma4_unified_family, &phi3_family,         &granite_family,      &granite_moe_family,
    &granite4_moe_family,   &granite4_family,     &smollm3_family,      &ministral3_family,
    &mistral3_family,       &muse_glimmer_family, &gpt_oss_family,      &glm4_moe_family,
    &minimax_m2_family,     &deepseek_v3_family,  &deepseek_v2_family,  &glm4_moe_lite_family,
    &qwen3_next_family,     &deepseek_v32_family, &glm_dsa_family,
};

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
    char known[512] = "", first[WORD_SIZE];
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
