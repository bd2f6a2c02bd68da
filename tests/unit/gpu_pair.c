#include "gpu_pair.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "base/util.h"
#include "random_model.h"
#include "support.h"

gpu_device cuda;
offload_setting offloading;
int mismatches;

void add_shared_expert(op_builder *p, tensor_type type, int width) {
    add_ffn(p, (tensor_type[]){type, type, type}, width, ACTIVATION_SILU, false);
    op *shared = &p->ops[--p->prog.op_count - 1]; /* in place of its norm */
    *shared = shared[1];
    shared->ffn.share = random_floats(&p->mem, &p->seed, (size_t)p->prog.width, 0.1f);
}

void need_gpu(void) {
    error err;
    offloading = (offload_setting){0};
    mismatches = 0;
    const char *name = getenv("INGOT_TEST_DEVICE");
    if (gpu_open(&cuda, name && strcmp(name, "vulkan") == 0 ? DEVICE_VULKAN : DEVICE_CUDA, &err))
        return;
    printf("There is no GPU to test: %s\n", err.message);
    skip_without_hardware("an NVIDIA GPU");
}

/* Pages and states are scattered, and start full of NaN. */
static void scatter(runner *r, bool on_gpu) {
    backend *on = r->on;
    size_t size = MAX(on->page_bytes, on->state_bytes) + 1;
    void *poison = arena_alloc(&r->built.mem, size, 1);
    require(poison);
    memset(poison, 0xff, size);
    error err;
    for (int i = 0; i < PAGES; i++) {
        r->pages[i / SEQUENCE_PAGES][i % SEQUENCE_PAGES] = i * 37 % PAGES;
        if (on_gpu && on->page_bytes)
            assert_ok(on->calls->write_page(on, i, poison, &err), &err);
    }
    for (int i = 0; i < on->state_count; i++) {
        r->states[i] = (i + 1) % SEQUENCES;
        assert_ok(on->calls->write_state(on, i, poison, &err), &err);
    }
}

static size_t input_width(const program *prog) {
    return (size_t)MAX(prog->slot_widths[SLOT_RESIDUAL], prog->width * MAX(prog->input_embed_count, 1));
}

static backend *start_on_gpu(runner *r, const backend_options *options, error *err) {
    const program *prog = &r->built.prog;
    bool *offloaded = ARENA_NEW(&r->built.mem, bool, prog->op_count);
    require(offloaded);
    gpu_plan plan = {.expert_slots = offloading.expert_slots, .spare_bytes = (size_t)1 << 30};
    if (!offload_select(prog, offloading.counts, offloaded).bytes)
        return gpu_start(&cuda, prog, options, &plan, err);
    plan.offloaded = offloaded;
    host_weights *host = cpu_host_weights_create(prog, offloaded, options, err);
    assert_ok(host, err);
    host->rates = offloading.rates;
    return cuda.module->create(prog, options, &plan, host, err);
}

void start(runner *r, bool on_gpu, backend_options options, program_builder *build, const void *how) {
    *r = (runner){.built = {.seed = 7, .decoded = !on_gpu}};
    build(&r->built, how);
    const program *prog = &r->built.prog;
    options.context = CONTEXT;
    options.cache_tokens = (int64_t)PAGES * PAGE_TOKENS;
    options.max_rows = options.max_outputs = MAX_ROWS;
    options.states = SEQUENCES;
    options.threads = options.threads ? options.threads : 2; /* several of these programs may run at once */
    error err;
    r->on = on_gpu ? start_on_gpu(r, &options, &err) : cpu_backend_create(prog, &options, &err);
    assert_ok(r->on, &err);
    r->residual = ARENA_NEW(&r->built.mem, float, MAX_ROWS *input_width(prog));
    require(r->residual);
    scatter(r, on_gpu);
}

void stop(runner *r) {
    backend_destroy(r->on);
    arena_free(&r->built.mem);
}

static void fill_row(runner *r, int row, int sequence, int position) {
    const program *prog = &r->built.prog;
    uint64_t seed = mix64((uint64_t)sequence * CONTEXT + position);
    float *input = r->residual + row * input_width(prog);
    r->tokens[row] = (int32_t)(seed % (uint64_t)MAX(prog->vocabulary, 1));
    r->types[row] = position % 3 == 1;
    r->input_embeds[row] = position % 7 > 3 ? input : NULL;
    for (int axis = 0; axis < ROPE_AXES; axis++)
        r->mrope_positions[row][axis] = position + axis * (position % 5);
    for (size_t k = 0; k < input_width(prog); k++)
        input[k] = 0.02f * random_unit(&seed) - 0.009f;
}

