/* Files that an earlier ingot left in its prefix cache. An engine reuses only those of its own release and
 * kernels, so the reader is asked directly, in the name of the engine that wrote them. */
#include "support.h"

#include <string.h>

#include "kvcache/state_file.h"

enum {
    PROMPT_TOKENS = 80,
    TOKEN_OF_ZERO = 15,
};

/* `refusal` is NULL if the file must open. */
static void read_stored(const char *path, int count, bool snapshot, const char *refusal) {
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
    if (refusal) {
        assert_fails(page, &err, refusal);
    } else {
        assert_ok(page, &err);
        size_t size = stored.page_bytes + (snapshot ? stored.state_bytes : 0);
        assert_memory_equal(page, file.data + file.size - sizeof(uint64_t) - size, size);
        tokens[count - 1]++;
        assert_fails(state_file_read(&image, path, &key, &err), &err, "holds another state");
    }
    cache_namespace_release(within);
    buffer_free(&image);
    buffer_free(&file);
}

static void a_page_opens(void **state) {
    (void)state;
    read_stored(FIXTURES "/prefixes/page-3.state", PAGE_TOKENS, false, NULL);
}

static void a_snapshot_opens(void **state) {
    (void)state;
    read_stored(FIXTURES "/prefixes/snapshot-3.state", PROMPT_TOKENS, true, NULL);
}

static void format_2_is_never_read(void **state) {
    (void)state;
    read_stored(FIXTURES "/prefixes/page.state", PAGE_TOKENS, false, "holds another state");
    read_stored(FIXTURES "/prefixes/snapshot.state", PROMPT_TOKENS, true, "holds another state");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_page_opens), cmocka_unit_test(a_snapshot_opens),
                                       cmocka_unit_test(format_2_is_never_read)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
