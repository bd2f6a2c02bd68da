#include "model/folded.h"

#include <string.h>

#include "base/util.h"
#include "model/scales.h"
#include "model/words.h"

static const char known_keys[] = "version tied_output block_size transform axis sign_mode sign_widths "
                                 "sign_values weight_names inverse_weight_names gdn_v_grouped";
static const char embedding_name[] = "token_embd.weight";
/* The format allows these. A backend rotates the input of any matmul, FFN or expert. */
static const char foldable[] =
    "attn_q.weight attn_k.weight attn_v.weight attn_qkv.weight attn_gate.weight attn_output.weight "
    "ssm_out.weight ffn_gate.weight ffn_up.weight ffn_down.weight ffn_gate_exps.weight ffn_up_exps.weight "
    "ffn_gate_up_exps.weight ffn_down_exps.weight ffn_gate_shexp.weight ffn_up_shexp.weight "
    "ffn_down_shexp.weight output.weight";

typedef struct reader {
    const metadata *meta;
    const tensor_specs *specs;
    arena *mem;
    int block;
    bool tied_output, grouped;
    const meta_entry *widths; /* NULL if every sign is 1 */
    float *signs;             /* for each of those widths in turn */
    const hadamard **out;
} reader;

static bool bad_key(const char *name, const char *wanted, error *err) {
    return fail(err, "the key " FOLDED_PREFIX "%s must be %s; use another build of the model", name, wanted);
}

static bool says(const metadata *meta, const char *key, const char *value) {
    const char *given = meta_get_string(meta, key);
    return given && strcmp(given, value) == 0;
}

static bool read_flag(const metadata *meta, const char *key, bool *out, error *err) {
    return !meta_find(meta, key) || meta_get_bool(meta, key, out) ||
           bad_key(key + strlen(FOLDED_PREFIX), "true or false", err);
}

static bool read_settings(reader *r, error *err) {
    int64_t version = 0, block = 0;
    meta_get_int(r->meta, FOLDED_PREFIX "version", &version);
    meta_get_int(r->meta, FOLDED_PREFIX "block_size", &block);
    if (!read_flag(r->meta, FOLDED_PREFIX "tied_output", &r->tied_output, err) ||
        !read_flag(r->meta, FOLDED_PREFIX "gdn_v_grouped", &r->grouped, err))
        return false;
    if (version != 1 + r->tied_output)
        return bad_key("version", "2 with tied_output, and otherwise 1", err);
    if (block < HADAMARD_MIN_BLOCK || block > HADAMARD_MAX_BLOCK || block & (block - 1))
        return fail(err, "the key " FOLDED_PREFIX "block_size must be a power of two from %d to %d",
                    HADAMARD_MIN_BLOCK, HADAMARD_MAX_BLOCK);
    r->block = (int)block;
    if (!says(r->meta, FOLDED_PREFIX "transform", FOLDED_TRANSFORM))
        return bad_key("transform", FOLDED_TRANSFORM, err);
    return says(r->meta, FOLDED_PREFIX "axis", FOLDED_AXIS) || bad_key("axis", FOLDED_AXIS, err);
}

static bool read_signs(reader *r, error *err) {
    if (says(r->meta, FOLDED_PREFIX "sign_mode", "identity"))
        return true;
    if (!says(r->meta, FOLDED_PREFIX "sign_mode", "explicit"))
        return bad_key("sign_mode", "identity or explicit", err);
    const meta_entry *values = meta_find(r->meta, FOLDED_PREFIX "sign_values");
    r->widths = meta_find(r->meta, FOLDED_PREFIX "sign_widths");
    size_t total = 0, listed = 0;
    int64_t number;
    for (; r->widths && meta_int_at(r->widths, listed, &number) && number > 0 && number <= MODEL_MAX_WIDTH;
         listed++)
        total += (size_t)number;
    if (!listed || listed != r->widths->count || !values || values->count != total)
        return bad_key("sign_widths", "a list of lengths that add up to that of sign_values", err);
    r->signs = ARENA_NEW(r->mem, float, total);
    if (!r->signs)
        return fail_memory(err);
    for (size_t i = 0; i < total; i++) {
        if (!meta_int_at(values, i, &number) || (number != 1 && number != -1))
            return bad_key("sign_values", "a list of 1 and -1", err);
        r->signs[i] = (float)number;
    }
    return true;
}

/* NULL unless the width is listed exactly once. */
static const float *signs_for(const reader *r, uint64_t columns) {
    const float *next = r->signs, *found = NULL;
    int64_t width;
    for (size_t i = 0; meta_int_at(r->widths, i, &width); i++, next += width) {
        if ((uint64_t)width != columns)
            continue;
        if (found)
            return NULL;
        found = next;
    }
    return found;
}

static const tensor_spec *find_spec(const tensor_specs *specs, const char *name) {
    for (size_t i = 0; i < specs->count; i++)
        if (strcmp(specs->items[i].name, name) == 0)
            return &specs->items[i];
    return NULL;
}