batch *next_batch(runner *r, const int counts[SEQUENCES], int stride) {
    const program *prog = &r->built.prog;
    batch *work = &r->work;
    *work = (batch){.segments = r->segments,
                    .tokens = r->tokens,
                    .residual = r->residual,
                    .types = r->types,
                    .outputs = r->outputs};
    if (prog->input_embed_count) {
        work->input_embeds = r->input_embeds;
        work->mrope_positions = r->mrope_positions[0];
    }
    for (int s = 0; s < SEQUENCES; s++) {
        r->lengths[s] = prog->bidirectional ? 0 : r->lengths[s];
        if (counts[s])
            r->segments[work->segment_count++] =
                (segment){counts[s], r->lengths[s], r->pages[s], r->states[s], s % 2 ? 0 : CONTEXT};
        for (int i = 0; i < counts[s]; i++, work->rows++) {
            fill_row(r, work->rows, s, r->lengths[s]++);
            if (prog->has_head && work->rows % stride == stride - 1)
                r->outputs[work->output_count++] = work->rows;
        }
    }
    return work;
}

batch_result run_batch(runner *r, const batch *work) {
    batch_result result;
    error err;
    assert_ok(r->on->calls->run(r->on, work, &result, &err), &err);
    return result;
}

pair *start_pair(backend_options options, program_builder *build, const void *how) {
    static pair both;
    start(&both.gpu, true, options, build, how);
    start(&both.cpu, false, options, build, how);
    both.excused = 0;
    /* A quantized cache may round the other way. */
    both.tolerance = options.cache == CACHE_Q4_0 ? 0.08 : options.cache == CACHE_Q8_0 ? 0.015 : TOLERANCE;
    return &both;
}

void stop_pair(pair *both) {
    stop(&both->gpu);
    stop(&both->cpu);
}

void compare(pair *both, const float *got, const float *wanted, int rows, int width) {
    for (int row = 0; row < rows; row++) {
        double distance = 0, size = 0;
        for (int i = row * width; i < (row + 1) * width; i++) {
            distance += pow(got[i] - wanted[i], 2);
            size += pow(wanted[i], 2);
        }
        if (sqrt(distance / size) <= both->tolerance || both->excused-- > 0)
            continue;
        print_error("%s: row %d of %d is off by %.3g\n", both->name, row, rows, sqrt(distance / size));
        mismatches++;
        return;
    }
}

void compare_batch(pair *both, const int counts[SEQUENCES], int stride) {
    const program *prog = &both->gpu.built.prog;
    const batch *work = next_batch(&both->gpu, counts, stride);
    batch_result got = run_batch(&both->gpu, work),
                 wanted = run_batch(&both->cpu, next_batch(&both->cpu, counts, stride));
    if (prog->has_head)
        compare(both, got.logits, wanted.logits, work->output_count, prog->vocabulary);
    else
        compare(both, got.residual, wanted.residual, work->rows, prog->width);
}

void compare_ranged_batch(pair *both, const ranged_batch *given, int width) {
    batch *on_gpu = next_batch(&both->gpu, given->counts, 1),
          *on_cpu = next_batch(&both->cpu, given->counts, 1);
    on_gpu->ranges = on_cpu->ranges = given->ranges;
    compare(both, run_batch(&both->gpu, on_gpu).residual, run_batch(&both->cpu, on_cpu).residual,
            on_gpu->rows, width);
}

void compare_row_counts(pair *both) {
    static const int counts[] = {1, 2, 4, 7, 9, 16, 17, 33, 64, 131, 400};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        compare_batch(both, (int[SEQUENCES]){counts[i]}, 1);
    stop_pair(both);
}

void compare_ragged_batches(pair *both) {
    static const int batches[][SEQUENCES] = {
        {1},          {1, 1, 1, 1}, {62, 3, 0, 17},   {1},          {1, 1}, {300, 1, 63, 16}, {1, 1, 1},
        {0, 0, 0, 5}, {399},        {180, 2, 1, 200}, {1, 1, 1, 1}, {1},    {3, 0, 16},       {0, 1},
    };
    size_t length = strlen(both->name);
    for (size_t b = 0; b < COUNT_OF(batches); b++) {
        snprintf(both->name + length, sizeof both->name - length, ", batch %zu", b);
        compare_batch(both, batches[b], 1 + (int)b % 3);
    }
    stop_pair(both);
}
