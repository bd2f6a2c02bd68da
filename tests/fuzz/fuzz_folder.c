/* A Hugging Face folder, converted and run. The input is an object of files. In it, a safetensors file is an
 * object of [DTYPE, SIZE...] by name, or true for the tensors that config.json calls for. "adapter" is a
 * folder, and "quant" names the quant. Input that is not JSON is one safetensors file. */
#include "fuzz.h"

#include <stdio.h>

#include "convert/convert.h"
#include "convert/packed_layouts.h"
#include "convert/projector.h"
#include "convert/summary.h"

enum {
    MOST_BYTES = 1 << 22,
};

static void describe_tensor(json_t *tensors, const tensor_spec *spec) {
    const char *name = spec->sources[0];
    for (int expert = 0; name && expert < (int)spec->dims[2]; expert++) {
        int mark = (int)strcspn(name, "#");
        const char *key =
            name[mark] ? arena_printf(&input_memory, "%.*s%d%s", mark, name, expert, name + mark + 1) : name;
        int rows = (int)spec->dims[!spec->transposed], columns = (int)spec->dims[spec->transposed];
        json_object_set_new(tensors, key,
                            spec->dim_count == 1 ? json_pack("[si]", "BF16", columns)
                                                 : json_pack("[sii]", "BF16", rows, columns));
    }
}

static json_t *tensors_called_for(const json_t *config, const char *folder) {
    json_t *tensors = json_object();
    model_shape shape;
    tensor_specs specs = {0};
    if (json_is_object(config) && shape_from_config(&shape, config, "", NULL) &&
        shape_read_modules(&shape, folder, NULL) && shape_list_tensors(&shape, &input_memory, &specs, NULL) &&
        specs_are_tiny(&specs))
        for (size_t i = 0; i < specs.count; i++)
            describe_tensor(tensors, &specs.items[i]);
    free(specs.items);
    return tensors;
}

static void write_weights(const char *name, json_t *tensors) {
    json_t *header = json_object(), *entry;
    const char *key;
    json_int_t end = 0;
    json_object_foreach (tensors, key, entry) {
        const char *dtype = json_string_value(json_array_get(entry, 0));
        double bytes = !dtype ? 0 : strstr(dtype, "32") ? 4 : strstr(dtype, "16") ? 2 : 1;
        json_t *shape = json_array();
        for (size_t i = 1; i < json_array_size(entry); i++) {
            json_array_append(shape, json_array_get(entry, i));
            bytes *= (double)json_integer_value(json_array_get(entry, i));
        }
        json_int_t begin = end;
        end += bytes > 0 && bytes + (double)end < MOST_BYTES ? (json_int_t)bytes : 0;
        json_object_set_new(
            header, key,
            json_pack("{s:s?, s:o, s:[II]}", "dtype", dtype, "shape", shape, "data_offsets", begin, end));
    }
    buffer file = {0};
    buffer_append(&file, &end, sizeof end);
    json_write(&file, header, 0);
    check(!file.failed);
    memcpy(file.data, &(uint64_t){file.size - sizeof end}, sizeof end);
    memset(buffer_extend(&file, (size_t)end), 0x3c, (size_t)end);
    scratch_file(name, file.data, file.size);
    buffer_free(&file);
    json_decref(header);
}

static const char *write_folder(json_t *files) {
    const char *folder = scratch_folder(files), *name;
    json_t *value;
    json_object_foreach (files, name, value) {
        if (!file_has_ending(name, ".safetensors") || strstr(name, "..") || strlen(name) > 64)
            continue;
        json_t *tensors = json_is_true(value) ? tensors_called_for(json_member(files, "config.json"), folder)
                                              : json_incref(value);
        if (json_is_true(value))
            json_object_update(tensors, json_member(files, "more_tensors"));
        write_weights(name, tensors);
        json_decref(tensors);
    }
    return folder;
}

static void convert_and_run(const source *src, const char *quant) {
    const char *path = scratch_path("out.gguf");
    recipe plain = {.mix = mix_find(quant ? quant : "q8_0", NULL)};
    conversion c;
    projector tower = {0};
    uint64_t size;
    bool ok = explained(conversion_open(&c, src, NULL, &failure)) && plain.mix &&
              explained(conversion_add(&c, &plain, path, (gguf_split){0}, &failure) &&
                        conversion_run(&c, 1, &failure));
    if (ok && explained(projector_open(&tower, src->origin.path, &src->checkpoint, &failure)) &&
        tower.present)
        explained(projector_write(&tower, &c.inputs, TYPE_F16, scratch_path("mmproj.gguf"), false, &size,
                                  &failure));
    projector_close(&tower);
    conversion_close(&c);
    if (!ok)
        return;
    model *m = model_open(path, &failure);
    check(m); /* what we convert, we can open */
    model_exercise(m);
    model_close(m);
}

static void try_weights(const char *path) {
    safetensors set;
    bool ok = explained(safetensors_open_file(&set, path, &failure)) &&
              explained(packed_assemble(&set, NULL, &failure));
    read_scratch scratch = {0};
    for (size_t i = 0; ok && i < set.tensors.count; i++) {
        stored_matrix matrix;
        if (explained(stored_matrix_bind(&matrix, &set.tensors.items[i], i % 2, &failure)) && matrix.rows &&
            matrix.columns)
            explained(stored_matrix_read(&matrix, 0, matrix.rows,
                                         ARENA_NEW(&input_memory, float, matrix.rows *matrix.columns),
                                         &scratch, &failure));
    }
    read_scratch_free(&scratch);
    safetensors_close(&set);
}

void fuzz_folder(const uint8_t *data, size_t size, json_t *json) {
    if (!json) {
        try_weights(scratch_file("model.safetensors", data, size));
        return;
    }
    model_source origin = {.kind = SOURCE_FOLDER, .path = write_folder(json)};
    summary facts;
    if (explained(summary_open(&facts, &origin, &failure)))
        summary_cache_bytes(&facts, facts.context, CACHE_F16);
    summary_close(&facts);
    const char *adapter = scratch_path("adapter");
    source *src = source_open(&origin, file_exists(adapter) ? adapter : NULL, &failure);
    if (explained(src))
        convert_and_run(src, json_member_string(json, "quant"));
    source_close(src);
}
