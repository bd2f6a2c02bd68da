#include "convert/convert.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "convert/kept_codes.h"
#include "convert/packing.h"
#include "convert/walk.h"
#include "quant/quant.h"

enum {
    QUANTIZATION_VERSION = 2, /* of the block layouts */
};

static const imatrix *importance_of(const conversion *c) {
    return c->importance.entries.count ? &c->importance : NULL;
}

static bool inherit_imatrix_record(conversion *c, const char *path, error *err) {
    gguf *file = NULL;
    bool ok = !gguf_has_magic(path) ||
              ((file = gguf_open(path, err)) && text_record_inherit(&c->text_records, file, err));
    if (ok && !(file && (meta_find(&file->meta, TEXT_RECORDS_KEY) || text_record_is_embedded(&file->meta))))
        text_record_name(&c->text_records, NULL);
    gguf_close(file);
    return ok;
}

bool conversion_open(conversion *c, const source *src, const char *imatrix_path, error *err) {
    *c = (conversion){.src = src};
    if (imatrix_path && !(imatrix_read(&c->importance, imatrix_path, err) &&
                          plan_check_imatrix(src, &c->importance, imatrix_path, err)))
        return false;
    return (!src->file || text_record_inherit(&c->text_records, src->file, err)) &&
           (!imatrix_path || inherit_imatrix_record(c, imatrix_path, err)) &&
           (!c->text_records.failed || fail_memory(err)) &&
           provenance_open(&c->inputs, src, imatrix_path, err);
}

void conversion_close(conversion *c) {
    for (size_t i = 0; i < c->outputs.count; i++)
        gguf_writer_free(c->outputs.items[i].writer);
    free(c->outputs.items);
    imatrix_free(&c->importance);
    provenance_close(&c->inputs);
    meta_free(&c->text_records);
    arena_free(&c->mem);
    *c = (conversion){0};
}

static uint32_t file_type_of(const source *src, const conversion_output *out) {
    if (!mix_keeps_codes(out->mix))
        return out->mix->file_type;
    int64_t given = out->mix->file_type;
    for (size_t i = 0; src->file && i < src->tensors.count; i++)
        if (kept_type(&src->tensors.items[i]) == out->tensors[i].type &&
            meta_get_int(&src->meta, "general.file_type", &given))
            break;
    return kept_file_type(src, out->tensors, (uint32_t)given);
}

static void describe_output(const conversion *c, const recipe *r, const conversion_output *out,
                            metadata *meta) {
    static const char *const about_encoding[] = {"quantize.imatrix.", "ingot.imatrix.", "ingot.calibration.",
                                                 TEXT_RECORDS_KEY};
    const metadata *given = &c->src->meta;
    for (const meta_entry *e = given->entries.items; e < given->entries.items + given->entries.count; e++) {
        bool outdated = false;
        for (size_t i = 0; i < COUNT_OF(about_encoding); i++)
            outdated |= strncmp(e->key, about_encoding[i], strlen(about_encoding[i])) == 0;
        if (!outdated)
            meta_set(meta, e);
    }
    meta_set_u32(meta, "general.file_type", file_type_of(c->src, out));
    meta_set_u32(meta, "general.quantization_version", QUANTIZATION_VERSION);
    if (importance_of(c)) {
        meta_set_u32(meta, "quantize.imatrix.entries_count", (uint32_t)c->importance.entries.count);
        meta_set_u32(meta, "quantize.imatrix.chunks_count", c->importance.chunk_count);
    }
    text_record_name_all(meta, &c->text_records);
    /* The id of this file's own record is known only once its tensors are. */
    if (r->calibration)
        text_record_name(meta, &(digest){0});
    if (r->notes)
        meta_set_all(meta, r->notes);
    buffer words = {0};
    recipe_describe(r, &words);
    meta_set_string(meta, "ingot.recipe", buffer_text(&words));
    meta->failed |= words.failed;
    buffer_free(&words);
    provenance_to_metadata(&c->inputs, meta);
}

static bool needs_factors(const source *src, const conversion_output *out, size_t index) {
    tensor_type type = out->tensors[index].type;
    return type_has_factor(type) && kept_fits(&src->tensors.items[index], type);
}

/* The index of the `.scale` tensor that goes with a weight, which is added if the output lacks it. SIZE_MAX
 * if memory runs out. */
static size_t place_factors(conversion_output *out, const tensor *weight, arena *mem) {
    const char *name =
        arena_printf(mem, "%.*s.scale", (int)(strlen(weight->name) - strlen(".weight")), weight->name);
    if (!name)
        return SIZE_MAX;
    for (size_t i = 0; i < out->count; i++)
        if (strcmp(out->tensors[i].name, name) == 0)
            return i;
    out->tensors[out->count] =
        (tensor){name, TYPE_F32, 1, {weight->dims[2], 1, 1, 1}, .size = weight->dims[2] * sizeof(float)};
    return out->count++;
}

