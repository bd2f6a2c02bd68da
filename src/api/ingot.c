#include "ingot.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"
#include "convert/resolve.h"
#include "session/session.h"

struct ingot_model {
    session *run;
};

static bool export_error(bool ok, const error *cause, ingot_error *err) {
    if (!ok && err)
        snprintf(err->message, sizeof err->message, "%s", cause->message);
    return ok;
}

static session *open_session(const char *name, const ingot_options *options, error *err) {
    session_options wanted = {.backend = {.threads = options->threads, .context = options->context},
                              .engine = {.cache_dir = options->cache_dir},
                              .no_speculation = options->no_speculation,
                              .vision.off = true}; /* a message here has no images */
    if (options->threads < 0 || options->context < 0) {
        fail_as(err, ERROR_USAGE, "threads and context must be 0 or more");
        return NULL;
    }
    char *path = resolve_model(name, options->quant, options->threads, err);
    bool drafts = options->draft && !options->no_speculation;
    char *draft = path && drafts ? resolve_model(options->draft, NULL, options->threads, err) : NULL;
    wanted.draft_path = draft;
    session *run = path && (draft || !drafts) ? session_open(path, &wanted, err) : NULL;
    free(draft);
    free(path);
    return run;
}

ingot_model *ingot_open(const char *name, const ingot_options *options, ingot_error *err) {
    error cause = {0};
    ingot_model *handle = calloc(1, sizeof *handle);
    if (handle)
        handle->run = open_session(name, options ? options : &(ingot_options){0}, &cause);
    if (export_error(handle ? handle->run != NULL : fail_memory(&cause), &cause, err))
        return handle;
    free(handle);
    return NULL;
}

void ingot_close(ingot_model *handle) {
    if (handle)
        session_close(handle->run);
    free(handle);
}

int ingot_context(const ingot_model *handle) {
    return engine_context(handle->run->engine);
}

bool ingot_tokenize(const ingot_model *handle, const char *text, int32_t **tokens, size_t *count,
                    ingot_error *err) {
    error cause = {0};
    token_list list = {0};
    bool ok = session_encode_text(handle->run, text, strlen(text), &list, &cause);
    if (!ok)
        free(list.items);
    *tokens = ok ? list.items : NULL;
    *count = ok ? list.count : 0;
    return export_error(ok, &cause, err);
}

ingot_settings ingot_default_settings(const ingot_model *handle) {
    const sampling *how = &handle->run->defaults;
    return (ingot_settings){.max_tokens = INT_MAX,
                            .temperature = how->temperature,
                            .top_k = how->top_k,
                            .top_p = how->top_p,
                            .min_p = how->min_p,
                            .repetition_penalty = how->repetition_penalty,
                            .seed = system_random()};
}

static generation *submit(const session *run, const token_list *prompt, const ingot_settings *settings,
                          error *err) {
    meta_string stops[REQUEST_MAX_STOPS]; /* the engine refuses more before it reads any */
    for (size_t i = 0; i < MIN(settings->stop_count, COUNT_OF(stops)); i++)
        stops[i] = (meta_string){settings->stops[i], strlen(settings->stops[i])};
    engine_request request = {.prompt = prompt->items,
                              .prompt_size = prompt->count,
                              .max_tokens = settings->max_tokens,
                              .sampling = run->defaults,
                              .stops = stops,
                              .stop_count = settings->stop_count};
    request.sampling.temperature = settings->temperature;
    request.sampling.top_k = settings->top_k;
    request.sampling.top_p = settings->top_p;
    request.sampling.min_p = settings->min_p;
    request.sampling.repetition_penalty = settings->repetition_penalty;
    request.sampling.seed = settings->seed;
    return engine_submit(run->engine, &request, err);
}

static bool generate(const session *run, const token_list *prompt, const ingot_settings *settings,
                     ingot_result *result, error *err) {
    generation *gen = submit(run, prompt, settings, err);
    if (!gen)
        return false;
    engine_event event = {0};
    bool wanted = true;
    while (wanted && event.kind != EVENT_END)
        if (generation_read(gen, 60, &event) && event.text.size && settings->on_text)
            wanted = settings->on_text(settings->user, event.text.data, event.text.size);
    ingot_finish ending = event.finish == FINISH_LENGTH ? INGOT_FINISH_LENGTH : INGOT_FINISH_STOP;
    if (result)
        *result = (ingot_result){wanted ? ending : INGOT_FINISH_CALLBACK,
                                 event.counts.prompt,
                                 event.counts.cached,
                                 event.counts.generated,
                                 event.counts.drafted,
                                 event.counts.accepted};
    bool ok = event.kind != EVENT_END || event.finish != FINISH_FAILED || fail(err, "%s", event.failure);
    generation_release(gen);
    return ok;
}

bool ingot_generate(ingot_model *handle, const char *prompt, const ingot_settings *settings,
                    ingot_result *result, ingot_error *err) {
    error cause = {0};
    token_list tokens = {0};
    bool ok = session_encode_text(handle->run, prompt, strlen(prompt), &tokens, &cause) &&
              generate(handle->run, &tokens, settings, result, &cause);
    free(tokens.items);
    return export_error(ok, &cause, err);
}

bool ingot_chat(ingot_model *handle, const ingot_message *messages, size_t count,
                const ingot_settings *settings, ingot_result *result, ingot_error *err) {
    error cause = {0};
    json_t *conversation = json_array();
    bool ok = count > 0 || fail_as(&cause, ERROR_USAGE, "a conversation needs at least one message");
    for (size_t i = 0; ok && i < count; i++)
        ok = session_add_message(conversation, messages[i].role, messages[i].content,
                                 strlen(messages[i].content), &cause);
    token_list tokens = {0};
    chat_input input = {.messages = conversation, .add_generation_prompt = true};
    reply_setting setting;
    ok = ok &&
         session_encode_conversation(handle->run, &input, &(reply_options){0}, NULL, &tokens, &setting,
                                     &cause) &&
         generate(handle->run, &tokens, settings, result, &cause);
    free(tokens.items);
    json_decref(conversation);
    return export_error(ok, &cause, err);
}
