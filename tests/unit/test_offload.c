/* The parts of offloading that need no GPU. */
#include <sched.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/offload/division.h"
#include "backend/offload/handoff.h"
#include "backend/offloaded_ops.h"
#include "op_builder.h"
#include "quant/quant.h"
#include "random_model.h"
#include "server/gpu_shares.h"
#include "support.h"

enum {
    EXPERTS = 12,
    USED = 3,
    WIDTH = 256,
    ROWS = 5,
};

static const offload_counts everything = {{99, 99, 99}};

static host_weights *start_host(const op_builder *p, op_kind kind, uint64_t weight_memory) {
    bool offloaded[MOST_BUILT_OPS];
    for (int i = 0; i < p->prog.op_count; i++)
        offloaded[i] = p->ops[i].kind == kind;
    error err;
    host_weights *host = cpu_host_weights_create(
        &p->prog, offloaded,
        &(backend_options){.threads = 2, .max_rows = ROWS, .weight_memory = weight_memory}, &err);
    assert_ok(host, &err);
    return host;
}

static uint8_t stored_byte(host_matrix m, int rows, int row, size_t at) {
    if (!m.code)
        return m.data[row * m.row_bytes + at];
    int band = row / BAND_ROWS, unit_bytes = m.code->unit_bytes, within = (int)(at % unit_bytes);
    size_t first = (size_t)band % 2 * CEIL_DIV(rows, HOST_PANEL_ROWS) + band / 2;
    const uint8_t *unit = m.data + (first * m.row_bytes + at - within) * BAND_ROWS;
    return (uint8_t)(band_read_word(m.code, unit, row % BAND_ROWS, within / 4) >> within % 4 * 8);
}

static void every_type_reads_back_from_its_packed_bands(void **state) {
    (void)state;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!type_layout_of(type) || !quant_can_decode(type))
            continue;
        op_builder p = {.seed = type, .prog.width = ROUND_UP(300, type_layout_of(type)->block_values)};
        add_matmul(&p, (tensor_type[]){type, type, type});
        host_weights *host = start_host(&p, OP_MATMUL, 0);
        const tensor *t = p.ops[1].matmul.parts[0].weight;
        host_matrix m = host->matrix(host, 1, 0, 0);
        if (!m.code && host->memory_bytes)
            fail_msg("%s is packed in a way that a GPU cannot undo", type_name(type));
        size_t row_bytes = type_row_bytes(type, t->dims[0]);
        for (size_t i = 0; i < t->size; i++)
            if (stored_byte(m, (int)t->dims[1], (int)(i / row_bytes), i % row_bytes) !=
                ((const uint8_t *)t->data)[i])
                fail_msg("%s: byte %zu differs", type_name(type), i);
        host->destroy(host);
        arena_free(&p.mem);
    }
}

typedef struct expert_rig {
    op_builder p;
    host_weights *host;
    float *in;
    host_route routes[ROWS * USED];
} expert_rig;

static void start_experts(expert_rig *r, uint64_t weight_memory) {
    *r = (expert_rig){.p = {.seed = 5, .prog.width = WIDTH}};
    add_experts(&r->p, (experts_op){.used = USED}, (tensor_type[]){TYPE_Q4_K, TYPE_Q6_K, TYPE_Q8_0}, EXPERTS,
                96);
    r->host = start_host(&r->p, OP_EXPERTS, weight_memory);
    r->in = random_floats(&r->p.mem, &r->p.seed, (size_t)ROWS * WIDTH, 1);
    for (int i = 0; i < ROWS * USED; i++)
        r->routes[i] = (host_route){(i / USED + i % USED * 4) % EXPERTS, 0.1f * (float)(i + 1)};
}

static void stop_experts(expert_rig *r) {
    r->host->destroy(r->host);
    arena_free(&r->p.mem);
}

/* The CPU runs the experts whose bit is set. */
static void multiply_some(expert_rig *r, unsigned chosen, float *out) {
    int32_t places[EXPERTS];
    for (int i = 0; i < EXPERTS; i++)
        places[i] = chosen >> i & 1 ? -1 : 0;
    r->host->multiply(r->host, &(host_job){1, ROWS, r->in, out, r->routes, places, NULL});
}

