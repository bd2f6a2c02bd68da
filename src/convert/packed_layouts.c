#include "convert/packed_layouts.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "convert/checkpoint.h"
#include "convert/packed_settings.h"

enum {
    NAME_SIZE = 512,
    WORD_BITS = 32,
    WORD_BYTES = 4,
    MX_GROUP = 32,
};

/* The work on one matrix. */
typedef struct assembler {
    safetensors *set;
    const json_t *settings;
    bool *taken;              /* for each of the set's tensors: it is a part of some matrix */
    const safe_tensor *codes; /* a copy, as every part is, because the set's own list changes */
    const char *stem;         /* the start of every part's name */
    bool out_of_memory;
    safe_tensor whole;
    packing *p;
    size_t rows; /* of all its matrices together */
} assembler;

static bool is_dtype(const safe_tensor *t, const char *dtype) {
    return strcmp(t->dtype, dtype) == 0;
}

static size_t last_axis(const safe_tensor *t) {
    return t->dim_count ? t->shape[t->dim_count - 1] : 1;
}

static bool is_matrix(const safe_tensor *t, const char *dtype, size_t rows, size_t columns) {
    return is_dtype(t, dtype) && t->dim_count >= 2 && last_axis(t) == columns && columns &&
           t->value_count / columns == rows;
}

