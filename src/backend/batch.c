#include "backend/backend.h"
#include "backend/op_weights.h"

#include "backend/sample.h"
#include "base/util.h"

int program_short_context(const program *prog) {
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++)
        if (o->kind == OP_ATTENTION && o->attention.rope && o->attention.rope->long_frequencies)
            return o->attention.rope->short_context;
    return 0;
}

static bool check_segment(const backend *self, const segment *part, error *err) {
    if (part->rows < 1 || part->position < 0 || part->rows > self->context - part->position)
        return fail(err, "a batch has %d rows at position %d, but the context is %d", part->rows,
                    part->position, self->context);
    for (int i = 0; i < CEIL_DIV(part->position + part->rows, PAGE_TOKENS); i++)
        if (part->pages[i] < 0 || part->pages[i] >= self->page_count)
            return fail(err, "a batch names page %d, but there are %d", part->pages[i], self->page_count);
    if (self->state_count && (part->state < 0 || part->state >= self->state_count))
        return fail(err, "a batch names state %d, but there are %d", part->state, self->state_count);
    return true;
}

static bool check_range(const backend *self, const segment *part, bidirectional_range range, error *err) {
    if (!self->takes_ranges)
        return fail(err, "this GPU can't let an image's tokens attend to each other; use --device cpu");
    return (range.start >= 0 && range.start <= range.end && range.end <= part->position + part->rows) ||
           fail(err, "a batch ends in the middle of an image whose tokens attend to each other");
}

static bool check_adapter(const program *prog, const lora_adapter *adapter, error *err) {
    bool known = !adapter;
    for (int i = 0; i < prog->adapter_count; i++)
        known = known || adapter == &prog->adapters[i];
    return known || fail(err, "a batch names an adapter that the model was not loaded with");
}

bool batch_check(const backend *self, const program *prog, const batch *work, error *err) {
    if (work->rows < 1 || work->rows > self->max_rows || work->output_count > self->max_outputs)
        return fail(err, "a batch has %d rows and %d outputs, but the limits are %d and %d", work->rows,
                    work->output_count, self->max_rows, self->max_outputs);
    if (work->tap && program_has_hadamard(prog))
        return fail_as(
            err, ERROR_USAGE,
            "the inputs of Hadamard-rotated weights cannot be measured; start from the original weights");
    int64_t rows = 0;
    for (int i = 0; i < work->segment_count; i++) {
        if (!check_segment(self, &work->segments[i], err) ||
            (work->adapters && !check_adapter(prog, work->adapters[i], err)) ||
            (work->ranges && !check_range(self, &work->segments[i], work->ranges[i], err)))
            return false;
        if (prog->bidirectional && work->segments[i].position)
            return fail(err, "an encoder takes a sequence whole, in one batch");
        for (int k = 0; self->state_count && k < i; k++)
            if (work->segments[k].state == work->segments[i].state)
                return fail(err, "two segments of a batch share state %d", work->segments[i].state);
        rows += work->segments[i].rows;
    }
    if (rows != work->rows)
        return fail(err, "a batch's segments do not add up to its %d rows", work->rows);
    bool reads_tokens = prog->has_embedding || prog->reads_tokens;
    if (reads_tokens && !work->tokens)
        return fail(err, "a batch lacks the tokens that these layers read");
    int32_t lowest =
        work->carries_tokens && backend_overlaps(self) ? carried_token(self->max_outputs - 1) : 0;
    for (int i = 0; reads_tokens && i < work->rows; i++)
        if (work->tokens[i] < lowest || work->tokens[i] >= prog->vocabulary)
            return fail(err, "token %d is outside the model's vocabulary of %d", work->tokens[i],
                        prog->vocabulary);
    if (work->short_vocabulary < 0 || work->short_vocabulary > prog->vocabulary)
        return fail(err, "a batch asks for %d of %d tokens", work->short_vocabulary, prog->vocabulary);
    const tensor *types = prog->has_embedding && work->types ? prog->ops->embed.types : NULL;
    for (int i = 0; types && i < work->rows; i++)
        if (work->types[i] >= types->dims[1])
            return fail(err, "the model has no token type %d", work->types[i]);
    for (int i = 0; i < work->output_count; i++)
        if (work->outputs[i] < (i ? work->outputs[i - 1] + 1 : 0) || work->outputs[i] >= work->rows)
            return fail(err, "a batch's outputs must be rows of it, in ascending order");
    return true;
}