static const hadamard *rotation_of(const reader *r, const char *name) {
    const tensor_spec *spec = find_spec(r->specs, name);
    return spec ? r->out[spec - r->specs->items] : NULL;
}

static bool add_rotation(reader *r, const tensor_spec *spec, error *err) {
    size_t columns = spec->dims[0];
    if (columns % (size_t)r->block)
        return fail(err,
                    "the rows of tensor %s, of %zu values, are not a multiple of " FOLDED_PREFIX "block_size",
                    spec->name, columns);
    const float *signs = r->widths ? signs_for(r, columns) : NULL;
    if (r->widths && !signs)
        return fail(err, "the key " FOLDED_PREFIX "sign_widths must list %zu once, for tensor %s", columns,
                    spec->name);
    /* A rotation mixes the columns, so a converter has to leave them in the checkpoint's order. */
    bool reorders = r->grouped && spec->column_order.span;
    int32_t *order = reorders ? ARENA_NEW(r->mem, int32_t, columns) : NULL;
    hadamard *how = ARENA_NEW(r->mem, hadamard, 1);
    if (!how || (reorders && !order))
        return fail_memory(err);
    for (size_t i = 0; order && i < columns; i++)
        order[reordered(&spec->column_order, i)] = (int32_t)i;
    *how = (hadamard){r->block, signs, order};
    r->out[spec - r->specs->items] = how;
    return true;
}

static bool read_names(reader *r, const char *key, const char *allowed, folded_head head, error *err) {
    const meta_entry *names = meta_find_array(r->meta, key, META_STRING);
    if (!names)
        return (allowed == embedding_name && !meta_find(r->meta, key)) ||
               bad_key(key + strlen(FOLDED_PREFIX), "a list of tensors", err);
    for (size_t i = 0; i < names->count; i++) {
        const char *name = ((const meta_string *)names->values)[i].data;
        const tensor_spec *spec = find_spec(r->specs, name);
        if (!spec || r->out[spec - r->specs->items] || !has_word(allowed, name_within_layer(name)) ||
            (head == HEAD_TIED && strcmp(name, "output.weight") == 0))
            return fail(
                err, "the key %s names %.100s, which the model lacks, or twice, or which cannot be rotated",
                key, name);
        if (!add_rotation(r, spec, err))
            return false;
    }
    return true;
}

/* An FFN's gate and up matrices read one prepared input. */
static bool check_gates(const reader *r, error *err) {
    for (size_t i = 0; i < r->specs->count; i++) {
        const char *gate = r->specs->items[i].name, *module = strstr(gate, ".ffn_gate");
        if (!module || !has_word(foldable, module + 1))
            continue;
        char up[TENSOR_NAME_SIZE];
        snprintf(up, sizeof up, "%.*s.ffn_up%s", (int)(module - gate), gate, module + strlen(".ffn_gate"));
        if (find_spec(r->specs, up) && !r->out[i] != !rotation_of(r, up))
            return fail(err, "the key " FOLDED_PREFIX "weight_names must name both or neither of %s and %s",
                        gate, up);
    }
    return true;
}

static bool read_keys(reader *r, folded_head head, error *err) {
    bool present = false;
    for (size_t i = 0; i < r->meta->entries.count; i++) {
        const char *key = r->meta->entries.items[i].key;
        if (strncmp(key, FOLDED_PREFIX, strlen(FOLDED_PREFIX)) != 0)
            continue;
        if (!has_word(known_keys, key + strlen(FOLDED_PREFIX)))
            return fail(err, "the key %.100s is not supported; use another build of the model", key);
        present = true;
    }
    if (!present)
        return true;
    if (!read_settings(r, err) || !read_signs(r, err) ||
        !read_names(r, FOLDED_PREFIX "weight_names", foldable, head, err) ||
        !read_names(r, FOLDED_PREFIX "inverse_weight_names", embedding_name, head, err) ||
        !check_gates(r, err))
        return false;
    return head == HEAD_ELSEWHERE ||
           r->tied_output == (head == HEAD_TIED && rotation_of(r, embedding_name)) ||
           bad_key("tied_output", "true exactly if a rotated embedding is also the output matrix", err);
}

const hadamard **folded_read(const metadata *meta, const tensor_specs *specs, folded_head head, arena *mem,
                             error *err) {
    reader r = {meta, specs, mem, .out = ARENA_NEW(mem, const hadamard *, specs->count)};
    return (r.out || fail_memory(err)) && read_keys(&r, head, err) ? r.out : NULL;
}

bool folded_attach(model *m, const tensor_specs *specs, error *err) {
    folded_head head = m->end < m->shape.layers ? HEAD_ELSEWHERE : m->shape.tied ? HEAD_TIED : HEAD_OWN;
    const hadamard **rotations = folded_read(&m->file->meta, specs, head, &m->mem, err);
    for (size_t i = 0; rotations && i < specs->count; i++) {
        const tensor *t = rotations[i] ? gguf_find_tensor(m->file, specs->items[i].name) : NULL;
        if (t)
            m->file->tensors[t - m->file->tensors].hadamard = rotations[i];
    }
    return rotations != NULL;
}
