#include "cluster/rpc.h"

#include <math.h>
#include <string.h>

#include "base/util.h"

enum {
    ALIGNMENT = 8,
};

typedef struct batch_header {
    int segment_count, rows, output_count;
    int has_mrope_positions, has_ranges, has_sampling_params,
        wants_hidden; /* not bools, whose padding would go out unset */
} batch_header;

static void put(buffer *out, const void *items, size_t count, size_t size) {
    static const char padding[ALIGNMENT];
    if (!items || !count)
        return;
    buffer_append(out, items, count * size);
    buffer_append(out, padding, -out->size % ALIGNMENT);
}

typedef struct reader {
    char *at;
    size_t left;
    bool damaged;
} reader;

static void *take(reader *r, int64_t count, size_t size) {
    r->damaged |= count < 0 || (uint64_t)count > r->left / ALIGNMENT * ALIGNMENT / size;
    if (r->damaged)
        return NULL;
    size_t taken = ROUND_UP((size_t)count * size, ALIGNMENT);
    r->left -= taken;
    r->at += taken;
    return r->at - taken;
}

static bool fail_damaged(error *err) {
    return fail(err, "a message from another stage is malformed; run the same build of ingot everywhere");
}

static int64_t pages_of(const segment *part) {
    return CEIL_DIV((int64_t)part->position + part->rows, PAGE_TOKENS);
}

void rpc_put_batch(buffer *out, const batch *work, row_sizes sizes) {
    batch_header header = {work->segment_count,  work->rows,
                           work->output_count,   work->mrope_positions != NULL,
                           work->ranges != NULL, work->sampling_params != NULL,
                           work->wants_hidden};
    put(out, &(rpc_call){.kind = RPC_RUN}, 1, sizeof(rpc_call));
    put(out, &header, 1, sizeof header);
    put(out, work->segments, work->segment_count, sizeof(segment));
    for (int i = 0; i < work->segment_count; i++)
        put(out, work->segments[i].pages, pages_of(&work->segments[i]), sizeof(int32_t));
    put(out, work->tokens, work->rows, sizeof(int32_t));
    put(out, work->mrope_positions, work->rows, ROPE_AXES * sizeof(int32_t));
    put(out, work->ranges, work->segment_count, sizeof *work->ranges);
    put(out, work->outputs, work->output_count, sizeof(int32_t));
    put(out, work->sampling_params, work->output_count, sizeof(sample_params));
    put(out, work->residual, work->rows, sizes.residual_width * sizeof(float));
}

bool rpc_get(rpc_call *out, const buffer *message, error *err) {
    if (message->size < sizeof *out)
        return fail_damaged(err);
    memcpy(out, message->data, sizeof *out);
    return (unsigned)out->kind <= RPC_STOP || fail_damaged(err);
}

/* Sampling would never end with some values that are out of range. NaN fails each comparison. */
static bool can_sample(const sample_params *how) {
    return how->temperature == 0 ||
           (how->temperature > 0 && isfinite(how->temperature) && how->top_p > 0 && how->top_p <= 1 &&
            how->min_p >= 0 && how->min_p <= 1 && how->top_k >= 0);
}

bool rpc_get_batch(batch *out, buffer *message, row_sizes sizes, error *err) {
    reader r = {message->data, message->size, false};
    take(&r, 1, sizeof(rpc_call));
    const batch_header *header = take(&r, 1, sizeof *header);
    segment *segments = header ? take(&r, header->segment_count, sizeof *segments) : NULL;
    if (!segments)
        return fail_damaged(err);
    *out = (batch){.segments = segments,
                   .segment_count = header->segment_count,
                   .rows = header->rows,
                   .output_count = header->output_count,
                   .wants_hidden = header->wants_hidden};
    for (int i = 0; i < out->segment_count; i++)
        segments[i].pages = take(&r, pages_of(&segments[i]), sizeof(int32_t));
    out->tokens = take(&r, out->rows, sizeof(int32_t));
    out->mrope_positions =
        header->has_mrope_positions ? take(&r, out->rows, ROPE_AXES * sizeof(int32_t)) : NULL;
    out->ranges = header->has_ranges ? take(&r, out->segment_count, sizeof *out->ranges) : NULL;
    out->outputs = take(&r, out->output_count, sizeof(int32_t));
    out->sampling_params =
        header->has_sampling_params ? take(&r, out->output_count, sizeof(sample_params)) : NULL;
    out->residual = take(&r, out->rows, sizes.residual_width * sizeof(float));
    for (int i = 0; out->sampling_params && i < out->output_count; i++)
        r.damaged |= !can_sample(&out->sampling_params[i]);
    return (!r.damaged && !r.left) || fail_damaged(err);
}

result_form rpc_form_of(const batch *work) {
    return (result_form){work->output_count, work->sampling_params != NULL, work->wants_hidden};
}

void rpc_put_result(buffer *out, const batch *work, const batch_result *result, row_sizes sizes) {
    result_form header = rpc_form_of(work);
    put(out, &header, 1, sizeof header);
    if (header.has_sampled)
        put(out, result->sampled, work->output_count, sizeof(int32_t));
    else
        put(out, result->logits, work->output_count, sizes.vocabulary * sizeof(float));
    if (header.has_hidden)
        put(out, result->hidden, work->output_count, sizes.width * sizeof(float));
}

bool rpc_get_result(batch_result *out, buffer *message, result_form due, row_sizes sizes, error *err) {
    reader r = {message->data, message->size, false};
    const result_form *header = take(&r, 1, sizeof *header);
    if (!header || memcmp(header, &due, sizeof due) != 0)
        return fail_damaged(err);
    *out = (batch_result){0};
    if (header->has_sampled)
        out->sampled = take(&r, header->output_count, sizeof(int32_t));
    else
        out->logits = take(&r, header->output_count, sizes.vocabulary * sizeof(float));
    if (header->has_hidden)
        out->hidden = take(&r, header->output_count, sizes.width * sizeof(float));
    for (int i = 0; out->sampled && i < header->output_count; i++)
        r.damaged |= out->sampled[i] < SAMPLE_DAMAGED || out->sampled[i] >= sizes.vocabulary;
    return (!r.damaged && !r.left) || fail_damaged(err);
}

size_t rpc_bytes(const rpc_call *what, const backend *stage) {
    if (what->of_state)
        return stage->state_count ? stage->state_bytes : 0;
    return stage->page_bytes;
}

bool rpc_apply(const rpc_call *what, backend *stage, void *bytes, error *err) {
    const backend_calls *calls = stage->calls;
    int count = what->of_state ? stage->state_count : stage->page_count;
    if (!rpc_bytes(what, stage))
        return true;
    if (MIN(what->index, what->from) < 0 || MAX(what->index, what->from) >= count)
        return fail_damaged(err);
    if (what->kind == RPC_COPY)
        return (what->of_state ? calls->copy_state : calls->copy_page)(stage, what->index, what->from, err);
    if (what->kind == RPC_READ)
        return (what->of_state ? calls->read_state : calls->read_page)(stage, what->index, what->extent,
                                                                       bytes, err);
    return (what->of_state ? calls->write_state : calls->write_page)(stage, what->index, bytes, err);
}

bool rpc_run(const batch *work, backend *stage, bool is_last, batch_result *result, error *err) {
    batch own = *work;
    if (!is_last) {
        own.output_count = 0;
        own.sampling_params = NULL;
        own.wants_hidden = false;
    }
    return stage->calls->run(stage, &own, result, err);
}
