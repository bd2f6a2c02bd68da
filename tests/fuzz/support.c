#include "fuzz.h"

#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <unistd.h>

#include "base/folder.h"
#include "tokenizer/tokenizer.h"

error failure;
arena input_memory;

static char root[512];
static bool root_is_used;

void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: not true: %s (the last error: %s)\n", file, line, condition, failure.message);
    abort();
}

bool explained(bool ok) {
    check(ok || failure.message[0]);
    if (!ok && getenv("INGOT_FUZZ_EXPLAIN"))
        fprintf(stderr, "  refused: %s\n", failure.message);
    failure = (error){0};
    return ok;
}

fuzz_target *target_find(const char *name) {
    static const struct {
        const char *name;
        fuzz_target *target;
    } targets[] = {{"folder", fuzz_folder},   {"gguf", fuzz_gguf},         {"grammar", fuzz_grammar},
                   {"hub", fuzz_hub},         {"message", fuzz_message},   {"parts", fuzz_parts},
                   {"request", fuzz_request}, {"shard", fuzz_shard},       {"state", fuzz_state},
                   {"teacher", fuzz_teacher}, {"template", fuzz_template}, {"tokenizer", fuzz_tokenizer}};
    for (size_t i = 0; name && i < COUNT_OF(targets); i++)
        if (strcmp(name, targets[i].name) == 0)
            return targets[i].target;
    fprintf(stderr, "no such target; each folder in tests/fuzz/seeds names one\n");
    exit(2);
}

json_t *parse_structure(const uint8_t *data, size_t size) {
    return size && (*data == '{' || *data == '[') ? json_parse((const char *)data, size, "", NULL) : NULL;
}

void target_run(fuzz_target *target, const uint8_t *data, size_t size) {
    json_t *json = parse_structure(data, size);
    target(data, size, json);
    json_decref(json);
    if (root_is_used)
        check(folder_remove(root, &failure));
    root_is_used = false;
    arena_free(&input_memory);
}

model *fixture_model(void) {
    static model *shared;
    if (!shared)
        shared = model_open(FIXTURE_MODEL, &failure);
    check(shared);
    return shared;
}

tokenizer *fixture_tokenizer(void) {
    static tokenizer *shared;
    if (!shared)
        shared = tokenizer_load(&fixture_model()->file->meta, &failure);
    check(shared);
    return shared;
}

static char parent[sizeof root - 16];

static void remove_parent(void) {
    folder_remove(parent, NULL);
}

const char *scratch_path(const char *name) {
    if (!root[0]) {
        const char *temporary = getenv("TMPDIR");
        snprintf(parent, sizeof parent, "%s/ingot-fuzz-XXXXXX", temporary ? temporary : "/tmp");
        check(mkdtemp(parent));
        snprintf(root, sizeof root, "%s/input", parent);
        atexit(remove_parent);
    }
    char *path = arena_printf(&input_memory, "%s/%s", root, name), *slash = path ? strrchr(path, '/') : NULL;
    check(slash);
    *slash = 0;
    root_is_used = true;
    file_make_folders(path, 0700, NULL);
    *slash = '/';
    return path;
}

/* An input may name a file and a folder alike, and then only the first is made. */
const char *scratch_file(const char *name, const void *data, size_t size) {
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    check(!file || ((!size || fwrite(data, size, 1, file) == 1) && fclose(file) == 0));
    return path;
}

const char *scratch_json(const char *name, const json_t *value) {
    buffer text = {0};
    json_write(&text, value, 0);
    const char *path = scratch_file(name, text.data, text.size);
    buffer_free(&text);
    return path;
}

const char *scratch_folder(json_t *files) {
    const char *name;
    json_t *value;
    json_object_foreach (files, name, value) {
        if (strstr(name, "..") || strlen(name) > 64)
            continue;
        if (json_is_string(value))
            scratch_file(name, json_string_value(value), json_string_length(value));
        else
            scratch_json(name, value);
    }
    return scratch_path(".");
}

/* The linker puts these two around the real ones, so that ASan sees a read past a mapped file's end. */
bool __real_file_map(mapped_file *file, const char *path, error *err);
void __real_file_unmap(mapped_file *file);

static size_t rest_of_page(const mapped_file *file) {
    return ROUND_UP(file->size, (size_t)sysconf(_SC_PAGESIZE)) - file->size;
}

bool __wrap_file_map(mapped_file *file, const char *path, error *err) {
    bool ok = __real_file_map(file, path, err);
    if (ok && file->data)
        ASAN_POISON_MEMORY_REGION(file->data + file->size, rest_of_page(file));
    return ok;
}

void __wrap_file_unmap(mapped_file *file) {
    if (file->data)
        ASAN_UNPOISON_MEMORY_REGION(file->data + file->size, rest_of_page(file));
    __real_file_unmap(file);
}