static bool is_all_zero(const safe_tensor *t) {
    const uint8_t *bytes = safe_tensor_bytes(t);
    size_t size = t->value_count * t->value_size;
    return size && bytes[0] == 0 && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static const safe_tensor *find_part(const safetensors *set, const char *stem, const char *ending) {
    char name[NAME_SIZE];
    return snprintf(name, sizeof name, "%s%s", stem, ending) < NAME_SIZE ? safetensors_find(set, name) : NULL;
}

/* The tensor whose name has `other` in place of this one's `ending`; NULL if either is absent. */
static const safe_tensor *find_sibling(const safetensors *set, const safe_tensor *t, const char *ending,
                                       const char *other) {
    char stem[NAME_SIZE];
    if (!file_has_ending(t->name, ending))
        return NULL;
    snprintf(stem, sizeof stem, "%.*s", (int)(strlen(t->name) - strlen(ending)), t->name);
    return find_part(set, stem, other);
}

static const safe_tensor *keep_copy(assembler *a, const safe_tensor *t) {
    safe_tensor *copy = ARENA_NEW(&a->set->mem, safe_tensor, 1);
    a->out_of_memory |= !copy;
    return copy ? memcpy(copy, t, sizeof *t) : NULL;
}

/* NULL if there is no such part. */
static const safe_tensor *take(assembler *a, const char *ending) {
    const safe_tensor *t = find_part(a->set, a->stem, ending);
    if (!t)
        return NULL;
    a->taken[t - a->set->tensors.items] = true;
    return keep_copy(a, t);
}

static const safe_tensor *require(assembler *a, const char *ending, error *err) {
    const safe_tensor *t = take(a, ending);
    if (!t)
        fail(err, "%s: quantized tensor %s has no %s%s; download the model again", a->codes->file->path,
             a->codes->name, a->stem, ending);
    return t;
}

static bool misfit(const assembler *a, const safe_tensor *part, error *err) {
    return fail(err,
                "%s: the type or shape of %s does not fit the rest of %s and the group or block size in "
                "config.json; this variant of %s cannot be read",
                part->file->path, part->name, a->whole.name, a->p->method);
}

/* The first `dim_count` axes of the whole are those of its codes, but for the last, which has `columns`. */
static void set_shape(assembler *a, int dim_count, size_t columns) {
    a->whole.dim_count = dim_count;
    a->whole.shape[dim_count - 1] = a->p->columns = columns;
    a->p->matrix_rows = a->whole.shape[dim_count - 2];
    a->rows = 1;
    for (int d = 0; d < dim_count - 1; d++)
        a->rows *= a->whole.shape[d];
    a->whole.value_count = a->rows * columns;
}

/* Each row of the tensor is one stream. */
static bit_fields along_rows(const safe_tensor *t, int bits, size_t row_bytes) {
    return (bit_fields){t, bits, .stream_step = row_bytes, .word_step = WORD_BYTES};
}

/* Settles which columns share a scale. `indexes` is NULL or gives each column's group. */
static bool set_groups(assembler *a, const safe_tensor *indexes, error *err) {
    packing *p = a->p;
    if (indexes && !checkpoint_holds_integers(indexes, p->columns))
        return misfit(a, indexes, err);
    p->group_size = packed_block_size(a->settings, 1, p->columns, p->groups);
    /* compressed-tensors fills indexes that it does not use with -1. */
    if (!indexes || checkpoint_integer_at(indexes, 0) == -1)
        return p->group_size || misfit(a, p->scales.stored, err);
    size_t run = 1;
    while (run < p->columns && checkpoint_integer_at(indexes, run) == 0)
        run++;
    bool in_order = CEIL_DIV(p->columns, run) == p->groups;
    for (size_t i = 0; in_order && i < p->columns; i++)
        in_order = checkpoint_integer_at(indexes, i) == (int64_t)(i / run);
    p->group_size = run;
    if (in_order)
        return true;
    int32_t *group_of = ARENA_NEW(&a->set->mem, int32_t, p->columns);
    if (!group_of)
        return fail_memory(err);
    p->group_of = group_of;
    for (size_t i = 0; i < p->columns; i++) {
        int64_t group = checkpoint_integer_at(indexes, i);
        if (group < 0 || group > INT32_MAX || (size_t)group >= p->groups)
            return fail(err, "%s: tensor %s names group %lld of %zu; download the model again",
                        indexes->file->path, indexes->name, (long long)group, p->groups);
        group_of[i] = (int32_t)group;
    }
    return true;
}

/* Scales that lie as the weights do: one for each block, group, row, matrix or whole stack. */
static bool set_scales(assembler *a, const safe_tensor *scales, const safe_tensor *indexes, error *err) {
    packing *p = a->p;
    /* ModelOpt shapes the scales of blocks for broadcasting, as [down, 1, across, 1]. */
    bool broadcast = scales->dim_count == 4 && a->whole.dim_count == 2 && scales->shape[3] == 1;
    p->groups = broadcast ? scales->shape[2] : scales->dim_count >= 2 ? last_axis(scales) : 1;
    if (!scales->value_count || !scale_table_bind(&p->scales, scales, p->groups, 1))
        return misfit(a, scales, err);
    size_t matrices = a->rows / p->matrix_rows, all_bands = scales->value_count / p->groups;
    p->bands = all_bands / matrices; /* 0 if a whole stack shares one band */
    p->band_rows = packed_block_size(a->settings, 0, p->matrix_rows, MAX(p->bands, 1));
    if (!p->band_rows || (all_bands != 1 && all_bands % matrices))
        return misfit(a, scales, err);
    return set_groups(a, indexes, err);
}

/* compressed-tensors' zero points are signed bytes, or are packed down the columns. */
static bool set_zeros(assembler *a, error *err) {
    packing *p = a->p;
    int bits = p->codes.bits;
    const safe_tensor *zeros = take(a, "_zero_point");
    if (p->kind != CODES_INTEGER)
        return !zeros || is_all_zero(zeros) || misfit(a, zeros, err);
    p->least_zero = p->most_zero = 1 << (bits - 1);
    if (!zeros)
        return true;
    size_t bands = p->scales.stored->value_count / p->groups;
    if (is_dtype(zeros, "I8") && zeros->value_count == p->scales.stored->value_count)
        p->zeros = (bit_fields){zeros, CHAR_BIT, .stream_step = p->groups, .signed_bias = p->least_zero};
    else if (is_matrix(zeros, "I32", CEIL_DIV(bands * (size_t)bits, WORD_BITS), p->groups) &&
             (bands == p->bands || p->bands * (size_t)bits % WORD_BITS == 0))
        p->zeros = (bit_fields){zeros, bits, .packs_rows = true, .stream_step = WORD_BYTES,
                                .word_step = p->groups * WORD_BYTES};
    else
        return misfit(a, zeros, err);
    packing_measure_zeros(p, bands);
    return true;
}

/* One code a byte: FP8, or compressed-tensors' int-quantized. */
static void set_bytes(assembler *a) {
    packing *p = a->p;
    bool is_integer = is_dtype(a->codes, "I8");
    p->method = is_integer ? "INT8" : "FP8";
    p->kind = is_integer ? CODES_INTEGER : is_dtype(a->codes, "F8_E4M3") ? CODES_E4M3 : CODES_E5M2;
    set_shape(a, a->codes->dim_count, last_axis(a->codes));
    p->codes = along_rows(a->codes, CHAR_BIT, p->columns);
    p->codes.signed_bias = is_integer ? -INT8_MIN : 0;
}

static bool assemble_bytes(assembler *a, error *err) {
    set_bytes(a);
    const safe_tensor *scales = take(a, "_scale");
    scales = scales ? scales : require(a, "_scale_inv", err);
    return scales && set_scales(a, scales, take(a, "_g_idx"), err) && set_zeros(a, err);
}

/* Two E2M1 codes a byte, the first in the low half, with a scale for every 16 or 32. */
static bool set_fp4(assembler *a, int dim_count, size_t row_bytes, const safe_tensor *scales, error *err) {
    packing *p = a->p;
    p->kind = CODES_E2M1;
    p->upright = true;
    set_shape(a, dim_count, 2 * row_bytes);
    p->codes = along_rows(a->codes, 4, row_bytes);
    size_t group_size = is_dtype(scales, "F8_E4M3") ? MX_GROUP / 2 : MX_GROUP;
    p->method = group_size == MX_GROUP ? "MXFP4" : "NVFP4";
    p->groups = p->columns / group_size;
    p->group_size = group_size;
    p->bands = p->matrix_rows;
    p->band_rows = 1;
    return (p->columns % group_size == 0 && is_matrix(scales, scales->dtype, a->rows, p->groups) &&
            scale_table_bind(&p->scales, scales, p->groups, 1) && p->scales.byte_values) ||
           misfit(a, scales, err);
}

/* As compressed-tensors and ModelOpt save NVFP4 and MXFP4. */
static bool assemble_fp4(assembler *a, error *err) {
    packing *p = a->p;
    const safe_tensor *scales = require(a, "_scale", err);
    if (!scales || !set_fp4(a, a->codes->dim_count, last_axis(a->codes), scales, err) || !set_zeros(a, err))
        return false;
    if (p->group_size == MX_GROUP)
        return true;
    p->global_divides = file_has_ending(a->codes->name, "_packed");
    const safe_tensor *global = require(a, p->global_divides ? "_global_scale" : "_scale_2", err);
    if (!global)
        return false;
    bool is_shared = global->value_count == 1;
    return ((is_shared || global->value_count == a->rows / p->matrix_rows) &&
            scale_table_bind(&p->global, global, !is_shared, 0)) ||
           misfit(a, global, err);
}

/* As gpt-oss is published: NAME_blocks is [experts, rows, groups, 16 bytes]. */
static bool assemble_blocks(assembler *a, error *err) {
    int dim_count = a->codes->dim_count - 1;
    a->p->method = "MXFP4";
    if (dim_count < 2 || last_axis(a->codes) != MX_GROUP / 2)
        return misfit(a, a->codes, err);
    const safe_tensor *scales = require(a, "_scales", err);
    return scales && set_fp4(a, dim_count, a->codes->shape[dim_count - 1] * (MX_GROUP / 2), scales, err);
}

/* As DeepSeek V4 is published: NAME.scale lies beside NAME.weight, which is FP8, or MXFP4 in signed bytes. */
static bool assemble_beside_scale(assembler *a, error *err) {
    const safe_tensor *scales = require(a, ".scale", err);
    if (!scales)
        return false;
    if (is_dtype(a->codes, "I8"))
        return set_fp4(a, a->codes->dim_count, last_axis(a->codes), scales, err) &&
               (a->p->group_size == MX_GROUP || misfit(a, scales, err));
    set_bytes(a);
    return set_scales(a, scales, NULL, err);
}

/* compressed-tensors' pack-quantized. */
static bool assemble_words(assembler *a, error *err) {
    packing *p = a->p;
    p->method = "compressed-tensors";
    p->upright = true;
    const safe_tensor *shape = require(a, "_shape", err), *scales = shape ? require(a, "_scale", err) : NULL;
    if (!scales)
        return false;
    int dim_count = a->codes->dim_count;
    if (!is_dtype(a->codes, "I32") || !checkpoint_holds_integers(shape, (size_t)dim_count))
        return misfit(a, a->codes, err);
    size_t words = last_axis(a->codes), columns = (size_t)checkpoint_integer_at(shape, (size_t)dim_count - 1),
           bits = 0;
    for (size_t b = 1; b <= CHAR_BIT && columns <= words * WORD_BITS; b++)
        if (CEIL_DIV(columns * b, WORD_BITS) == words && packed_names_bits(a->settings, b))
            bits = b;
    if (!bits)
        return misfit(a, a->codes, err);
    set_shape(a, dim_count, columns);
    p->codes = along_rows(a->codes, (int)bits, words * WORD_BYTES);
    return set_scales(a, scales, take(a, "_g_idx"), err) && set_zeros(a, err);
}

/* GPTQ and AWQ store everything as [inputs, outputs]. GPTQ packs its codes along the inputs, and AWQ along
 * the outputs. The shapes give the bits and the group size, which may differ from one matrix to the next. */
static bool assemble_qweight(assembler *a, error *err) {
    packing *p = a->p;
    const safe_tensor *codes = a->codes, *scales = require(a, ".scales", err);
    const safe_tensor *zeros = scales ? require(a, ".qzeros", err) : NULL;
    if (!zeros)
        return false;
    if (!a->settings)
        return fail(err,
                    "%s: tensor %s is quantized, but config.json has no quantization_config; copy "
                    "quantize_config.json into it under that key, with its quant_method",
                    codes->file->path, codes->name);
    size_t rows = last_axis(scales), zero_words = last_axis(zeros);
    bool is_awq = last_axis(codes) != rows;
    p->method = is_awq ? "AWQ" : "GPTQ";
    if (scales->dim_count != 2 || !scales->value_count || !scale_table_bind(&p->scales, scales, 1, rows))
        return misfit(a, scales, err);
    p->groups = scales->shape[0];
    if (!is_matrix(zeros, "I32", p->groups, zero_words) || zero_words * WORD_BITS % rows)
        return misfit(a, zeros, err);
    size_t bits = zero_words * WORD_BITS / rows, lines = codes->shape[0],
           pitch = last_axis(codes) * WORD_BYTES;
    if (bits != 4 && (is_awq || (bits != 2 && bits != 3 && bits != 8)))
        return fail(err,
                    "%s: tensor %s has %zu-bit %s codes, which cannot be read; convert the original model",
                    codes->file->path, codes->name, bits, p->method);
    if (codes->dim_count != 2 || !is_dtype(codes, "I32") ||
        (is_awq ? last_axis(codes) != zero_words : lines * WORD_BITS % bits != 0))
        return misfit(a, codes, err);
    a->whole.shape[0] = p->bands = rows;
    set_shape(a, 2, is_awq ? lines : lines * WORD_BITS / bits);
    p->upright = true;
    p->band_rows = 1;
    p->codes = is_awq ? along_rows(codes, 4, pitch)
                      : (bit_fields){codes, (int)bits, .stream_step = WORD_BYTES, .word_step = pitch};
    p->zeros = along_rows(zeros, (int)bits, zero_words * WORD_BYTES);
    p->zeros.packs_rows = true;
    p->codes.packs_rows = p->codes.awq_order = p->zeros.awq_order = is_awq;
    p->zeros.less_one = !is_awq && packed_zeros_are_less_one(a->settings);
    packing_measure_zeros(p, rows);
    return set_groups(a, take(a, ".g_idx"), err);
}

typedef struct layout {
    const char *ending, *dtype; /* of the tensor that holds the codes; a NULL dtype is any */
    const char *whole_ending;   /* replaces `ending` in the name of the whole */
    bool (*assemble)(assembler *a, error *err);
} layout;

/* Without an ending, only scales beside a tensor show that it holds codes. */
static const layout layouts[] = {
    {".qweight", NULL, ".weight", assemble_qweight},
    {"_packed", "U8", "", assemble_fp4},
    {"_packed", NULL, "", assemble_words},
    {"_blocks", "U8", "", assemble_blocks},
    {"", "U8", "", assemble_fp4},
    {"", "I8", "", assemble_bytes},
    {"", "F8_E4M3", "", assemble_bytes},
    {"", "F8_E5M2", "", assemble_bytes},
};

static const layout beside_scale = {".weight", NULL, ".weight", assemble_beside_scale};

static bool lies_beside_scale(const safetensors *set, const safe_tensor *t) {
    return t->dim_count >= 2 && t->value_count && (is_dtype(t, "I8") || is_dtype(t, "F8_E4M3")) &&
           find_sibling(set, t, ".weight", ".scale");
}

static const layout *layout_of(const safetensors *set, const safe_tensor *t) {
    if (lies_beside_scale(set, t))
        return &beside_scale;
    for (const layout *l = layouts; t->dim_count >= 2 && t->value_count && l < layouts + COUNT_OF(layouts);
         l++)
        if (t->value_size && file_has_ending(t->name, l->ending) && (!l->dtype || is_dtype(t, l->dtype)))
            return l->ending[0] || find_part(set, t->name, "_scale") || find_part(set, t->name, "_scale_inv")
                       ? l
                       : NULL;
    return NULL;
}

static bool assemble_one(assembler *a, const safe_tensor *t, const layout *l, error *err) {
    arena *mem = &a->set->mem;
    a->codes = keep_copy(a, t);
    a->stem = arena_copy(mem, t->name, strlen(t->name) - strlen(l->ending));
    a->whole = *t;
    a->whole.name = a->stem ? arena_printf(mem, "%s%s", a->stem, l->whole_ending) : NULL;
    a->whole.packing = a->p = ARENA_NEW(mem, packing, 1);
    if (!a->codes || !a->whole.name || !a->p)
        return fail_memory(err);
    bool ok = l->assemble(a, err);
    /* Zero points and indexes were read through the mapping. */
    system_drop_mapped(t->file->data, t->file->size);
    return a->out_of_memory ? fail_memory(err) : ok && packing_check_unchanged(a->p, err);
}

bool packed_assemble(safetensors *set, const json_t *config, error *err) {
    size_t count = set->tensors.count, kept = 0;
    safe_tensor *all = set->tensors.items;
    const safe_tensor **wholes = ARENA_NEW(&set->mem, const safe_tensor *, count);
    assembler a = {set, packed_settings_of(config), .taken = ARENA_NEW(&set->mem, bool, count)};
    if (!wholes || !a.taken)
        return fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        const layout *l = layout_of(set, &all[i]);
        if (l && !assemble_one(&a, &all[i], l, err))
            return false;
        wholes[i] = l ? keep_copy(&a, &a.whole) : &all[i];
        if (!wholes[i])
            return fail_memory(err);
    }
    for (size_t i = 0; i < count; i++)
        if (!a.taken[i])
            all[kept++] = *wholes[i];
    set->tensors.count = kept;
    return safetensors_sort(set, err);
}

bool packed_has_codes(const safetensors *set) {
    for (const safe_tensor *t = set->tensors.items; t < set->tensors.items + set->tensors.count; t++)
        if (strncmp(t->dtype, "F8", 2) != 0 && (t->packing || layout_of(set, t)))
            return true;
    return false;
}

bool packed_is_empty_bias(const safetensors *set, const safe_tensor *t) {
    const safe_tensor *weight = t->packing ? NULL : find_sibling(set, t, ".bias", ".weight");
    return weight && weight->packing && is_all_zero(t);
}
