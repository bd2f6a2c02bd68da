#include "session/session.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "kvcache/cache_folder.h"
#include "session/draft_setup.h"

enum {
    TEMPLATE_FILE_LIMIT = 4 << 20,
    MOST_RUNNING = 4096,
    SNAPSHOTS = 256, /* at most; memory decides, and a state costs none until it is used */
};

static bool load_tokenizer(session *run, error *err) {
    const gguf *file = run->model->file;
    run->tok = tokenizer_load(&file->meta, err);
    if (!run->tok)
        return fail_in(err, "%s", file->path);
    size_t tokens = tokenizer_size(run->tok), rows = (size_t)run->model->shape.vocabulary;
    return tokens == rows ||
           fail(err, "%s: the tokenizer has %zu tokens but the embedding has %zu; convert the model again",
                file->path, tokens, rows);
}

/* A model without a usable template can still continue a text, so that error waits for the first chat. */
static bool load_template(session *run, const char *path, error *err) {
    if (path) {
        buffer source = {0};
        /* The name appears in errors that reach a server's clients, so it is not the path. */
        if (file_read_text(&source, path, TEMPLATE_FILE_LIMIT, err))
            run->chat = chat_template_compile(buffer_text(&source), source.size, file_base_name(path), err);
        buffer_free(&source);
        return run->chat && chat_template_use_tokens(run->chat, &run->model->file->meta, err);
    }
    error why = {0};
    run->chat = chat_template_load(&run->model->file->meta, &why);
    if (run->chat)
        return true;
    if (why.kind != ERROR_NOT_FOUND)
        log_line(LOG_WARN, "the model's chat template can't be used: %s", why.message);
    fail_as(
        &run->no_chat, ERROR_USAGE,
        "the model has no %schat template; give it a plain prompt, or a template with --chat-template-file",
        why.kind == ERROR_NOT_FOUND ? "" : "usable ");
    return true;
}

static bool load_format(session *run, error *err) {
    run->format = chat_format_create(run->tok, run->chat, err);
    return run->format != NULL;
}

/* The vision encoder runs on the model's device. */
static bool open_vision_encoder(session *run, const session_options *options, error *err) {
    backend_options where = options->backend;
    where.device = run->device->device_bytes ? run->device->device : DEVICE_CPU;
    const char *cache_dir = options->engine.no_prefix_cache ? NULL : options->engine.cache_dir;
    if (!vision_encoder_open(&run->vision_encoder, &run->no_images, run->model, run->tok, &options->vision,
                             &where, cache_dir, err))
        return false;
    vision_encoder_check_backend(&run->vision_encoder, &run->no_images, run->model, run->device);
    return true;
}

/* Saved pages hold a draft model's keys and values too, so its weights count. */
static bool identify_weights(const session *run, const session_options *options, digest *out, error *err) {
    const engine_options *wanted = &options->engine;
    if (!wanted->cache_dir || wanted->no_prefix_cache)
        return true;
    cache_folder folder;
    if (!cache_folder_open(&folder, wanted->cache_dir, wanted->cache_size, err))
        return false;
    if (options->provider)
        *out = options->provider->weights;
    else if (!cache_folder_identify(&folder, run->model->file, out, err))
        return false;
    digest both[2] = {*out};
    return !run->draft_model || (cache_folder_identify(&folder, run->draft_model->file, &both[1], err) &&
                                 sha256_bytes(both, sizeof both, out, err));
}

