/* A file of the prefix cache. It is asked for by its own label, as it is and with its checksum mended, and
 * what the reader gives back goes into a backend, which runs on from it. */
#include "fuzz.h"

#include "kvcache/state_file.h"

typedef struct label_start {
    state_header header;
    uint64_t cache_namespace_size, tokens, images, snapshot;
} label_start;

static void run_on(const state_key *key, const char *page) {
    static backend *runner;
    if (!runner)
        runner = model_start(fixture_model(), &small_backend, &failure);
    check(runner);
    if (key->header->page_bytes != runner->page_bytes || key->header->state_bytes != runner->state_bytes)
        return;
    check(runner->calls->write_page(runner, 0, page, &failure));
    if (key->snapshot)
        check(runner->calls->write_state(runner, 0, page + runner->page_bytes, &failure));
    backend_exercise(runner, fixture_model(), MIN(key->count, PAGE_TOKENS));
}

void fuzz_state(const uint8_t *data, size_t size, json_t *json) {
    (void)json;
    label_start label;
    if (size < sizeof label + sizeof(uint64_t))
        return;
    memcpy(&label, data, sizeof label);
    /* A key comes from the engine, not from the file, so its sizes are real ones. */
    size_t rest = size - sizeof label, cache_namespace_size = label.cache_namespace_size % rest;
    label.header.page_bytes %= 2 * size;
    label.header.state_bytes %= 2 * size;
    int count = (int)(label.tokens % (rest / 4 + 1)), images = (int)(label.images % 4);
    size_t token_bytes = count * sizeof(int32_t), image_bytes = images * sizeof(image_mark);
    if (cache_namespace_size + token_bytes + image_bytes > rest)
        return;
    const uint8_t *fields = data + sizeof label;
    cache_namespace within = {
        .key = {arena_copy(&input_memory, fields, cache_namespace_size), .size = cache_namespace_size}};
    int32_t *tokens = ARENA_NEW(&input_memory, int32_t, count);
    image_mark *marks = ARENA_NEW(&input_memory, image_mark, images);
    memcpy(tokens, fields + cache_namespace_size, token_bytes);
    memcpy(marks, fields + cache_namespace_size + token_bytes, image_bytes);
    state_key key = {&label.header, &within, tokens, count, marks, images, label.snapshot != 0};

    buffer image = {0}, hashed = {0};
    bool was_read = state_file_read(&image, scratch_file("a.state", data, size), &key, &failure);
    buffer_append(&hashed, data, size);
    check(!hashed.failed);
    state_file_add_hash(&hashed);
    check(!was_read || memcmp(hashed.data, data, size) == 0);
    const char *page = state_file_read(&image, scratch_file("b.state", hashed.data, size), &key, &failure);
    if (explained(page))
        run_on(&key, page);
    buffer_free(&hashed);
    buffer_free(&image);
}