bool conversion_add(conversion *c, const recipe *r, const char *path, gguf_split split, error *err) {
    size_t count = c->src->tensors.count;
    conversion_output out = {
        .mix = r->mix, .tensors = ARENA_NEW(&c->mem, tensor, (2 * count)), .count = count};
    if (!out.tensors || !array_reserve(&c->outputs, c->outputs.count + 1))
        return fail_memory(err);
    if (!plan_tensors(c->src, r, importance_of(c), out.tensors, err))
        return false;
    for (size_t i = 0; i < count; i++)
        if (needs_factors(c->src, &out, i) && place_factors(&out, &out.tensors[i], &c->mem) == SIZE_MAX)
            return fail_memory(err);
    metadata meta = {0};
    describe_output(c, r, &out, &meta);
    out.writer = gguf_writer_plan(path, &meta, out.tensors, out.count, split, err);
    meta_free(&meta);
    if (!out.writer)
        return false;
    c->outputs.items[c->outputs.count++] = out;
    for (size_t i = 0; i < gguf_writer_part_count(out.writer); i++)
        if (provenance_reads(&c->inputs, gguf_writer_part_path(out.writer, i)))
            return fail(err, "%s: is one of the inputs; choose another name for the output",
                        gguf_writer_part_path(out.writer, i));
    return true;
}

void conversion_drop_last(conversion *c) {
    gguf_writer_free(c->outputs.items[--c->outputs.count].writer);
}

typedef struct encoder_space {
    buffer bytes, importance, decoded;
    read_scratch scratch;
} encoder_space;

typedef struct encoder {
    const conversion *c;
    const bool *supplied;  /* [output][tensor]: those that a tensor_source gave */
    encoder_space *spaces; /* one for each thread */
} encoder;

/* Scales are halves, so a huge value can turn into infinity in any type but f32. */
static bool check_range(const source_tensor *t, tensor_type type, const void *bytes, size_t count,
                        buffer *space, error *err) {
    float *decoded = scratch_take(space, count, sizeof *decoded, err);
    if (!decoded)
        return false;
    quant_decode(type, bytes, decoded, count);
    if (quant_all_finite(decoded, count))
        return true;
    fail(err, "holds values too large for %s; give it bf16 or f32 with --tensor-type", type_name(type));
    return source_blame(t, err);
}

/* The chunk's bytes in a type, or NULL. */
static const void *encode_chunk(const conversion *c, const row_chunk *chunk, tensor_type type,
                                encoder_space *space, error *err) {
    const source_tensor *t = &c->src->tensors.items[chunk->tensor];
    size_t columns = t->info.dims[0], row_bytes = type_row_bytes(type, columns);
    void *bytes = scratch_take(&space->bytes, chunk->count, row_bytes, err);
    float *importance = scratch_take(&space->importance, columns, sizeof *importance, err);
    if (!bytes || !importance)
        return NULL;
    if (type == t->info.type && source_is_verbatim(t))
        return tensor_read(&t->info, chunk->first * row_bytes, bytes, chunk->count * row_bytes, err) ? bytes
                                                                                                     : NULL;
    if (kept_fits(t, type))
        return kept_read_rows(t, type, chunk->first, chunk->count, bytes, &space->scratch, err) &&
                       check_range(t, type, bytes, chunk->count * columns, &space->decoded, err)
                   ? bytes
                   : NULL;
    const imatrix_entry *entry = plan_importance(importance_of(c), &t->info);
    if (entry)
        imatrix_means(entry, chunk->first / t->info.dims[1] * columns, columns, importance);
    quant_encode(type, chunk->values, bytes, chunk->count, columns, entry ? importance : NULL);
    if (chunk->exceeds_half && !check_range(t, type, bytes, chunk->count * columns, &space->decoded, err))
        return NULL;
    return bytes;
}

static tensor_type type_in(const conversion_output *out, const row_chunk *chunk) {
    return out->tensors[chunk->tensor].type;
}

static bool was_supplied(const encoder *e, const conversion_output *out, const row_chunk *chunk) {
    return e->supplied[(size_t)(out - e->c->outputs.items) * e->c->src->tensors.count + chunk->tensor];
}

/* Outputs that give the tensor the same type share one encoding. */
static bool write_chunk(void *context, const row_chunk *chunk, int worker, error *err) {
    const encoder *e = context;
    const conversion_output *begin = e->c->outputs.items, *end = begin + e->c->outputs.count;
    bool written[TYPE_LIMIT] = {0};
    for (const conversion_output *first = begin; first < end; first++) {
        tensor_type type = type_in(first, chunk);
        if (written[type] || was_supplied(e, first, chunk))
            continue;
        written[type] = true;
        size_t row_bytes = type_row_bytes(type, first->tensors[chunk->tensor].dims[0]);
        const void *bytes = encode_chunk(e->c, chunk, type, &e->spaces[worker], err);
        if (!bytes)
            return false;
        for (const conversion_output *out = first; out < end; out++)
            if (type_in(out, chunk) == type && !was_supplied(e, out, chunk) &&
                !gguf_writer_put(out->writer, chunk->tensor, chunk->first * row_bytes, bytes,
                                 chunk->count * row_bytes, err))
                return false;
    }
    return true;
}

