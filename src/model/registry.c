#include "model/family.h"

#include "base/util.h"
#include "model/words.h"

extern const family llama_family, mistral_family, qwen2_family, qwen3_family, gpt2_family;
extern const family mixtral_family, qwen3_moe_family, bert_family, nomic_bert_family;

/* Where two share a GGUF architecture, the first one that agrees about experts runs the file. */
static const family *const families[] = {
    &llama_family,   &mistral_family,   &qwen2_family, &qwen3_family,      &gpt2_family,
    &mixtral_family, &qwen3_moe_family, &bert_family,  &nomic_bert_family,
};

static const family *find(const char *name, bool in_gguf, bool has_experts, error *err) {
    char known[512] = "";
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *names = in_gguf ? families[i]->architecture : families[i]->model_types;
        if (has_word(names, name) && (!in_gguf || has_experts == (families[i]->expert_config != NULL)))
            return families[i];
        if (!has_word(known, names))
            snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", i ? " " : "", names);
    }
    fail(err, "the architecture '%.80s' is not supported; choose a model of one of these: %s", name, known);
    return NULL;
}

const family *family_for_model_type(const char *name, error *err) {
    return find(name, false, false, err);
}

const family *family_for_architecture(const char *name, bool has_experts, error *err) {
    return find(name, true, has_experts, err);
}
