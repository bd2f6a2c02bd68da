#include "convert/projector.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "quant/quant.h"

/* *out stays NULL if there is no such file. */
static bool read_settings(json_t **out, const char *folder, const char *name, arena *mem, error *err) {
    const char *path = arena_printf(mem, "%s/%s", folder, name);
    if (!path || !file_exists(path))
        return path || fail_memory(err);
    *out = json_read_object(path, err);
    return *out != NULL;
}

static bool read_shape(projector *p, const char *folder, error *err) {
    json_t *whole = NULL, *images = NULL;
    bool ok = read_settings(&whole, folder, "processor_config.json", &p->mem, err) &&
              read_settings(&images, folder, "preprocessor_config.json", &p->mem, err);
    const json_t *nested = json_member(whole, "image_processor");
    ok = ok && (vision_shape_from_config(&p->shape, p->config, nested ? nested : images, err) ||
                fail_in(err, "%s", folder));
    json_decref(whole);
    json_decref(images);
    return ok;
}

static bool bind_tensor(projector *p, const safe_tensor *stored, const char *name, error *err) {
    bool known = false;
    for (size_t i = 0; i < p->specs.count; i++) {
        const vision_tensor *spec = &p->specs.items[i];
        if (strcmp(spec->source, name) != 0)
            continue;
        known = true;
        if (!stored_matrix_bind(&p->values[i], stored, false, err))
            return false;
        if (p->values[i].columns != spec->source_columns ||
            p->values[i].rows * spec->source_columns !=
                spec->dims[0] * spec->dims[1] * spec->dims[2] * spec->dims[3] * spec->frames)
            return fail(err, "%s: the shape of tensor %s does not fit vision_config in config.json",
                        stored->file->path, stored->name);
    }
    return known || checkpoint_is_scale(name) ||
           fail(err, "%s: tensor %.200s has no place in the vision tower; this variant is not supported",
                stored->file->path, stored->name);
}

bool projector_open(projector *p, const char *folder, const safetensors *weights, error *err) {
    *p = (projector){0};
    if (!read_settings(&p->config, folder, "config.json", &p->mem, err))
        return false;
    p->present = vision_in_checkpoint(p->config, weights);
    if (!p->present)
        return true;
    if (!read_shape(p, folder, err) || !vision_list_tensors(&p->shape, &p->specs, err))
        return false;
    p->values = ARENA_NEW(&p->mem, stored_matrix, p->specs.count);
    if (!p->values)
        return fail_memory(err);
    for (size_t i = 0; i < weights->tensors.count; i++) {
        const safe_tensor *stored = &weights->tensors.items[i];
        const char *name = vision_source_name(&p->shape, stored->name);
        if (name && !bind_tensor(p, stored, name, err))
            return false;
    }
    for (size_t i = 0; i < p->specs.count; i++)
        if (!p->values[i].values)
            return fail(err, "%s: the vision tower's tensor %s is missing; download the model again", folder,
                        p->specs.items[i].source);
    return true;
}

void projector_close(projector *p) {
    json_decref(p->config);
    free(p->specs.items);
    arena_free(&p->mem);
    *p = (projector){0};
}

tensor_type projector_type_for(const mix *m) {
    return type_is_quantized(m->base) ? TYPE_F16 : m->base;
}

static bool plan_tensors(const projector *p, tensor_type type, tensor *out, error *err) {
    for (size_t i = 0; i < p->specs.count; i++) {
        const vision_tensor *spec = &p->specs.items[i];
        bool fits = spec->dims[0] % type_layout_of(type)->block_values == 0;
        out[i] = (tensor){.name = spec->name,
                          .type = !spec->is_matrix ? TYPE_F32
                                  : fits           ? type
                                                   : TYPE_F16,
                          .dim_count = spec->dim_count};
        memcpy(out[i].dims, spec->dims, sizeof spec->dims);
        if (!tensor_set_size(&out[i], err))
            return false;
    }
    return true;
}

static gguf_writer *plan_file(const projector *p, const provenance *inputs, tensor_type type,
                              const char *path, const tensor *tensors, error *err) {
    const char *name = meta_get_string(&inputs->src->meta, "general.name");
    const mix *named = mix_find(type_name(type), err);
    if (!named)
        return NULL;
    metadata meta = {0};
    vision_shape_to_metadata(&p->shape, &meta);
    meta_set_string(&meta, "general.name", name ? name : "");
    meta_set_u32(&meta, "general.file_type", named->file_type);
    provenance_to_metadata(inputs, &meta);
    gguf_writer *writer = !meta.failed || fail_memory(err)
                              ? gguf_writer_plan(path, &meta, tensors, p->specs.count, (gguf_split){0}, err)
                              : NULL;
    meta_free(&meta);
    return writer;
}

