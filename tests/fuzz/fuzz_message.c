/* A message between MPI stages, which the fixture's last stage carries out. A JSON array names a valid
 * message by its number, and then gives pairs of a 32-bit word's index and a value to put there. Other input
 * is the message itself. */
#include "fuzz.h"

#include "cluster/rpc.h"
#include "cluster/split.h"

enum {
    ROWS = 3,
};

static split_set stages;
static backend *stage;
static row_sizes sizes;

static void start_stage(void) {
    check(split_open(&stages, FIXTURE("split"), NULL, &failure));
    model *last = stages.shards[stages.count - 1];
    backend_options options = small_backend;
    options.context = 256;
    options.states = 2;
    stage = model_start(last, &options, &failure);
    check(stage);
    sizes = (row_sizes){last->shape.width, last->shape.vocabulary, shape_residual_width(&last->shape)};
}

/* The first four are batches, the next four their results, and the rest act on a page or a state. */
static void put_valid(buffer *out, unsigned number) {
    static const int32_t pages[] = {0, 1, 2}, tokens[ROWS] = {1, 2, 3}, outputs[] = {1, 2};
    static const int32_t mrope_positions[ROWS * ROPE_AXES] = {0};
    static const segment segments[] = {{2, PAGE_TOKENS - 1, pages, 0, 70}, {1, 0, pages + 2, 1, 1}};
    static const sample_params samples[2] = {{1, 0.9f, 0.1f, 5, 7}, {.top_p = 1}};
    float *zeros = ARENA_NEW(&input_memory, float, (size_t)ROWS *MAX(sizes.width, sizes.vocabulary));
    batch work = {.segments = segments,
                  .segment_count = 2,
                  .rows = ROWS,
                  .tokens = tokens,
                  .residual = zeros,
                  .mrope_positions = number & 1 ? mrope_positions : NULL,
                  .wants_hidden = number & 1,
                  .outputs = outputs,
                  .output_count = 2,
                  .sampling_params = number & 2 ? samples : NULL};
    rpc_call call = {.kind = RPC_COPY + number % 3, .of_state = number & 1, .index = 1, .extent = 5};
    if (number < 4)
        rpc_put_batch(out, &work, sizes);
    else if (number < 8)
        rpc_put_result(out, &work, &(batch_result){.logits = zeros, .sampled = tokens, .hidden = zeros},
                       sizes);
    else
        buffer_append(out, &call, sizeof call);
}

static void follow_batch(buffer *message) {
    batch work;
    batch_result result;
    if (!explained(rpc_get_batch(&work, message, sizes, &failure)) ||
        !explained(rpc_run(&work, stage, true, &result, &failure)))
        return;
    buffer answer = {0};
    rpc_put_result(&answer, &work, &result, sizes);
    check(rpc_get_result(&result, &answer, rpc_form_of(&work), sizes, &failure));
    buffer_free(&answer);
}

static void follow(buffer *message) {
    rpc_call what;
    if (!explained(rpc_get(&what, message, &failure)) || what.kind == RPC_STOP)
        return;
    if (what.kind == RPC_RUN)
        follow_batch(message);
    else
        explained(rpc_apply(&what, stage, arena_alloc(&input_memory, rpc_bytes(&what, stage), 1), &failure));
}

/* As rank 0 would, for each form of result that it might be waiting for. */
static void take_as_result(buffer *message) {
    for (int form = 0; form < 4; form++) {
        batch_result result;
        result_form due = {2, form >> 1, form & 1};
        if (!explained(rpc_get_result(&result, message, due, sizes, &failure)))
            continue;
        if (result.sampled)
            check(result.sampled[0] < sizes.vocabulary && result.sampled[1] < sizes.vocabulary);
        else
            check(arena_copy(&input_memory, result.logits, 2 * sizeof(float) * (size_t)sizes.vocabulary));
    }
}

void fuzz_message(const uint8_t *data, size_t size, json_t *json) {
    if (!stage)
        start_stage();
    buffer message = {0};
    if (json)
        put_valid(&message, (unsigned)json_integer_value(json_array_get(json, 0)) % 14);
    else
        buffer_append(&message, data, size);
    for (size_t i = 1; i + 1 < json_array_size(json); i += 2) {
        size_t word = (size_t)json_integer_value(json_array_get(json, i)) % (message.size / sizeof(int32_t));
        int32_t value = (int32_t)json_integer_value(json_array_get(json, i + 1));
        memcpy(message.data + word * sizeof value, &value, sizeof value);
    }
    take_as_result(&message);
    follow(&message);
    buffer_free(&message);
}
