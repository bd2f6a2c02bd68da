#include "session/draft_setup.h"

#include <string.h>

#include "backend/chain.h"
#include "backend/devices.h"
#include "base/util.h"

/* What a drafter's GPU memory is estimated for, before the model's own placement is known. */
enum {
    ASSUMED_CONTEXT = 32768,
    ASSUMED_ROWS = 4096,
};

bool draft_is_wanted(const session_options *options, draft_source source) {
    return !options->no_speculation && (options->drafts == DRAFTS_AUTO || options->drafts == source);
}

static bool uses_model(const session_options *options) {
    return options->draft_path && draft_is_wanted(options, DRAFTS_MODEL);
}

/* A pipeline's hidden rows are on another machine. */
static bool uses_mtp(const model *m, const session_options *options) {
    return !uses_model(options) && !options->provider && model_has_mtp(m) &&
           draft_is_wanted(options, DRAFTS_MTP);
}

static sequence_bytes mtp_bytes(const model_shape *shape, int context, cache_type type) {
    model_shape longer = *shape;
    longer.layers++;
    sequence_bytes with = shape_sequence_bytes(&longer, context, type);
    sequence_bytes without = shape_sequence_bytes(shape, context, type);
    return (sequence_bytes){with.token - without.token, with.state - without.state};
}

bool draft_measure(const model *m, const session_options *options, int context, uint64_t *weights,
                   sequence_bytes *cache, error *err) {
    sequence_bytes more = {0};
    if (uses_mtp(m, options)) { /* its layer is in the file, but it packs the output matrix again */
        const tensor *output =
            gguf_find_tensor(m->file, m->shape.tied ? "token_embd.weight" : "output.weight");
        *weights += output ? output->size : 0;
        more = mtp_bytes(&m->shape, context, options->backend.cache);
    } else if (uses_model(options) && !m->shape.pooling) {
        model *draft = model_open(options->draft_path, err);
        if (!draft)
            return false;
        for (size_t i = 0; i < draft->file->part_count; i++)
            *weights += draft->file->parts[i].size;
        more = shape_sequence_bytes(&draft->shape, context, options->backend.cache);
        model_close(draft);
    }
    cache->token += more.token;
    cache->state += more.state;
    return true;
}

uint64_t draft_gpu_bytes(model *m, const session_options *options) {
    backend_options like = options->backend;
    gpu_device gpu;
    bool head = uses_mtp(m, options);
    if (m->shape.pooling || !(head || uses_model(options)) || !device_allows_gpu(&like) ||
        !gpu_open(&gpu, like.device, NULL))
        return 0;
    like.context = like.context ? like.context : MIN(m->shape.context, ASSUMED_CONTEXT);
    like.max_rows = like.max_rows ? like.max_rows : ASSUMED_ROWS;
    like.cache_tokens = like.cache_is_a_guess ? 0 : like.cache_tokens;
    model *draft = head ? NULL : model_open(options->draft_path, NULL);
    const program *prog = head    ? model_mtp(m, like.context, NULL)
                          : draft ? model_build(draft, &(program_options){.end = draft->end}, NULL)
                                  : NULL;
    gpu_needs needs;
    bool measured = prog && gpu_measure(&gpu, prog, &like, NULL, &needs, NULL);
    model_close(draft);
    return measured ? needs.bytes : 0;
}

static bool is_text(const tokenizer *tok, int32_t id) {
    return tokenizer_kind(tok, id) == TOKEN_NORMAL || tokenizer_kind(tok, id) == TOKEN_BYTE;
}

/* Relatives may differ in their control tokens and their padding, which costs only a few drafts. */
static bool check_tokens(const tokenizer *tok, const tokenizer *other, error *err) {
    for (int32_t id = 0; id < (int32_t)tokenizer_size(tok); id++) {
        meta_string ours = tokenizer_bytes(tok, id), theirs = tokenizer_bytes(other, id);
        if (is_text(tok, id) &&
            (ours.size != theirs.size || (ours.size && memcmp(ours.data, theirs.data, ours.size) != 0)))
            return fail_as(err, ERROR_USAGE,
                           "its token %d is not the model's; draft with a model that has the same tokenizer",
                           id);
    }
    return true;
}

