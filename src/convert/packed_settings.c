#include "convert/packed_settings.h"

#include <string.h>
#include <strings.h>

#include "base/util.h"

/* Each list ends with NULL. */
static const char *const gptq_formats[] = {"gptq", "gptq_v2", NULL};
static const char *const awq_formats[] = {"gemm", NULL};
static const char *const auto_round_formats[] = {"auto_round", "auto_round:auto_gptq", "auto_round:gptqmodel",
                                                 "auto_round:auto_awq", NULL};
static const char *const compressed_formats[] = {
    "dense",           "int-quantized",        "float-quantized",      "naive-quantized", "pack-quantized",
    "mixed-precision", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", NULL};
static const char *const dense_formats[] = {"dense", NULL};
static const char *const offline_locations[] = {"weight_input", "weight_output", NULL};

static const struct method {
    const char *name;
    const char *const *formats; /* NULL if the tensors tell */
} methods[] = {
    {"gptq", gptq_formats},
    {"awq", awq_formats},
    {"auto-round", auto_round_formats},
    {"compressed-tensors", compressed_formats},
    {"modelopt", NULL},
    {"modelopt_mixed", NULL},
    {"mxfp4", NULL},
    {"mxfp8", NULL},
    {"fp8", NULL},
    {"fbgemm_fp8", NULL},
};

static bool check_choice(const json_t *object, const char *key, const char *const *known, error *err) {
    const char *value = json_member_string(object, key);
    while (value && *known && strcasecmp(*known, value) != 0)
        known++;
    return !value || *known || fail(err, "%s %.100s", key, value);
}

static bool check_formats(const json_t *settings, const struct method *method, error *err) {
    static const char *const keys[] = {"format", "checkpoint_format", "packing_format"};
    bool ok = method->formats != awq_formats || check_choice(settings, "version", awq_formats, err);
    for (size_t i = 0; ok && i < COUNT_OF(keys); i++)
        ok = check_choice(settings, keys[i], method->formats, err);
    const char *name;
    json_t *group, *groups = json_member(settings, "config_groups");
    json_object_foreach (groups, name, group)
        ok = ok && check_choice(group, "format", method->formats, err);
    return ok && check_choice(json_member(settings, "sparsity_config"), "format", dense_formats, err);
}

/* A rotation that is folded into the weights on both sides leaves an ordinary model. */
static bool check_transforms(const json_t *settings, error *err) {
    static const char *const switches[] = {"rotation", "rotation_config", "is_marlin_format"};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        const json_t *value = json_member(settings, switches[i]);
        if (value && !json_is_false(value))
            return fail(err, "%s", switches[i]);
    }
    const char *name;
    json_t *scheme, *schemes = json_member(json_member(settings, "transform_config"), "config_groups");
    bool ok = true;
    json_object_foreach (schemes, name, scheme) {
        const json_t *places = json_member(scheme, "apply");
        for (size_t i = 0; ok && i < json_array_size(places); i++)
            ok = check_choice(json_array_get(places, i), "location", offline_locations, NULL);
    }
    return ok || fail(err, "a transform_config that rotates activations");
}

const json_t *packed_settings_of(const json_t *config) {
    const json_t *settings = json_member(config, "quantization_config");
    return settings ? settings : json_member(json_member(config, "text_config"), "quantization_config");
}

bool packed_check_config(const json_t *config, const char *path, error *err) {
    const json_t *settings = packed_settings_of(config);
    if (!settings && !json_member(config, "quantization"))
        return true;
    const char *name = json_member_string(settings, "quant_method");
    if (!name && json_member(settings, "quant_algo"))
        name = "modelopt";
    const struct method *method = NULL;
    for (size_t i = 0; name && i < COUNT_OF(methods); i++)
        if (strcasecmp(name, methods[i].name) == 0)
            method = &methods[i];
    if (!method)
        return fail(err,
                    "%s: the weights are already quantized (%.100s); convert the original model, or a GPTQ, "
                    "AWQ, compressed-tensors, ModelOpt, MXFP4 or FP8 one",
                    path, name ? name : "MLX");
    error why;
    return ((!method->formats || check_formats(settings, method, &why)) &&
            check_transforms(settings, &why)) ||
           fail(err, "%s: %s weights with %s cannot be read; convert the original model", path, method->name,
                why.message);
}

static size_t size_if_it_fits(const json_t *size, size_t length, size_t count) {
    json_int_t value = json_integer_value(size);
    return value > 0 && CEIL_DIV(length, (size_t)value) == count ? (size_t)value : 0;
}

static size_t named_size(const json_t *scheme, size_t axis, size_t length, size_t count) {
    size_t size =
        size_if_it_fits(json_array_get(json_member(scheme, "block_structure"), axis), length, count);
    return size || axis == 0 ? size : size_if_it_fits(json_member(scheme, "group_size"), length, count);
}

size_t packed_block_size(const json_t *settings, size_t axis, size_t length, size_t count) {
    if (count == 1 || count == length)
        return length / count;
    const json_t *fp8_sizes = json_member(settings, "weight_block_size");
    if (fp8_sizes)
        return size_if_it_fits(json_array_get(fp8_sizes, axis), length, count);
    size_t size = named_size(settings, axis, length, count);
    const char *name;
    json_t *group, *groups = json_member(settings, "config_groups");
    json_object_foreach (groups, name, group)
        size = size ? size : named_size(json_member(group, "weights"), axis, length, count);
    return size ? size : count && length % count == 0 ? length / count : 0;
}

bool packed_zeros_are_less_one(const json_t *settings) {
    if (json_member_is(settings, "quant_method", "auto-round"))
        return !json_member(settings, "packing_format") ||
               json_member_is(settings, "packing_format", "auto_round:auto_gptq");
    return !json_member_is(
        settings, json_member(settings, "checkpoint_format") ? "checkpoint_format" : "format", "gptq_v2");
}

bool packed_names_bits(const json_t *settings, size_t bits) {
    const char *name;
    json_t *group, *groups = json_member(settings, "config_groups");
    json_object_foreach (groups, name, group)
        if (json_member_number(json_member(group, "weights"), "num_bits") == (double)bits)
            return true;
    return false;
}
