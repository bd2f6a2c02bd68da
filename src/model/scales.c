#include "model/scales.h"

#include "model/words.h"
#include "quant/quant.h"

/* The matrices that a backend multiplies by, so that their scale can be applied to the product. */
static const char scalable[] =
    "attn_q attn_k attn_v attn_qkv attn_gate attn_output ssm_alpha ssm_beta ssm_out ffn_gate ffn_up ffn_down "
    "ffn_gate_shexp ffn_up_shexp ffn_down_shexp ffn_gate_exps ffn_up_exps ffn_gate_up_exps ffn_down_exps "
    "nextn.eh_proj output";
/* These are for rounding activations and the KV cache to 4 or 8 bit floats, which we never do. */
static const char unused_endings[] = ".input_scale .k_scale .v_scale";

const char *name_within_layer(const char *name) {
    const char *dot = strncmp(name, "blk.", 4) == 0 ? strchr(name + 4, '.') : NULL;
    return dot ? dot + 1 : name;
}

bool scales_may_accompany(const char *weight_name) {
    const char *name = name_within_layer(weight_name), *ending = strrchr(name, '.');
    char module[TENSOR_NAME_SIZE];
    snprintf(module, sizeof module, "%.*s", ending ? (int)(ending - name) : 0, name);
    return ending && strcmp(ending, ".weight") == 0 && has_word(scalable, module);
}

static bool attach(model *m, tensor *weight, const tensor *scale, error *err) {
    size_t count = weight->dims[2];
    if (scale->type != TYPE_F32 || scale->dims[0] != count || tensor_rows(scale) != 1)
        return fail(err, "tensor %s must hold %zu f32 values, one for each matrix of %s", scale->name, count,
                    weight->name);
    /* An expert's last scale multiplies its routing weight instead: see emit_experts_into(). */
    if (file_has_ending(scale->name, "ffn_down_exps.scale"))
        return true;
    float *values = ARENA_NEW(&m->mem, float, count);
    if (!values)
        return fail_memory(err);
    if (!tensor_read(scale, 0, values, scale->size, err))
        return false;
    weight->scales = values;
    return quant_all_finite(values, count) ||
           fail(err, "tensor %s holds NaN or infinity; download the model again", scale->name);
}

bool scales_attach(model *m, bool *known, error *err) {
    gguf *file = m->file;
    for (size_t i = 0; i < file->tensor_count; i++) {
        const char *name = file->tensors[i].name, *ending = strrchr(name, '.');
        if (known[i] || !ending)
            continue;
        char base[TENSOR_NAME_SIZE], weight_name[TENSOR_NAME_SIZE + sizeof ".weight"];
        snprintf(base, sizeof base, "%.*s", (int)(ending - name), name);
        snprintf(weight_name, sizeof weight_name, "%s.weight", base);
        const tensor *weight = gguf_find_tensor(file, weight_name);
        if (!weight || !known[weight - file->tensors] || !scales_may_accompany(weight_name))
            continue;
        bool is_scale = strcmp(ending, ".scale") == 0;
        if (is_scale && !attach(m, &file->tensors[weight - file->tensors], &file->tensors[i], err))
            return false;
        known[i] = is_scale || has_word(unused_endings, ending);
    }
    return true;
}

bool model_check_unscaled(const model *m, const char *purpose, error *err) {
    for (const tensor *t = m->file->tensors; t < m->file->tensors + m->file->tensor_count; t++)
        if (t->scales || t->hadamard)
            return fail_as(err, ERROR_USAGE,
                           "%s: tensor %s has %s, which %s does not support; start from the "
                           "original weights",
                           m->file->path, t->name, t->scales ? "a .scale beside it" : "a Hadamard rotation",
                           purpose);
    return true;
}
