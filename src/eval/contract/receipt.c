#include "eval/contract/receipt.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/devices.h"
#include "base/cpu.h"
#include "base/system.h"
#include "base/util.h"

json_t *receipt_describe_build(error *err) {
    char path[PATH_MAX];
    digest hash;
    if (!system_program_path(path, sizeof path)) {
        fail(err, "cannot find this program's own file, whose hash identifies the build");
        return NULL;
    }
    if (!sha256_file(path, &hash, err))
        return NULL;
    return json_made(json_pack("{ss so}", "version", INGOT_VERSION, "sha256", json_digest(&hash)), err);
}

json_t *receipt_describe_hardware(const backend_options *options, error *err) {
    char cpu[64];
    cpu_name(cpu);
    gpu_device found;
    error no_card;
    json_t *gpu = device_allows_gpu(options) && gpu_open(&found, options->device, &no_card)
                      ? json_pack("{so sI si sb}", "name", json_text_of(found.card.name), "memory",
                                  (json_int_t)found.card.total_bytes, "layers", options->gpu_layers, "exact",
                                  options->exact)
                      : json_null();
    return json_made(
        content_hash_add(json_pack(
            "{so ss si so ss si}", "cpu", json_text_of(cpu), "isa", isa_name(isa_active()), "threads",
            options->threads ? options->threads : system_thread_count(), "gpu", gpu, "kv_type",
            type_name(cache_tensor_type(options->cache)), "batch_size", options->max_rows)),
        err);
}

/* The parts of a split file are hashed end to end. */
static bool hash_artifact(const gguf *file, digest *out, uint64_t *bytes, error *err) {
    sha256 hash = {0};
    bool ok = true;
    *bytes = 0;
    for (const mapped_file *part = file->parts; part < file->parts + file->part_count; part++) {
        ok = ok && sha256_add_file(&hash, part, part->size, NULL, err);
        *bytes += part->size;
    }
    return sha256_finish(&hash, out, ok ? err : NULL) && ok;
}

/* `name` in the folder that `path` is in. */
static const char *beside(const char *path, const char *name, char out[PATH_MAX]) {
    snprintf(out, PATH_MAX, "%.*s%s", name[0] == '/' ? 0 : (int)(file_base_name(path) - path), path, name);
    return out;
}

/* A file beside its receipt goes by its name alone, so that the folder can be moved. Only the folder is
 * resolved: the parts of a split file are found by name, and may be links. */
json_t *receipt_describe_artifact(const gguf *file, const char *receipt_path, error *err) {
    char here[PATH_MAX], folder[PATH_MAX], receipt_folder[PATH_MAX];
    digest hash;
    uint64_t bytes;
    if (!realpath(beside(file->path, ".", here), folder) ||
        !realpath(beside(receipt_path, ".", here), receipt_folder)) {
        fail_errno(err, "%s: cannot open", here);
        return NULL;
    }
    if (!hash_artifact(file, &hash, &bytes, err))
        return NULL;
    buffer path = {0};
    if (strcmp(folder, receipt_folder) != 0)
        buffer_printf(&path, "%s/", folder);
    buffer_puts(&path, file_base_name(file->path));
    json_t *artifact = json_pack("{so sI so}", "path", path.failed ? NULL : json_text_of(path.data), "bytes",
                                 (json_int_t)bytes, "sha256", json_digest(&hash));
    buffer_free(&path);
    return json_made(artifact, err);
}

/* Every file has tensor types, whoever made it; the rest is what a file of ours says of itself. */
json_t *receipt_describe_recipe(const gguf *file, error *err) {
    sha256 layout = {0};
    json_t *types = json_object();
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++) {
        const char *type = type_name(t->type);
        sha256_add(&layout, t->name, strlen(t->name) + 1);
        sha256_add(&layout, type, strlen(type) + 1);
        json_object_set_new(types, type, json_integer(json_integer_value(json_object_get(types, type)) + 1));
    }
    digest hash;
    const char *options = meta_get_string(&file->meta, "ingot.recipe");
    bool ok = sha256_finish(&layout, &hash, NULL);
    json_t *recipe = json_pack("{so so so so so}", "options", json_text_of(options), "inputs",
                               json_string_list(&file->meta, "ingot.source.sha256"), "imatrix",
                               json_string_list(&file->meta, "ingot.imatrix.sha256"), "types", types,
                               "layout", ok ? json_digest(&hash) : NULL);
    if (meta_find(&file->meta, "ingot.lora.sha256"))
        json_put(&recipe, "lora", json_string_list(&file->meta, "ingot.lora.sha256"));
    return json_made(content_hash_add(recipe), err);
}

json_t *receipt_read(const char *path, error *err) {
    if (gguf_has_magic(path)) {
        fail_as(err, ERROR_USAGE,
                "%s: is a model; give the receipt that `ingot eval --contract` writes for it", path);
        return NULL;
    }
    json_t *receipt = json_read_object(path, err);
    const char *format = json_member_string(receipt, "format");
    bool is_receipt = format && strcmp(format, RECEIPT_FORMAT) == 0;
    if (!receipt || (is_receipt && json_integer_value(json_member(receipt, "version")) == RECEIPT_VERSION))
        return receipt;
    fail(err, "%s: is not a receipt%s; make one with `ingot eval --contract`", file_label(path),
         is_receipt ? " of the version that this ingot reads" : "");
    json_decref(receipt);
    return NULL;
}

static bool check_file(const json_t *receipt, const char *member, const char *receipt_path, error *err) {
    const json_t *artifact = json_member(receipt, member);
    const char *name = json_member_string(artifact, "path");
    if (!name)
        return fail(err, "the receipt names no file");
    char path[PATH_MAX], hex[DIGEST_HEX_SIZE];
    digest hash;
    uint64_t bytes;
    gguf *file = gguf_open(beside(receipt_path, name, path), err);
    bool ok = file && hash_artifact(file, &hash, &bytes, err);
    gguf_close(file);
    if (ok && (strcmp(digest_hex(&hash, hex), receipt_identity(receipt, member)) != 0 ||
               (json_int_t)bytes != json_integer_value(json_member(artifact, "bytes"))))
        return fail(err, "%s has changed since it was measured; evaluate it again", path);
    return ok;
}

bool receipt_check_artifact(const json_t *receipt, const char *receipt_path, error *err) {
    return check_file(receipt, "artifact", receipt_path, err) &&
           (!json_member(receipt, "mmproj") || check_file(receipt, "mmproj", receipt_path, err));
}

bool receipt_is_of_another(const json_t *receipt, const char *receipt_path, const char *gguf_path) {
    char path[PATH_MAX];
    const char *name = json_member_string(json_member(receipt, "artifact"), "path");
    const char *artifact = name ? beside(receipt_path, name, path) : NULL;
    return artifact && file_exists(artifact) && !file_is_same(artifact, gguf_path);
}

const char *receipt_format_spread(const json_t *range, int decimals, char out[SPREAD_SIZE]) {
    out[0] = '\0';
    if (json_array_size(range) == 2)
        snprintf(out, SPREAD_SIZE, " (%.*f to %.*f)", decimals, json_number_value(json_array_get(range, 0)),
                 decimals, json_number_value(json_array_get(range, 1)));
    return out;
}
