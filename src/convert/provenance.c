#include "convert/provenance.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/model_card.h"

enum {
    SAMPLE_BYTES = 1 << 16, /* of each tensor */
};

static const char *const keys[INPUT_KINDS][2] = {
    [INPUT_SOURCE] = {"ingot.source.files", "ingot.source.sha256"},
    [INPUT_LORA] = {"ingot.lora.files", "ingot.lora.sha256"},
    [INPUT_IMATRIX] = {"ingot.imatrix.files", "ingot.imatrix.sha256"},
};

static bool add_input(provenance *p, input_kind kind, const char *path, error *err) {
    if (!array_push(&p->inputs, (input_file){.kind = kind}))
        return fail_memory(err);
    input_file *input = &p->inputs.items[p->inputs.count - 1];
    input->done = hub_known_sha256(path, &input->value);
    return file_map(&input->file, path, err);
}

bool provenance_open(provenance *p, const source *src, const char *imatrix_path, error *err) {
    *p = (provenance){.src = src};
    model_card_import(&p->card, src);
    if (p->card.failed)
        return fail_memory(err);
    for (size_t i = 0; i < src->files.count; i++)
        if (!add_input(p, INPUT_SOURCE, src->files.items[i], err))
            return false;
    for (size_t i = 0; i < src->adapter_files.count; i++)
        if (!add_input(p, INPUT_LORA, src->adapter_files.items[i], err))
            return false;
    return !imatrix_path || add_input(p, INPUT_IMATRIX, imatrix_path, err);
}

void provenance_close(provenance *p) {
    for (size_t i = 0; i < p->inputs.count; i++) {
        input_file *input = &p->inputs.items[i];
        if (!input->done)
            sha256_finish(&input->hash, &input->value, NULL);
        file_unmap(&input->file);
    }
    free(p->inputs.items);
    meta_free(&p->card);
    *p = (provenance){0};
}

bool provenance_advance(provenance *p, size_t input, double share, error *err) {
    input_file *in = &p->inputs.items[input];
    if (in->done)
        return true;
    uint64_t end = share >= 1 ? in->file.size : (uint64_t)(share * (double)in->file.size);
    char chunk[1 << 17];
    while (in->hashed < end) {
        size_t size = MIN(sizeof chunk, in->file.size - in->hashed);
        if (!file_read_at(&in->file, in->hashed, chunk, size, err))
            return false;
        sha256_add(&in->hash, chunk, size);
        in->hashed += size;
    }
    in->done = in->hashed == in->file.size;
    return !in->done || sha256_finish(&in->hash, &in->value, err);
}

static void describe_inputs(const provenance *p, input_kind kind, metadata *meta) {
    arena mem = {0};
    meta_string *names = ARENA_NEW(&mem, meta_string, p->inputs.count);
    meta_string *hashes = ARENA_NEW(&mem, meta_string, p->inputs.count);
    char *hex = arena_alloc(&mem, p->inputs.count, DIGEST_HEX_SIZE);
    size_t count = 0;
    meta->failed |= !names || !hashes || !hex;
    for (size_t i = 0; !meta->failed && i < p->inputs.count; i++) {
        const input_file *input = &p->inputs.items[i];
        if (input->kind != kind)
            continue;
        const char *name = file_base_name(input->file.path);
        names[count] = (meta_string){name, strlen(name)};
        hashes[count++] =
            (meta_string){digest_hex(&input->value, hex + i * DIGEST_HEX_SIZE), DIGEST_HEX_SIZE - 1};
    }
    if (count) {
        meta_set_array(meta, keys[kind][0], META_STRING, names, count);
        meta_set_array(meta, keys[kind][1], META_STRING, hashes, count);
    }
    arena_free(&mem);
}