static bool open_draft_model(session *run, const char *path, error *err) {
    run->draft_model = model_open(path, err);
    if (!run->draft_model)
        return false;
    tokenizer *tok = model_check_generates(run->draft_model, err)
                         ? tokenizer_load(&run->draft_model->file->meta, err)
                         : NULL;
    bool ok = (tok && check_tokens(run->tok, tok, err)) || fail_in(err, "the draft model %s", path);
    tokenizer_free(tok);
    return ok;
}

bool draft_open(session *run, const session_options *options, error *err) {
    bool insists = !options->no_speculation;
    if (uses_model(options))
        return open_draft_model(run, options->draft_path, err);
    if (insists && options->drafts == DRAFTS_MODEL)
        return fail_as(err, ERROR_USAGE, "--spec-type draft-simple needs a model; name one with --draft");
    if (insists && options->drafts == DRAFTS_MTP && !uses_mtp(run->model, options))
        return fail_as(err, ERROR_USAGE,
                       "%s has no multi-token-prediction head that can run here; use another --spec-type",
                       run->model->file->path);
    return true;
}

static backend *start_main(session *run, const session_options *options, const backend_options *wanted,
                           error *err) {
    if (options->provider)
        return options->provider->start(options->provider->context, wanted, err);
    backend_options own = *wanted;
    own.gpu_reserve = draft_gpu_bytes(run->model, options);
    return (uses_mtp(run->model, options) ? model_start_keeping_hidden : model_start)(run->model, &own, err);
}

/* A pool that the CPU sized for the model alone would take more than its share of the memory once the drafter
 * has as many pages. Pages cost nothing until they are used, and the smaller pool limits both. */
static int64_t draft_pages(const session *run, const backend_options *wanted) {
    const backend *main_device = run->device;
    if (wanted->cache_tokens || main_device->device_bytes)
        return main_device->page_count;
    int context = main_device->context;
    sequence_bytes added = run->draft_model
                               ? shape_sequence_bytes(&run->draft_model->shape, context, wanted->cache)
                               : mtp_bytes(&run->model->shape, context, wanted->cache);
    uint64_t here =
        MAX(main_device->page_bytes / MAX(main_device->depth, 1), 1); /* of a pipeline, one stage */
    int64_t pages = (int64_t)(main_device->page_count * here / (here + added.token * PAGE_TOKENS));
    return MIN(MAX(pages, CEIL_DIV(context, PAGE_TOKENS) + 1), main_device->page_count);
}

bool draft_start_backends(session *run, const session_options *options, const backend_options *wanted,
                          engine_model *parts, error *err) {
    const backend *main_device = parts->device = run->device = start_main(run, options, wanted, err);
    bool head = uses_mtp(run->model, options);
    if (!main_device || !(head || run->draft_model))
        return main_device != NULL;
    backend_options matching = *wanted;
    matching.context = main_device->context;
    matching.max_rows = main_device->max_rows;
    matching.max_outputs = main_device->max_outputs;
    matching.cache_tokens = draft_pages(run, wanted) * PAGE_TOKENS;
    matching.cache_is_a_guess |= !wanted->cache_tokens;
    matching.states = main_device->state_count ? main_device->state_count : wanted->states;
    model *source = head ? run->model : run->draft_model;
    backend *drafts = (head ? model_start_mtp : model_start)(source, &matching, err);
    if (!drafts)
        return fail_in(err,
                       head ? "the prediction head, which --no-speculation leaves out" : "the draft model");
    parts->draft =
        (engine_draft){drafts, source->shape.vocabulary, head ? shape_residual_width(&source->shape) : 0};
    parts->store = run->pair = chain_create(drafts, run->device, err);
    if (!run->pair)
        run->device = NULL; /* the chain has destroyed it */
    return run->pair != NULL;
}
