/* Files that an earlier ingot left in its prefix cache. An engine reuses only those of its own release and
 * kernels, so the reader is asked directly, in the name of the engine that wrote them. */
#include "support.h"

#include <string.h>

#include "kvcache/state_file.h"

enum {
    PROMPT_TOKENS = 80,
    TOKEN_OF_ZERO = 15,
};

static void assert_opens(const char *path, int count, bool snapshot) {
    error err;
    buffer file = {0}, image = {0};
    assert_ok(file_read(&file, path, SIZE_MAX, &err), &err);
    state_header stored;
    require(file.size > sizeof stored);
    memcpy(&stored, file.data, sizeof stored);
    backend writer = {.page_bytes = stored.page_bytes, .state_count = 1, .state_bytes = stored.state_bytes};
    state_header header = state_header_of(&writer, stored.profile, stored.weights);
    memcpy(header.program, stored.program, sizeof header.program);

    int32_t tokens[PROMPT_TOKENS];
    for (int i = 0; i < PROMPT_TOKENS; i++)
        tokens[i] = TOKEN_OF_ZERO + i % 10;
    cache_namespace *within;
    assert_ok(cache_namespace_create(&within, &(namespace_fields){0}, &err), &err);
    state_key key = {&header, within, tokens, count, .snapshot = snapshot};
    const char *page = state_file_read(&image, path, &key, &err);
    assert_ok(page, &err);
    size_t size = stored.page_bytes + (snapshot ? stored.state_bytes : 0);
    assert_memory_equal(page, file.data + file.size - sizeof(uint64_t) - size, size);

    tokens[count - 1]++;
    assert_fails(state_file_read(&image, path, &key, &err), &err, "holds another state");
    cache_namespace_release(within);
    buffer_free(&image);
    buffer_free(&file);
}

static void a_page_opens(void **state) {
    (void)state;
    assert_opens(FIXTURES "/prefixes/page.state", PAGE_TOKENS, false);
}

static void a_snapshot_opens(void **state) {
    (void)state;
    assert_opens(FIXTURES "/prefixes/snapshot.state", PROMPT_TOKENS, true);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_page_opens), cmocka_unit_test(a_snapshot_opens)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
