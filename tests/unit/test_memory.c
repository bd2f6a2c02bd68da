/* arena.h, buffer.h and account.h. */
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/account.h"
#include "base/arena.h"
#include "base/buffer.h"
#include "base/util.h"

static void allocations_are_zeroed_aligned_and_apart(void **state) {
    (void)state;
    arena mem = {0};
    uint8_t *blocks[200];
    size_t sizes[COUNT_OF(blocks)];
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(blocks); i++) {
        sizes[i] = random_next(&seed) % (i % 20 == 3 ? 100000 : 100);
        blocks[i] = arena_alloc(&mem, sizes[i], 1);
        require(blocks[i] && (uintptr_t)blocks[i] % 16 == 0);
        for (size_t at = 0; at < sizes[i]; at++)
            require(blocks[i][at] == 0);
        memset(blocks[i], (int)i + 1, sizes[i]);
    }
    for (size_t i = 0; i < COUNT_OF(blocks); i++)
        for (size_t at = 0; at < sizes[i]; at++)
            require(blocks[i][at] == i + 1);
    arena_free(&mem);
    assert_int_equal(mem.total, 0);
    assert_string_equal(arena_printf(&mem, "%s%d", arena_copy(&mem, "abc", 2), 7), "ab7");
    arena_free(&mem);
}

static void an_arena_refuses_overflow_and_keeps_its_limit(void **state) {
    (void)state;
    arena mem = {0};
    assert_null(arena_alloc(&mem, SIZE_MAX / 2 + 2, 2));
    assert_null(arena_alloc(&mem, SIZE_MAX, 1));
    assert_null(arena_copy(&mem, "", SIZE_MAX));
    const size_t limits[] = {1000, 100000, 3000000};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        mem.limit = limits[i];
        size_t given = 0;
        while (arena_alloc(&mem, 64, 1))
            given += 64;
        assert_in_range(given, limits[i] - 128, limits[i]);
        assert_true(mem.total <= limits[i]);
        arena_free(&mem);
    }
}

static void a_buffer_follows_a_plain_array(void **state) {
    (void)state;
    buffer buf = {0};
    char expected[4096] = "";
    uint64_t seed = 2;
    for (int step = 0; step < 5000; step++) {
        size_t size = strlen(expected), amount = random_next(&seed) % 200;
        switch (size > 3000 ? 0 : random_next(&seed) % 6) {
        case 0:
            buffer_truncate(&buf, amount);
            expected[MIN(amount, size)] = 0;
            break;
        case 1:
            buffer_consume(&buf, amount);
            memmove(expected, expected + MIN(amount, size), size - MIN(amount, size) + 1);
            break;
        case 2:
            buffer_putc(&buf, 'x');
            memcpy(expected + size, "x", 2);
            break;
        default:
            buffer_printf(&buf, "%*d", (int)amount, step);
            snprintf(expected + size, sizeof expected - size, "%*d", (int)amount, step);
        }
        assert_string_equal(buffer_text(&buf), expected);
        assert_int_equal(buf.size, strlen(expected));
    }
    buffer_free(&buf);
}

static void a_failed_buffer_keeps_its_text_and_stays_failed(void **state) {
    (void)state;
    buffer buf = {0};
    error err;
    buffer_puts(&buf, "kept");
    assert_null(buffer_extend(&buf, SIZE_MAX));
    buffer_puts(&buf, "dropped");
    assert_string_equal(buffer_text(&buf), "kept");
    assert_fails(buffer_ok(&buf, &err), &err, "out of memory");
    buffer_free(&buf);
}

static void an_array_grows_and_survives_a_refusal(void **state) {
    (void)state;
    ARRAY(int) list = {0};
    for (int i = 0; i < 1000; i++)
        require(array_push(&list, i * i));
    assert_false(array_reserve(&list, SIZE_MAX / 2));
    assert_int_equal(list.count, 1000);
    for (size_t i = 0; i < list.count; i++)
        assert_int_equal(list.items[i], i * i);
    free(list.items);
}

static bool never(void *context) {
    (void)context;
    return false;
}

static void large_accounts_leave_room_for_small_ones(void **state) {
    (void)state;
    memory_budget budget;
    memory_budget_init(&budget, 128 << 20, 0);
    account first = {.budget = &budget, .cancel.is_cancelled = never}, second = first, third = first,
            huge = first;
    assert_true(account_charge_to(&first, 112 << 20, NULL));
    assert_false(account_charge_to(&second, 2 << 20, NULL) || account_charge_to(&huge, UINT64_MAX, NULL));
    assert_true(second.status == ACCOUNT_BUSY && huge.status == ACCOUNT_TOO_LARGE);
    assert_true(account_charge_to(&third, 1 << 20, NULL));
    account_settle(&first, 0);
    account_settle(&third, 0);
    assert_int_equal(memory_budget_held(&budget), 0);
    assert_false(account_charge_to(&second, 1, NULL)); /* a refusal stands */
    memory_budget_destroy(&budget);
}

/* Runs while the other account waits for what this one holds. */
static bool grow_and_give_up(void *context) {
    account *self = context;
    account_charge_to(self, 40 << 20, NULL);
    account_settle(self, 0);
    return false;
}

static void accounts_never_wait_for_each_other(void **state) {
    (void)state;
    memory_budget budget;
    memory_budget_init(&budget, 128 << 20, 1e6);
    account other = {.budget = &budget, .cancel.is_cancelled = never};
    account waiter = {.budget = &budget, .cancel = {grow_and_give_up, &other}};
    assert_true(account_charge_to(&other, 50 << 20, NULL) && account_charge_to(&waiter, 50 << 20, NULL));
    assert_true(account_charge_to(&waiter, 40 << 20, NULL));
    assert_int_equal(other.status, ACCOUNT_BUSY);
    memory_budget_destroy(&budget);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(allocations_are_zeroed_aligned_and_apart),
        cmocka_unit_test(an_arena_refuses_overflow_and_keeps_its_limit),
        cmocka_unit_test(a_buffer_follows_a_plain_array),
        cmocka_unit_test(a_failed_buffer_keeps_its_text_and_stays_failed),
        cmocka_unit_test(an_array_grows_and_survives_a_refusal),
        cmocka_unit_test(large_accounts_leave_room_for_small_ones),
        cmocka_unit_test(accounts_never_wait_for_each_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