static bool start_engine(session *run, const session_options *options, error *err) {
    engine_model parts = {.tok = run->tok, .vocabulary = run->model->shape.vocabulary};
    engine_options wanted = options->engine;
    wanted.no_ngram_draft |= !draft_is_wanted(options, DRAFTS_NGRAM);
    backend_options device_options = options->backend;
    int running = wanted.max_running > 0 ? wanted.max_running : ENGINE_DEFAULT_RUNNING;
    if (!device_options.states)
        device_options.states = MIN(running, INT16_MAX) + SNAPSHOTS;
    device_options.least_outputs = MIN(wanted.max_running, MOST_RUNNING);
    /* An image that goes into a step whole must find room beside every reply's next token. */
    int whole = tower_foresee_whole_tokens(run->model, &options->vision);
    device_options.least_rows = whole ? whole + MIN(running, INT16_MAX) : 0;
    if (!draft_open(run, options, err) || !identify_weights(run, options, &parts.weights, err) ||
        !draft_start_backends(run, options, &device_options, &parts, err) ||
        !open_vision_encoder(run, options, err))
        return false;
    parts.input_embeds_width =
        run->vision_encoder ? (1 + run->model->shape.deepstack) * run->model->shape.width : 0;
    run->engine = engine_create(&parts, &wanted, err);
    if (run->engine && engine_context(run->engine) < run->device->context)
        log_line(LOG_NOTE, "the cache's pool limits the context to %d of %d tokens",
                 engine_context(run->engine), run->device->context);
    return run->engine != NULL;
}

static bool start_embedder(session *run, const session_options *options, error *err) {
    run->device = embedder_start_backend(run->model, &options->backend, err);
    run->embedder = run->device ? embedder_create(run->model, run->device, err) : NULL;
    return run->embedder != NULL;
}

static bool take_adapters(model *m, const session_options *options, error *err) {
    m->adapters = options->adapters;
    m->adapter_count = options->adapter_count;
    return !m->adapter_count || !m->shape.pooling ||
           fail_as(err, ERROR_USAGE,
                   "%s: only a model that generates takes adapters as it runs; merge them with `ingot "
                   "convert --lora`",
                   m->file->path);
}

session *session_open(const char *gguf_path, const session_options *options, error *err) {
    session *run = calloc(1, sizeof *run);
    if (!run) {
        model_close(options->provider ? options->provider->model : NULL);
        fail_memory(err);
        return NULL;
    }
    run->model = options->provider ? options->provider->model : model_open(gguf_path, err);
    if (!run->model || !(options->may_embed || model_check_generates(run->model, err)) ||
        !take_adapters(run->model, options, err) || !load_tokenizer(run, err) ||
        !load_template(run, options->template_path, err) || !load_format(run, err) ||
        !(run->model->shape.pooling ? start_embedder : start_engine)(run, options, err)) {
        session_close(run);
        return NULL;
    }
    run->defaults = sampling_defaults(&run->model->file->meta);
    return run;
}

static bool check_generator(session *run, const session_options *options, error *err) {
    const backend_options where = {.device = DEVICE_CPU};
    return draft_open(run, options, err) &&
           (!options->vision.path || vision_encoder_open(&run->vision_encoder, &run->no_images, run->model,
                                                         run->tok, &options->vision, &where, NULL, err));
}

bool session_check(model *m, const session_options *options, error *err) {
    session *run = calloc(1, sizeof *run);
    if (!run)
        return fail_memory(err);
    run->model = m;
    bool ok = take_adapters(m, options, err) && load_tokenizer(run, err) &&
              model_build(m, &(program_options){.end = m->end, .headless = m->shape.pooling}, err) &&
              (m->shape.pooling ? model_pooler(m, &(pooler){0}, err) : check_generator(run, options, err));
    run->model = NULL;
    session_close(run);
    return ok;
}

void session_close(session *run) {
    if (!run)
        return;
    engine_destroy(run->engine);
    vision_encoder_close(run->vision_encoder);
    embedder_destroy(run->embedder);
    backend_destroy(run->pair ? run->pair : run->device);
    model_close(run->draft_model);
    chat_format_free(run->format);
    chat_template_free(run->chat);
    tokenizer_free(run->tok);
    if (run->model)
        model_close(run->model);
    free(run);
}

const lora_adapter *session_find_adapter(const session *run, const char *name) {
    for (int i = 0; i < run->model->adapter_count; i++)
        if (strcmp(run->model->adapters[i].name, name) == 0)
            return &run->model->adapters[i];
    return NULL;
}

int session_context(const session *run) {
    return run->engine ? engine_context(run->engine) : embedder_context(run->embedder);
}

engine_stats session_stats(const session *run) {
    return run->engine ? engine_get_stats(run->engine) : embedder_get_stats(run->embedder);
}
