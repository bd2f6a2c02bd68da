#include "cli/convert_report.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/spelling.h"
#include "cli/calibration_options.h"
#include "cli/console.h"
#include "cli/listing.h"

static double bits_per_weight(const conversion *c, const conversion_output *out) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < c->src->tensors.count; i++)
        bytes += out->tensors[i].size;
    return 8.0 * (double)bytes / (double)source_parameter_count(c->src);
}

static json_t *output_json(const conversion *c, const conversion_output *out) {
    json_t *files = json_array(), *tensors = json_array();
    for (size_t i = 0; i < gguf_writer_part_count(out->writer); i++) {
        const char *path = gguf_writer_part_path(out->writer, i);
        json_array_append_new(files, json_text_of(path));
    }
    for (size_t i = 0; i < c->src->tensors.count; i++)
        json_array_append_new(tensors, tensor_json(&out->tensors[i]));
    return json_pack("{ss so sI sf so}", "quant", out->mix->name, "files", files, "bytes",
                     (json_int_t)gguf_writer_size(out->writer), "bits_per_weight", bits_per_weight(c, out),
                     "tensors", tensors);
}

static bool print_json(const conversion *c, const calibration_result *results,
                       const projector_file *projectors, bool dry_run, error *err) {
    json_t *outputs = json_array();
    for (size_t i = 0; i < c->outputs.count; i++) {
        json_t *output = output_json(c, &c->outputs.items[i]);
        if (results)
            json_object_set_new(output, "calibration", calibration_json(&results[i]));
        const projector_file *file = &projectors[i];
        if (file->path)
            json_object_set_new(output, "mmproj",
                                json_pack("{so ss sI}", "file", json_text_of(file->path), "type",
                                          type_name(file->type), "bytes", (json_int_t)file->bytes));
        json_array_append_new(outputs, output);
    }
    json_t *result = json_pack("{sb sI so}", "dry_run", dry_run, "parameters",
                               (json_int_t)source_parameter_count(c->src), "outputs", outputs);
    return console_print_json(result, err);
}

static void print_output(const conversion *c, const conversion_output *out, bool with_tensors) {
    for (size_t i = 0; with_tensors && i < c->src->tensors.count; i++)
        print_tensor(&out->tensors[i]);
    char size[16];
    uint64_t bytes = gguf_writer_size(out->writer);
    printf("%s: %s, %" PRIu64 " bytes (%s)", gguf_writer_part_path(out->writer, 0), out->mix->name, bytes,
           format_size(bytes, size));
    if (gguf_writer_part_count(out->writer) > 1)
        printf(" in %zu parts", gguf_writer_part_count(out->writer));
    printf(", %.2f bits a weight\n", bits_per_weight(c, out));
}

bool convert_report(const conversion *c, const calibration_result *results, const projector_file *projectors,
                    bool dry_run, bool as_json, error *err) {
    if (as_json)
        return print_json(c, results, projectors, dry_run, err);
    for (size_t i = 0; i < c->outputs.count; i++) {
        print_output(c, &c->outputs.items[i], dry_run);
        if (results)
            calibration_print(&results[i]);
        char size[16];
        const projector_file *file = &projectors[i];
        if (file->path && !file->repeated)
            printf("%s: the vision tower, %s, %" PRIu64 " bytes (%s)\n", file->path, type_name(file->type),
                   file->bytes, format_size(file->bytes, size));
    }
    return true;
}

bool convert_report_mlx(const source *src, const mlx_options *options, const char *folder,
                        const mlx_result *made, bool as_json, error *err) {
    affine_layout layout = options->layout;
    uint64_t parameters = source_parameter_count(src);
    double bits = 8.0 * (double)made->bytes / (double)parameters;
    if (as_json)
        return console_print_json(json_pack("{sb sI so si si sI sI sf}", "dry_run", options->dry_run,
                                            "parameters", (json_int_t)parameters, "folder",
                                            json_text_of(folder), "bits", layout.bits, "group_size",
                                            layout.group_size, "shards", (json_int_t)made->shards, "bytes",
                                            (json_int_t)made->bytes, "bits_per_weight", bits),
                                  err);
    char size[16];
    printf("%s: MLX, %d bits in groups of %d, %" PRIu64 " bytes (%s), %.2f bits a weight\n", folder,
           layout.bits, layout.group_size, made->bytes, format_size(made->bytes, size), bits);
    return true;
}