static void two_shares_of_the_experts_add_up_to_all(void **state) {
    (void)state;
    expert_rig r, mapped;
    float all[ROWS * WIDTH], some[ROWS * WIDTH], rest[ROWS * WIDTH];
    start_experts(&r, 0);
    start_experts(&mapped, 100000);
    multiply_some(&r, ~0u, all);
    multiply_some(&mapped, ~0u, some);
    assert_memory_equal(all, some, sizeof all);
    for (unsigned chosen = 0; chosen < 1 << EXPERTS; chosen += 397) {
        multiply_some(&r, chosen, some);
        multiply_some(&r, ~chosen, rest);
        for (int i = 0; i < ROWS * WIDTH; i++) {
            require(all[i] != 0 && (chosen || some[i] == 0));
            assert_float_equal(some[i] + rest[i], all[i], 1e-5 * (1 + some[i] * some[i]));
        }
    }
    stop_experts(&r);
    stop_experts(&mapped);
}

typedef struct small_cache {
    expert_cache cache;
    int32_t slots[EXPERTS];
    float scores[EXPERTS];
} small_cache;

static expert_cache *start_cache(small_cache *c, int slot_count) {
    c->cache = (expert_cache){EXPERTS, c->slots, c->scores};
    expert_cache_reset(&c->cache, slot_count);
    return &c->cache;
}

static void the_cache_follows_the_routing_and_never_shares_a_slot(void **state) {
    (void)state;
    small_cache room;
    expert_cache *cache = start_cache(&room, 4);
    uint64_t seed = 3;
    expert_fill fill;
    bool filling = false;
    for (int topic = 0; topic < 6; topic++) {
        int hits = 0, fills = 0, first = (int)(random_next(&seed) % (EXPERTS - 2));
        for (int token = 0; token < 200; token++) {
            int stray = (first + 2 + (int)(random_next(&seed) % (EXPERTS - 2))) % EXPERTS;
            expert_cache_use(cache, (host_route[]){{stray, 1}}, 1, 1);
            hits = expert_cache_use(cache, (host_route[]){{first, 1}, {first + 1, 1}}, 1, 2);
            if (filling)
                expert_cache_arrive(cache, fill);
            fills += filling = expert_cache_evict(cache, &fill);
            unsigned taken = filling ? 1u << fill.slot : 0;
            for (int i = 0; i < EXPERTS; i++)
                taken += cache->slots[i] >= 0 ? 1u << cache->slots[i] : 0;
            assert_int_equal(taken, 15);
        }
        assert_int_equal(hits, 2);
        assert_in_range(fills, 0, 8); /* LRU would fill for most of the strays */
    }
}

static void the_mode_follows_the_rates(void **state) {
    (void)state;
    const op experts = {.kind = OP_EXPERTS, .experts = {.down = &(tensor){.dims = {1, 1, 128}}, .used = 8}};
    const op dense = {.kind = OP_FFN};
    const offload_rates fast_bus = {100, 1000, 50}, slow_bus = {100, 1000, 5}, slow_cpu = {10, 100, 50};
    assert_int_equal(offload_choose_mode(&dense, 20, 1024, &fast_bus), OFFLOAD_ON_CPU);
    assert_int_equal(offload_choose_mode(&dense, 21, 1024, &fast_bus), OFFLOAD_AHEAD);
    assert_int_equal(offload_choose_mode(&dense, 200, 1024, &slow_bus), OFFLOAD_ON_CPU);
    assert_int_equal(offload_choose_mode(&dense, 1, 0, &slow_bus), OFFLOAD_AHEAD);
    assert_int_equal(offload_choose_mode(&experts, 1, 1024, &fast_bus), OFFLOAD_ON_CPU);
    assert_int_equal(offload_choose_mode(&experts, 1, 1024, &slow_cpu), OFFLOAD_ROUTED);
    assert_int_equal(offload_choose_mode(&experts, 1, 0, &fast_bus), OFFLOAD_ROUTED);
    assert_int_equal(offload_choose_mode(&experts, 512, 1024, &fast_bus), OFFLOAD_ROUTED);
    assert_int_equal(offload_choose_mode(&experts, 512, 1024, &slow_cpu), OFFLOAD_AHEAD);
    assert_int_equal(offload_choose_mode(&experts, 4096, 1024, &slow_bus), OFFLOAD_AHEAD);
}

