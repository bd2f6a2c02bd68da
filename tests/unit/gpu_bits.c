#include "gpu_bits.h"

#include <math.h>
#include <string.h>

#include "base/util.h"
#include "support.h"

/* Moves sequence 0's first page and its state through the host, and its second page and then the state again
 * on the device. Sequence 3 makes room. */
static void move_sequence(runner *r) {
    backend *on = r->on;
    error err;
    void *bytes = arena_alloc(&r->built.mem, MAX(on->page_bytes, on->state_bytes), 1);
    require(bytes);
    assert_ok(on->calls->read_page(on, r->pages[0][0], PAGE_TOKENS, bytes, &err), &err);
    assert_ok(on->calls->write_page(on, r->pages[3][0], bytes, &err), &err);
    assert_ok(on->calls->copy_page(on, r->pages[3][1], r->pages[0][1], &err), &err);
    memcpy(r->pages[0], r->pages[3], 2 * sizeof(int32_t));
    if (!on->state_count)
        return;
    assert_ok(on->calls->read_state(on, r->states[0], r->lengths[0], bytes, &err), &err);
    assert_ok(on->calls->write_state(on, r->states[3], bytes, &err), &err);
    assert_ok(on->calls->copy_state(on, r->states[0], r->states[1], &err), &err);
    r->states[1] = r->states[0];
    r->states[0] = r->states[3];
}

void check_same_bits(cache_type cache, program_builder *build, const void *how) {
    static const int batches[][SEQUENCES] = {{1},   {1, 1}, {1, 1, 1}, {7, 5}, {60, 40, 9}, {1},  {20},
                                             {200}, {1},    {1, 1},    {2},    {1, 70},     {104}};
    static runner whole, pieces;
    start(&whole, true, (backend_options){.exact = true, .cache = cache}, build, how);
    start(&pieces, true, (backend_options){.exact = true, .cache = cache}, build, how);
    assert_true(whole.on->same_bits);
    const float *wanted = run_batch(&whole, next_batch(&whole, (int[SEQUENCES]){MAX_ROWS}, 1)).logits;
    for (size_t b = 0; b < COUNT_OF(batches); b++) {
        size_t count = (size_t)batches[b][0] * whole.built.prog.vocabulary;
        if (b == 6)
            move_sequence(&pieces);
        const float *got = run_batch(&pieces, next_batch(&pieces, batches[b], 1)).logits;
        if (!isfinite(*got) || memcmp(got, wanted, count * sizeof *wanted) != 0) {
            print_error("%s cache, width %d: batch %zu gave other bits\n",
                        type_name(cache_tensor_type(cache)), whole.built.prog.width, b);
            mismatches++;
        }
        wanted += count;
    }
    stop(&whole);
    stop(&pieces);
}

/* Sequence 0's last page, and then its state. */
static const uint8_t *saved_end(runner *r) {
    backend *on = r->on;
    error err;
    uint8_t *bytes = arena_alloc(&r->built.mem, on->page_bytes + on->state_bytes, 1);
    require(bytes);
    int length = r->lengths[0], last = (length - 1) / PAGE_TOKENS;
    assert_ok(on->calls->read_page(on, r->pages[0][last], length - last * PAGE_TOKENS, bytes, &err), &err);
    if (on->state_count)
        assert_ok(on->calls->read_state(on, r->states[0], length, bytes + on->page_bytes, &err), &err);
    return bytes;
}

/* One backend's memory starts with all bits set, and the other's with none. */
void check_saved_bytes(cache_type cache, program_builder *build, const void *how) {
    static runner poisoned, zeroed;
    start(&poisoned, true, (backend_options){.exact = true, .cache = cache}, build, how);
    start(&zeroed, true, (backend_options){.exact = true, .cache = cache}, build, how);
    backend *on = zeroed.on;
    size_t size = on->page_bytes + on->state_bytes;
    void *zeros = arena_alloc(&zeroed.built.mem, size, 1);
    require(zeros);
    memset(zeros, 0, size);
    for (int i = 0; i < SEQUENCE_PAGES; i++)
        assert_true(on->calls->write_page(on, zeroed.pages[0][i], zeros, NULL));
    assert_true(!on->state_count || on->calls->write_state(on, zeroed.states[0], zeros, NULL));
    static const int counts[] = {1, 1, 35, 27, 1, 200};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        run_batch(&poisoned, next_batch(&poisoned, (int[SEQUENCES]){counts[i]}, 1));
        run_batch(&zeroed, next_batch(&zeroed, (int[SEQUENCES]){counts[i]}, 1));
        if (memcmp(saved_end(&poisoned), saved_end(&zeroed), size) != 0) {
            print_error("%s cache, width %d: leftovers are saved after %d tokens\n",
                        type_name(cache_tensor_type(cache)), zeroed.built.prog.width, zeroed.lengths[0]);
            mismatches++;
        }
    }
    stop(&poisoned);
    stop(&zeroed);
}
