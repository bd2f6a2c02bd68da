#include "backend/gpu/limits.h"

#include "base/util.h"

enum {
    MOST_ROWS = 16384,
    DEFAULT_OUTPUTS = 256,
    DEFAULT_STATES = 4,
    LEAST_STATES = 2,
    MOST_CONTEXTS = 256, /* in a cache whose size was left to us */
};

bool gpu_check_options(const program *prog, const backend_options *options, error *err) {
    if (options->cache == CACHE_F32 && !prog->bidirectional)
        return fail(err, "a GPU keeps keys and values as f16, q8_0 or q4_0; use --device cpu for f32");
    if (prog->bidirectional && options->context > MOST_ROWS)
        return fail(err,
                    "a GPU encodes up to %d positions at once, not %d; lower --context or --image-max-tokens",
                    MOST_ROWS, options->context);
    return true;
}

/* An encoder takes a sequence whole. */
backend gpu_limits(const program *prog, const backend_options *options, int usual_rows) {
    int rows = options->max_rows ? options->max_rows : usual_rows;
    int outputs = options->max_outputs ? options->max_outputs : MAX(DEFAULT_OUTPUTS, options->least_outputs);
    int64_t tokens = options->cache_tokens ? options->cache_tokens : options->context;
    int context = (int)MIN(options->context, ROUND_UP(tokens, PAGE_TOKENS));
    rows = MIN(prog->bidirectional ? MAX(rows, context) : rows, MOST_ROWS);
    return (backend){
        .context = context,
        .short_context = program_short_context(prog),
        .max_rows = rows,
        .max_outputs = MIN(outputs, rows),
        .page_count = (int)CEIL_DIV(tokens, PAGE_TOKENS),
    };
}

static int wanted_states(const backend_options *options) {
    return options->states ? options->states : DEFAULT_STATES;
}

void gpu_count_cache(backend *base, const backend_options *options, gpu_needs *needs) {
    base->state_count = base->state_bytes ? MIN(wanted_states(options), LEAST_STATES) : 0;
    needs->state_bytes = base->state_bytes;
    needs->cache_bytes =
        (size_t)base->page_count * base->page_bytes + (size_t)base->state_count * base->state_bytes;
}

void gpu_add_states(backend *base, const backend_options *options, const gpu_plan *plan) {
    if (base->state_bytes)
        base->state_count = MIN(base->state_count + plan->more_states, wanted_states(options));
}

size_t gpu_grow_cache(backend *base, const backend_options *options, size_t spare) {
    if (base->state_bytes) {
        size_t more =
            MIN((size_t)(wanted_states(options) - base->state_count), spare / 3 / base->state_bytes);
        base->state_count += (int)more;
        spare -= more * base->state_bytes;
    }
    size_t pages = (size_t)base->page_count;
    if (!options->cache_tokens && base->page_bytes)
        base->page_count = (int)MIN(pages + spare / 2 / base->page_bytes, pages * MOST_CONTEXTS);
    return spare - ((size_t)base->page_count - pages) * base->page_bytes;
}
