/* The cache layout in a GPU's format, which needs no GPU. test_cpu_backend.c runs the CPU's. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

#include "backend/cache_layout.h"
#include "base/util.h"

enum {
    PADDED = 64,
    KV_HEADS = 2,
    WINDOW = 70,
    RING_PAGES = 4,
    DELTA_SIZE = 128,
    CONV_ROWS = 4,
    CONV_ROW_BYTES = (2 + 3) * DELTA_SIZE * sizeof(float),
    MATRIX_BYTES = 3 * DELTA_SIZE * DELTA_SIZE * sizeof(float),
};

static op ops[] = {
    {OP_ATTENTION, .attention = {.kv_heads = KV_HEADS, .head_size = 48}},
    {OP_ATTENTION, .attention = {.kv_heads = KV_HEADS, .head_size = 48, .window = WINDOW}},
    {OP_ATTENTION, .attention = {.kv_heads = KV_HEADS, .head_size = 48, .window = WINDOW, .shared_kv = 1}},
    {.kind = OP_NORM},
    {OP_DELTA, .delta = {.key_heads = 1, .value_heads = 3, .head_size = 24, .taps = 3}},
};
static const program prog = {.ops = ops, .op_count = sizeof ops / sizeof *ops};

static int padded_head_size(int head_size) {
    (void)head_size;
    return PADDED;
}

static cache_layout lay_out(cache_type type, int line_bytes) {
    cache_format format = {type, padded_head_size, .line_bytes = line_bytes, .delta_size = DELTA_SIZE,
                           .conv_ring_rows = CONV_ROWS};
    cache_layout layout = cache_layout_start(format, 4096, false);
    for (int i = 0; i < prog.op_count; i++)
        cache_layout_add(&layout, &ops[i]);
    return layout;
}

static size_t head_bytes(size_t bits) {
    return (size_t)2 * PAGE_TOKENS * PADDED * bits / 8 + (bits < 16 ? 2 * PAGE_TOKENS * PADDED / 32 * 2 : 0);
}

/* The position within its page that a byte belongs to. */
static int position_of(const cache_layout *layout, size_t offset, size_t bits) {
    size_t at = offset % head_bytes(bits), codes = (size_t)2 * PAGE_TOKENS * PADDED * bits / 8;
    size_t row = PADDED * bits / 8, line = (size_t)layout->format.line_bytes;
    size_t item = at < codes ? at / (line && line < row ? line : row) : (at - codes) / 2 * 32 / PADDED;
    return (int)(item % PAGE_TOKENS);
}

static void check_state(const cache_layout *layout, size_t bits, int position, uint8_t *bytes) {
    size_t page = KV_HEADS * head_bytes(bits);
    bool seen[RING_PAGES][PAGE_TOKENS] = {0}, convolved[CONV_ROWS] = {0};
    for (int back = 1; back < WINDOW && back <= position; back++) {
        seen[(position - back) / PAGE_TOKENS % RING_PAGES][(position - back) % PAGE_TOKENS] = true;
        convolved[(position - back) % CONV_ROWS] |= back < 3;
    }
    cache_clear_state(layout, &prog, memset(bytes, 1, layout->state_bytes), position);
    size_t wrong = 0;
    for (size_t at = 0; at < RING_PAGES * page; at++)
        wrong += *bytes++ != seen[at / page][position_of(layout, at, bits)];
    for (size_t at = 0; at < MATRIX_BYTES; at++)
        wrong += *bytes++ != 1;
    for (size_t at = 0; at < (size_t)CONV_ROWS * CONV_ROW_BYTES; at++)
        wrong += *bytes++ != convolved[at / CONV_ROW_BYTES];
    assert_int_equal(wrong, 0);
}

static void clearing_keeps_exactly_what_a_sequence_needs(void **state) {
    (void)state;
    static const size_t all_bits[] = {[CACHE_F16] = 16, [CACHE_Q8_0] = 8, [CACHE_F32] = 32, [CACHE_Q4_0] = 4};
    for (size_t i = 0; i < 2 * COUNT_OF(all_bits); i++) {
        size_t bits = all_bits[i / 2];
        cache_layout layout = lay_out((cache_type)(i / 2), i % 2 ? 64 : 0);
        assert_int_equal(layout.page_bytes, KV_HEADS * head_bytes(bits));
        assert_int_equal(layout.state_bytes,
                         RING_PAGES * layout.page_bytes + MATRIX_BYTES + (size_t)CONV_ROWS * CONV_ROW_BYTES);
        assert_int_equal(layout.state_rewind, 0);
        uint8_t *bytes = malloc(layout.state_bytes);
        require(bytes);
        for (int filled = 1; filled <= PAGE_TOKENS; filled += 9) {
            cache_clear_page(&layout, &prog, memset(bytes, 1, layout.page_bytes), filled);
            size_t wrong = 0;
            for (size_t at = 0; at < layout.page_bytes; at++)
                wrong += bytes[at] != (position_of(&layout, at, bits) < filled);
            assert_int_equal(wrong, 0);
        }
        for (int position = 1; position < 600; position += position < 4 ? 1 : 31)
            check_state(&layout, bits, position, bytes);
        free(bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(clearing_keeps_exactly_what_a_sequence_needs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
