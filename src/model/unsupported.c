#include "model/unsupported.h"

#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/words.h"

#define GROUPS_KEY "expert_group_count"

/* A key under the architecture's name. It is harmless as `text`, as a number in the range, or as `flag`. */
static const struct refused_key {
    const char *name, *feature, *text;
    int least, most;
    bool flag;
    const char *architectures; /* those in which it has this meaning; NULL for all */
} refused_keys[] = {
    {GROUPS_KEY, "routing by groups of experts", NULL, 0, 1, false, NULL},
    {"rope.section_order", "another order of M-RoPE's axes than tyxz", "tyxz", 0, 0, false, NULL},
    {"classifier.activation", "another activation than tanh in the classifier", "tanh", 0, 0, false, NULL},
    {"classifier.pooling_type", "a classifier that reads more than the first token", NULL, 2, 2, false, NULL},
    {"classifier_free_guidance", "classifier-free guidance", NULL, 0, 0, false, NULL},
    {"rope.scaling.finetuned", "attention without RoPE", NULL, 1, 1, true, "granite granitemoe"},
    {"attention.temperature_scale", "latent attention whose queries grow with the position", NULL, 0, 0,
     false, "deepseek2"},
};

static bool is_harmless(const metadata *meta, const char *key, const struct refused_key *row) {
    const char *text = meta_get_string(meta, key);
    int64_t number;
    bool flag;
    if (row->text)
        return text && strcmp(text, row->text) == 0;
    if (meta_get_int(meta, key, &number))
        return number >= row->least && number <= row->most;
    return meta_get_bool(meta, key, &flag) && flag == row->flag;
}

static bool refuse(const char *key, const char *feature, error *err) {
    return fail(err, "the key %.100s asks for %s, which is not supported; use another build of the model",
                key, feature);
}

bool unsupported_check_keys(const metadata *meta, const family *fam, error *err) {
    const char *architecture = fam->architecture;
    for (const struct refused_key *row = refused_keys; row < refused_keys + COUNT_OF(refused_keys); row++) {
        char key[128];
        snprintf(key, sizeof key, "%s.%s", architecture, row->name);
        bool applies = !row->architectures || has_word(row->architectures, architecture);
        applies = applies && !(fam->has_routing_shape && strcmp(row->name, GROUPS_KEY) == 0);
        if (applies && meta_find(meta, key) && !is_harmless(meta, key, row))
            return refuse(key, row->feature, err);
    }
    return true;
}