static bool write_tensors(conversion *c, const bool *supplied, pool *workers, error *err) {
    encoder e = {c, supplied, calloc((size_t)pool_size(workers), sizeof *e.spaces)};
    if (!e.spaces)
        return fail_memory(err);
    bool ok = walk_source(c->src, &c->inputs, workers, write_chunk, &e, err);
    for (int i = 0; i < pool_size(workers); i++) {
        buffer_free(&e.spaces[i].bytes);
        buffer_free(&e.spaces[i].importance);
        buffer_free(&e.spaces[i].decoded);
        read_scratch_free(&e.spaces[i].scratch);
    }
    free(e.spaces);
    return ok;
}

/* A family may have a `.scale` of its own for each expert, as Gemma 4 does. The file then holds the product.
 */
static bool write_factors(conversion *c, conversion_output *out, size_t index, error *err) {
    const source_tensor *sources = c->src->tensors.items;
    size_t count = out->tensors[index].dims[2], place = place_factors(out, &out->tensors[index], &c->mem);
    float *factors = ARENA_NEW(&c->mem, float, count);
    if (!factors || place == SIZE_MAX)
        return fail_memory(err);
    for (size_t i = 0; i < count; i++)
        factors[i] = 1;
    read_scratch scratch = {0};
    bool ok =
        place >= c->src->tensors.count || source_read_rows(&sources[place], 0, 1, factors, &scratch, err);
    read_scratch_free(&scratch);
    return ok && kept_apply_factors(&sources[index], factors, err) &&
           gguf_writer_put(out->writer, place, 0, factors, count * sizeof *factors, err);
}

static bool write_all_factors(conversion *c, error *err) {
    for (conversion_output *out = c->outputs.items; out < c->outputs.items + c->outputs.count; out++)
        for (size_t i = 0; i < c->src->tensors.count; i++)
            if (needs_factors(c->src, out, i) && !write_factors(c, out, i, err))
                return false;
    return true;
}

static bool commit_outputs(conversion *c, error *err) {
    metadata hashes = {0};
    provenance_to_metadata(&c->inputs, &hashes);
    bool ok = true;
    for (size_t i = 0; ok && i < c->outputs.count; i++) {
        gguf_writer_amend(c->outputs.items[i].writer, &hashes);
        ok = gguf_writer_commit(c->outputs.items[i].writer, err);
    }
    meta_free(&hashes);
    return ok;
}

/* Keeps the text's record under a hash of the tensors that were fitted to it, and names that in the output.
 */
static bool record_text(const conversion *c, conversion_output *out, const window_list *text,
                        const digest *id, error *err) {
    metadata ids = {0};
    text_record_save(id, text);
    text_record_name_all(&ids, &c->text_records);
    text_record_name(&ids, id);
    gguf_writer_amend(out->writer, &ids);
    bool ok = !ids.failed || fail_memory(err);
    meta_free(&ids);
    return ok;
}

static bool write_supplied(conversion *c, size_t output, const tensor_source *given, bool *supplied,
                           error *err) {
    conversion_output *out = &c->outputs.items[output];
    sha256 hash = {0};
    size_t count = 0;
    encoded_tensor next;
    bool ok;
    while ((ok = given->next(given->context, output, &next, err)) && next.data) {
        size_t size = out->tensors[next.index].size;
        sha256_add(&hash, next.data, size);
        supplied[next.index] = true;
        count++;
        if (!(ok = gguf_writer_put(out->writer, next.index, 0, next.data, size, err)))
            break;
    }
    digest id;
    /* With no tensor, as in an f16 file, the text has left no trace. */
    return sha256_finish(&hash, &id, ok ? err : NULL) && ok &&
           record_text(c, out, count ? given->text : &(window_list){0}, &id, err);
}

bool conversion_run_from(conversion *c, const tensor_source *given, int threads, error *err) {
    size_t count = c->src->tensors.count;
    bool *supplied = ARENA_NEW(&c->mem, bool, (c->outputs.count * count));
    bool ok = supplied || fail_memory(err);
    for (size_t i = 0; ok && i < c->outputs.count; i++)
        ok = gguf_writer_start(c->outputs.items[i].writer, err);
    for (size_t i = 0; ok && given && i < c->outputs.count; i++)
        ok = write_supplied(c, i, given, supplied + i * count, err);
    pool *workers = ok ? pool_create(threads, err) : NULL;
    ok = workers && write_tensors(c, supplied, workers, err);
    pool_destroy(workers);
    return ok && write_all_factors(c, err) && commit_outputs(c, err);
}

bool conversion_run(conversion *c, int threads, error *err) {
    return conversion_run_from(c, NULL, threads, err);
}