static void the_busiest_missing_experts_cross_the_bus(void **state) {
    (void)state;
    static const int rows[EXPERTS] = {50, 0, 1, 40, 1, 30, 2, 0, 20, 1};
    int32_t slots[EXPERTS], streamed[EXPERTS];
    host_route routes[200];
    int count = 0;
    for (int expert = 0; expert < EXPERTS; expert++) {
        slots[expert] = expert == 0 ? 0 : EXPERT_ABSENT;
        for (int i = 0; i < rows[expert]; i++)
            routes[count++] = (host_route){expert, 1};
    }
    assert_int_equal(
        offload_divide_experts(routes, count, slots, EXPERTS, &(offload_rates){2, 10, 1}, streamed), 3);
    assert_memory_equal(streamed, ((int32_t[]){3, 5, 8}), 3 * sizeof *streamed);
    assert_int_equal(
        offload_divide_experts(routes, count, slots, EXPERTS, &(offload_rates){1e3, 1e4, 1}, streamed), 0);
    assert_int_equal(offload_divide_experts(routes, count, slots, EXPERTS, NULL, streamed), 7);
}

static void offloaded_layers_are_spread_evenly(void **state) {
    (void)state;
    arena mem = {0};
    uint64_t seed = 1;
    const program *prog = random_program(
        &mem, &seed, &(program_recipe){TYPE_F16, 32, 32, 40, 12, .heads = 2, .kv_heads = 1, .head_size = 16});
    bool offloaded[256];
    require(prog->op_count <= (int)COUNT_OF(offloaded));
    offload_totals some = offload_select(prog, (offload_counts){{0, 4, 0}}, offloaded);
    for (int i = 0, ffns = 0; i < prog->op_count; i++)
        assert_int_equal(offloaded[i], prog->ops[i].kind == OP_FFN && ++ffns % 3 == 0);
    offload_totals all = offload_select(prog, everything, offloaded);
    assert_memory_equal(&all.found, &((offload_counts){{0, 12, 12}}), sizeof all.found);
    assert_false(offloaded[prog->op_count - 1]);
    assert_true(some.bytes && all.bytes > 3 * some.bytes);
    arena_free(&mem);
}

/* This thread plays the GPU. */
static void the_handoff_answers_what_is_posted_and_gives_up_on_the_rest(void **state) {
    (void)state;
    expert_rig r;
    small_cache room;
    atomic_int posted[ROWS], answered;
    float results[ROWS * WIDTH], wanted[ROWS * WIDTH];
    error err;
    start_experts(&r, 0);
    multiply_some(&r, ~15u, wanted);
    handoff *cpu =
        handoff_create(r.host, (handoff_memory){posted, &answered, r.routes, r.in, results}, 1, &err);
    assert_ok(cpu, &err);
    handoff_job job = {1, ROWS, start_cache(&room, 4), USED, NULL};
    for (int round = 0; round < 4; round++) {
        memset(results, 0, sizeof results);
        handoff_begin(cpu, ROWS);
        handoff_submit(cpu, job);
        for (int row = 1; row < ROWS; row++)
            posted[row] = 2;
        assert_false(handoff_wait(cpu, 0.002));
        if (round == 1) {
            handoff_abandon(cpu);
            assert_true(results[0] == 0);
            continue;
        }
        posted[0] = 2;
        while (answered != 2)
            sched_yield();
        assert_memory_equal(results, wanted, sizeof wanted);
        assert_true(handoff_wait(cpu, 60));
    }
    assert_int_equal(handoff_hits(cpu).uses, 3 * ROWS * USED);
    assert_int_equal(handoff_hits(cpu).hits, 3 * 5);
    handoff_destroy(cpu);
    stop_experts(&r);
}

static void models_share_a_gpu(void **state) {
    (void)state;
    static const uint64_t cases[][2][3] = {
        {{10, 20, 0}, {45, 55, 0}},    /* all fit, and divide the rest */
        {{100, 10, 5}, {85, 10, 5}},   /* one that offloads makes room for small ones */
        {{95, 10, 60}, {95, 10, 90}},  /* one that just fits does not */
        {{20, 20, 100}, {20, 80, 80}}, /* they get a quarter at most */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t shares[3];
        gpu_shares_divide(cases[i][0], 3, 100, shares);
        assert_memory_equal(shares, cases[i][1], sizeof shares);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_reads_back_from_its_packed_bands),
        cmocka_unit_test(two_shares_of_the_experts_add_up_to_all),
        cmocka_unit_test(the_cache_follows_the_routing_and_never_shares_a_slot),
        cmocka_unit_test(the_mode_follows_the_rates),
        cmocka_unit_test(the_busiest_missing_experts_cross_the_bus),
        cmocka_unit_test(offloaded_layers_are_spread_evenly),
        cmocka_unit_test(the_handoff_answers_what_is_posted_and_gives_up_on_the_rest),
        cmocka_unit_test(models_share_a_gpu),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