void provenance_to_metadata(const provenance *p, metadata *meta) {
    const model_source *origin = &p->src->origin;
    meta_set_all(meta, &p->card);
    meta_set_string(meta, "ingot.version", INGOT_VERSION);
    if (origin->repo && origin->commit) {
        meta_set_string(meta, "ingot.source.repo", origin->repo);
        meta_set_string(meta, "ingot.source.commit", origin->commit);
    }
    for (input_kind kind = 0; kind < INPUT_KINDS; kind++)
        describe_inputs(p, kind, meta);
}

bool provenance_reads(const provenance *p, const char *path) {
    struct stat named, input;
    if (stat(path, &named) != 0)
        return false;
    for (size_t i = 0; i < p->inputs.count; i++)
        if (fstat(p->inputs.items[i].file.fd, &input) == 0 && input.st_dev == named.st_dev &&
            input.st_ino == named.st_ino)
            return true;
    return false;
}

static bool is_weights(input_kind kind, const char *name, bool source_is_gguf) {
    return file_has_ending(name, ".safetensors") || (kind == INPUT_SOURCE && source_is_gguf);
}

/* The hashes of the weights, in order, as a file's keys give them. */
static void list_weights(const metadata *meta, bool source_is_gguf, buffer *out) {
    for (input_kind kind = INPUT_SOURCE; kind <= INPUT_LORA; kind++) {
        const meta_entry *names = meta_find_array(meta, keys[kind][0], META_STRING);
        const meta_entry *hashes = meta_find_array(meta, keys[kind][1], META_STRING);
        for (size_t i = 0; names && hashes && i < MIN(names->count, hashes->count); i++)
            if (is_weights(kind, ((const meta_string *)names->values)[i].data, source_is_gguf))
                buffer_puts(out, ((const meta_string *)hashes->values)[i].data);
    }
}

bool provenance_check_replaces_own(provenance *p, const char *path, error *err) {
    if (!file_exists(path))
        return true;
    gguf *existing = gguf_open(path, NULL);
    bool ok = true;
    for (size_t i = 0; existing && ok && i < p->inputs.count; i++)
        ok = report_continue(err) && provenance_advance(p, i, 1, err);
    metadata meta = {0};
    buffer ours = {0}, theirs = {0};
    if (existing && ok) {
        /* A GGUF passes on the keys of an adapter that was merged into it. */
        for (size_t i = 0; i < COUNT_OF(keys[INPUT_LORA]); i++)
            if (meta_find(&p->src->meta, keys[INPUT_LORA][i]))
                meta_set(&meta, meta_find(&p->src->meta, keys[INPUT_LORA][i]));
        provenance_to_metadata(p, &meta);
        list_weights(&meta, p->src->file != NULL, &ours);
        list_weights(&existing->meta, p->src->file != NULL, &theirs);
    }
    if (ok && !(ours.size && strcmp(buffer_text(&ours), buffer_text(&theirs)) == 0))
        ok = fail(err, "%s: exists, and was not made from these weights; remove it, or name a file with -o",
                  path);
    buffer_free(&ours);
    buffer_free(&theirs);
    meta_free(&meta);
    gguf_close(existing);
    return ok;
}

bool provenance_sample_tensors(const gguf *file, digest *id, error *err) {
    sha256 hash = {0};
    for (const tensor *t = file->tensors; t < file->tensors + file->tensor_count; t++)
        sha256_add(&hash, t->data, MIN(t->size, SAMPLE_BYTES));
    return sha256_finish(&hash, id, err);
}

static bool begins_with(const char *key, const char *beginning) {
    return strncmp(key, beginning, strlen(beginning)) == 0;
}

bool provenance_is_key(const char *key) {
    static const char *const beginnings[] = {"ingot.", "quantize.", "general.source.", "general.base_model.",
                                             "general.quantized_by"};
    for (size_t i = 0; i < COUNT_OF(beginnings); i++)
        if (begins_with(key, beginnings[i]))
            return !begins_with(key, "ingot.tokenizer.") && !begins_with(key, "ingot.embedding.");
    return false;
}