static bool swap_axes(struct axis_swap swap, float *values, size_t count, error *err) {
    const size_t size = swap.outer * swap.inner * swap.run;
    float *copy = malloc(size * sizeof *copy);
    if (!copy)
        return fail_memory(err);
    for (float *part = values; part < values + count; part += size) {
        memcpy(copy, part, size * sizeof *copy);
        for (size_t i = 0; i < swap.outer * swap.inner; i++)
            memcpy(part + (i % swap.inner * swap.outer + i / swap.inner) * swap.run, copy + i * swap.run,
                   swap.run * sizeof *copy);
    }
    free(copy);
    return true;
}

/* From the source's values to the file's `count`, in place. */
static bool adapt_values(const vision_tensor *spec, float *values, size_t count, error *err) {
    const size_t plane = spec->dims[0] * spec->dims[1];
    for (size_t i = 0; i < count / plane; i++)
        memmove(values + i * plane, values + (i * spec->frames + spec->frame) * plane,
                plane * sizeof *values);
    for (size_t i = 0; spec->plus_one && i < count; i++)
        values[i] += 1;
    if (spec->is_bound && isinf(*values))
        *values = copysignf(FLT_MAX, *values);
    return !spec->swap.outer || swap_axes(spec->swap, values, count, err);
}

/* A tower's largest tensor has some 25 million values, so each is held whole. */
static bool write_tensor(const projector *p, size_t index, const tensor *t, const gguf_writer *writer,
                         read_scratch *scratch, error *err) {
    const vision_tensor *spec = &p->specs.items[index];
    const stored_matrix *stored = &p->values[index];
    size_t rows = tensor_rows(t), columns = t->dims[0];
    float *values = scratch_take(&scratch->left, stored->rows * stored->columns, sizeof *values, err);
    void *encoded = values ? scratch_take(&scratch->right, t->size, 1, err) : NULL;
    if (!encoded || !stored_matrix_read(stored, 0, stored->rows, values, scratch, err))
        return false;
    if (!adapt_values(spec, values, rows * columns, err))
        return false;
    bool finite = quant_all_finite(values, rows * columns);
    if (finite) {
        quant_encode(t->type, values, encoded, rows, columns, NULL);
        quant_decode(t->type, encoded, values, rows * columns);
    }
    if (!finite || !quant_all_finite(values, rows * columns))
        return fail(err, "%s: tensor %s has values that %s", stored->values->file->path, stored->values->name,
                    finite ? "are too large for its type; use --mmproj-type bf16" : "are not finite");
    return gguf_writer_put(writer, index, 0, encoded, t->size, err);
}

static bool write_tensors(const projector *p, const tensor *tensors, gguf_writer *writer, error *err) {
    read_scratch scratch = {0};
    progress job = {.label = "converting the vision tower", .unit = "tensors", .total = p->specs.count};
    bool ok = gguf_writer_start(writer, err);
    for (size_t i = 0; ok && i < p->specs.count; i++)
        ok = progress_set(&job, i, err) && write_tensor(p, i, &tensors[i], writer, &scratch, err);
    progress_end(&job);
    read_scratch_free(&scratch);
    return ok && gguf_writer_commit(writer, err);
}

bool projector_write(const projector *p, provenance *inputs, tensor_type type, const char *path, bool dry_run,
                     uint64_t *size, error *err) {
    for (size_t i = 0; !dry_run && i < inputs->inputs.count; i++)
        if (!provenance_advance(inputs, i, 1, err))
            return false;
    tensor *tensors = calloc(p->specs.count, sizeof *tensors);
    gguf_writer *writer = (tensors || fail_memory(err)) && plan_tensors(p, type, tensors, err)
                              ? plan_file(p, inputs, type, path, tensors, err)
                              : NULL;
    *size = writer ? gguf_writer_size(writer) : 0;
    bool ok = writer && (dry_run || write_tensors(p, tensors, writer, err));
    gguf_writer_free(writer);
    free(tensors);
    return ok;
}
