#include "format/tensor.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"

static const type_layout layouts[TYPE_LIMIT] = {
    [TYPE_F32] = {"f32", 1, 4},
    [TYPE_F16] = {"f16", 1, 2},
    [TYPE_BF16] = {"bf16", 1, 2},
    [TYPE_F8_E4M3] = {"f8_e4m3", 1, 1},
    [TYPE_F64] = {"f64", 1, 8},
    [TYPE_I8] = {"i8", 1, 1},
    [TYPE_I16] = {"i16", 1, 2},
    [TYPE_I32] = {"i32", 1, 4},
    [TYPE_I64] = {"i64", 1, 8},
    [TYPE_Q1_0] = {"q1_0", 128, 18},
    [TYPE_Q2_0] = {"q2_0", 64, 18},
    [TYPE_Q4_0] = {"q4_0", 32, 18},
    [TYPE_Q4_1] = {"q4_1", 32, 20},
    [TYPE_Q5_0] = {"q5_0", 32, 22},
    [TYPE_Q5_1] = {"q5_1", 32, 24},
    [TYPE_Q8_0] = {"q8_0", 32, 34},
    [TYPE_Q2_K] = {"q2_k", 256, 84},
    [TYPE_Q3_K] = {"q3_k", 256, 110},
    [TYPE_Q4_K] = {"q4_k", 256, 144},
    [TYPE_Q5_K] = {"q5_k", 256, 176},
    [TYPE_Q6_K] = {"q6_k", 256, 210},
    [TYPE_IQ1_S] = {"iq1_s", 256, 50},
    [TYPE_IQ1_M] = {"iq1_m", 256, 56},
    [TYPE_IQ2_XXS] = {"iq2_xxs", 256, 66},
    [TYPE_IQ2_XS] = {"iq2_xs", 256, 74},
    [TYPE_IQ2_S] = {"iq2_s", 256, 82},
    [TYPE_IQ3_XXS] = {"iq3_xxs", 256, 98},
    [TYPE_IQ3_S] = {"iq3_s", 256, 110},
    [TYPE_IQ4_NL] = {"iq4_nl", 32, 18},
    [TYPE_IQ4_XS] = {"iq4_xs", 256, 136},
    [TYPE_TQ1_0] = {"tq1_0", 256, 54},
    [TYPE_TQ2_0] = {"tq2_0", 256, 66},
    [TYPE_MXFP4] = {"mxfp4", 32, 17},
    [TYPE_NVFP4] = {"nvfp4", 64, 36},
};

const type_layout *type_layout_of(uint32_t type) {
    return type < TYPE_LIMIT && layouts[type].name ? &layouts[type] : NULL;
}

bool type_from_name(const char *name, tensor_type *out) {
    for (int type = 0; type < TYPE_LIMIT; type++) {
        if (layouts[type].name && strcasecmp(layouts[type].name, name) == 0) {
            *out = type;
            return true;
        }
    }
    return false;
}

bool tensor_set_size(tensor *t, error *err) {
    const type_layout *layout = type_layout_of(t->type);
    int64_t values = 1, size;
    for (int d = 0; d < TENSOR_MAX_DIMS; d++)
        if (t->dims[d] == 0 || !checked_mul(values, t->dims[d], &values))
            return fail(err, "tensor %s has an impossible dimension of %" PRIu64, t->name, t->dims[d]);
    if (t->dims[0] % (uint64_t)layout->block_values)
        return fail(err, "tensor %s has rows of %" PRIu64 " values, but %s needs a multiple of %d", t->name,
                    t->dims[0], layout->name, layout->block_values);
    if (!checked_mul(values / layout->block_values, layout->block_bytes, &size))
        return fail(err, "tensor %s is impossibly large", t->name);
    t->size = (size_t)size;
    return true;
}

bool tensor_read(const tensor *t, uint64_t offset, void *out, size_t size, error *err) {
    if (t->file)
        return file_read_at(t->file, t->offset + offset, out, size, err);
    memcpy(out, (const char *)t->data + offset, size);
    return true;
}
