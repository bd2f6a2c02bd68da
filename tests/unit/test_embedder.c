/* An input's result depends on nothing else: not its neighbours, the batch size, the threads or the tier. */
#include "support.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "base/cpu.h"
#include "engine/embedder.h"
#include "random_model.h"

enum {
    WIDTH = 32,
    VOCABULARY = 45,
    CONTEXT = 2 * PAGE_TOKENS + 11,
    INPUTS = 70, /* more than one step takes */
    CALLERS = 3,
};

typedef float all_results[INPUTS][WIDTH];

static arena mem;
static uint64_t seed = 11;
static int32_t tokens[INPUTS + CONTEXT];
static embedder_input inputs[INPUTS];

static bool say(void *answer) {
    return *(const bool *)answer;
}

static const cancel_token endless = {say, &(bool){false}};

/* Two layers, up to where the head would start. An encoder's norms work on the stream itself. */
static const program *make_program(bool encoder) {
    program *prog =
        random_program(&mem, &seed, &(program_recipe){TYPE_Q8_0, WIDTH, 64, VOCABULARY, 2, 2, 2, 16, 0, 0});
    prog->has_head = false;
    prog->bidirectional = encoder;
    prog->op_count = 0;
    for (op *o = prog->ops; o->kind != OP_PICK; o++, prog->op_count++) {
        o->in = encoder && o->in == SLOT_NORMED ? SLOT_RESIDUAL : o->in;
        o->out = encoder && o->out == SLOT_NORMED ? SLOT_RESIDUAL : o->out;
    }
    return prog;
}

typedef struct rig {
    gguf file;
    model model;
    backend *device;
    embedder *embedder;
} rig;

static void rig_start(rig *r, const program *prog, pooling kind, int threads, int max_rows) {
    static const family plain;
    static const tensor *no_tensors[1];
    *r = (rig){
        .file.by_name = no_tensors,
        .model = {.file = &r->file,
                  .shape = {.family = &plain, .width = WIDTH, .vocabulary = VOCABULARY, .pooling = kind}}};
    backend_options options = {
        .threads = threads, .context = CONTEXT, .max_rows = max_rows, .cache_tokens = 80 * PAGE_TOKENS};
    error err;
    r->device = cpu_backend_create(prog, &options, &err);
    assert_ok(r->device, &err);
    r->embedder = embedder_create(&r->model, r->device, &err);
    assert_ok(r->embedder, &err);
}

static void rig_stop(rig *r) {
    embedder_destroy(r->embedder);
    backend_destroy(r->device);
}

typedef struct caller {
    embedder *embedder;
    pthread_t thread;
    all_results results;
    bool ok;
} caller;

static void *embed_all(void *context) {
    caller *self = context;
    self->ok = embedder_run(self->embedder, inputs, INPUTS, (float *)self->results, endless, NULL);
    return NULL;
}

static void check_callers(embedder *shared, all_results expected) {
    static caller callers[CALLERS];
    for (caller *c = callers; c < callers + CALLERS; c++) {
        *c = (caller){.embedder = shared};
        assert_int_equal(pthread_create(&c->thread, NULL, embed_all, c), 0);
    }
    for (caller *c = callers; c < callers + CALLERS; c++) {
        pthread_join(c->thread, NULL);
        assert_true(c->ok);
        assert_memory_equal(c->results, expected, sizeof c->results);
    }
}

static void check_same_bits(bool encoder, pooling kind) {
    static all_results alone;
    const program *prog = make_program(encoder);
    rig r;
    setenv("INGOT_ISA", "c", 1);
    rig_start(&r, prog, kind, 1, CONTEXT);
    for (int i = 0; i < INPUTS; i++)
        assert_true(embedder_run(r.embedder, &inputs[i], 1, alone[i], endless, NULL));
    rig_stop(&r);
    assert_true(isfinite(alone[0][0]) && alone[0][0] != alone[1][0]);
    for (isa tier = ISA_C + 1; tier < ISA_COUNT; tier++) {
        setenv("INGOT_ISA", isa_name(tier), 1);
        for (int threads = 1; isa_supported(tier) && threads <= 2; threads++) {
            rig_start(&r, prog, kind, threads, threads == 1 ? 50 : 2000);
            check_callers(r.embedder, alone);
            rig_stop(&r);
        }
    }
    unsetenv("INGOT_ISA");
    arena_free(&mem);
}

static void an_encoder_gives_the_same_bits(void **state) {
    (void)state;
    check_same_bits(true, POOLING_MEAN);
}

static void a_decoder_gives_the_same_bits_in_pieces(void **state) {
    (void)state;
    check_same_bits(false, POOLING_MEAN);
    check_same_bits(false, POOLING_LAST);
}

static void only_an_encoders_first_row_sees_the_last(void **state) {
    (void)state;
    const embedder_input both[] = {{tokens, CONTEXT, 0}, {tokens, CONTEXT - 1, 0}};
    for (int encoder = 0; encoder < 2; encoder++) {
        rig r;
        float results[2][WIDTH];
        rig_start(&r, make_program(encoder), POOLING_FIRST, 1, 0);
        assert_true(embedder_run(r.embedder, both, 2, (float *)results, endless, NULL));
        assert_int_equal(results[0][0] != results[1][0], encoder);
        rig_stop(&r);
    }
    arena_free(&mem);
}

static void refusals_leave_it_usable(void **state) {
    (void)state;
    static all_results results;
    rig r;
    error err;
    rig_start(&r, make_program(true), POOLING_MEAN, 1, 0);
    float *out = (float *)results;
    assert_fails(embedder_run(r.embedder, &(embedder_input){tokens, CONTEXT + 1, 0}, 1, out, endless, &err),
                 &err, "must have from 1 to");
    assert_fails(
        embedder_run(r.embedder, &(embedder_input){&(int32_t){VOCABULARY}, 1, 0}, 1, out, endless, &err),
        &err, "vocabulary");
    assert_fails(embedder_run(r.embedder, inputs, INPUTS, out, (cancel_token){say, &(bool){true}}, &err),
                 &err, "cancelled");
    assert_int_equal(embedder_get_stats(r.embedder).steps, 1);
    batch rest = {.segments = &(segment){1, 1, .pages = &(int32_t){0}},
                  .segment_count = 1,
                  .rows = 1,
                  .tokens = tokens};
    assert_fails(r.device->calls->run(r.device, &rest, &(batch_result){0}, &err), &err,
                 "takes a sequence whole");
    assert_ok(embedder_run(r.embedder, inputs, INPUTS, out, endless, &err), &err);
    rig_stop(&r);
    arena_free(&mem);
}

int main(void) {
    for (size_t i = 0; i < COUNT_OF(tokens); i++)
        tokens[i] = (int32_t)(random_next(&seed) % VOCABULARY);
    for (int i = 0; i < INPUTS; i++)
        inputs[i] =
            (embedder_input){tokens + i, i % 25 ? 1 + (int)(random_next(&seed) % 12) : CONTEXT - i, 0};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_encoder_gives_the_same_bits),
        cmocka_unit_test(a_decoder_gives_the_same_bits_in_pieces),
        cmocka_unit_test(only_an_encoders_first_row_sees_the_last),
        cmocka_unit_test(refusals_leave_it_usable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
