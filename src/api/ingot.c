/* The calls that take plain text and pass the reply to a callback. */
#include <stdlib.h>
#include <string.h>

#include "api/shared.h"
#include "session/submission.h"

bool ingot_tokenize(const ingot_model *handle, const char *text, int32_t **tokens, size_t *count,
                    ingot_error *err) {
    error cause = {0};
    token_list list = {0};
    session_request request = {.text = {text, strlen(text)}};
    bool ok = session_encode(handle->run, &request, &list, &(reply_setting){0}, &cause);
    if (!ok)
        free(list.items);
    *tokens = ok ? list.items : NULL;
    *count = ok ? list.count : 0;
    return export_error(ok, &cause, err);
}

ingot_settings ingot_default_settings(const ingot_model *handle) {
    engine_request defaults = session_request_defaults(handle->run).settings;
    const sampling *how = &defaults.sampling;
    return (ingot_settings){.max_tokens = defaults.max_tokens,
                            .temperature = how->temperature,
                            .top_k = how->top_k,
                            .top_p = how->top_p,
                            .min_p = how->min_p,
                            .repetition_penalty = how->repetition_penalty,
                            .seed = how->seed};
}

typedef struct call {
    const ingot_settings *settings;
    ingot_text_callback *on_reasoning;
    submission work;
    bool stopped; /* by a callback */
} call;

static bool pass_on(void *context, const session_event *event, error *err) {
    (void)err;
    call *self = context;
    for (size_t i = 0; i < event->growth.count && !self->stopped; i++) {
        const part_growth *grown = &event->growth.items[i];
        ingot_text_callback *receive =
            grown->part->kind == PART_REASONING ? self->on_reasoning : self->settings->on_text;
        if (receive && grown->text.size)
            self->stopped = !receive(self->settings->user, grown->text.data, grown->text.size);
    }
    if (self->stopped)
        session_cancel(&self->work);
    return true;
}

static ingot_result result_of(const call *self) {
    const session_reply *reply = &self->work.replies.items[0];
    ingot_finish ending = reply->finish == FINISH_LENGTH ? INGOT_FINISH_LENGTH : INGOT_FINISH_STOP;
    return (ingot_result){.finish = self->stopped ? INGOT_FINISH_CALLBACK : ending,
                          .prompt_tokens = reply->counts.prompt,
                          .cached_tokens = reply->counts.cached,
                          .reply_tokens = reply->counts.generated,
                          .drafted_tokens = reply->counts.drafted,
                          .accepted_tokens = reply->counts.accepted};
}

/* `request` has its prompt, and defaults for the rest. */
static bool generate(const session *run, session_request request, call *self, ingot_result *result,
                     ingot_error *err) {
    error cause = {0};
    const ingot_settings *settings = self->settings;
    meta_string stops[REQUEST_MAX_STOPS];
    session_request_set_stops(&request, stops, settings->stops, settings->stop_count);
    request.settings.max_tokens = settings->max_tokens;
    sampling *how = &request.settings.sampling;
    how->temperature = settings->temperature;
    how->top_k = settings->top_k;
    how->top_p = settings->top_p;
    how->min_p = settings->min_p;
    how->repetition_penalty = settings->repetition_penalty;
    how->seed = settings->seed;
    bool ok = model_check_generates(run->model, &cause) &&
              session_submit(run, &request, &self->work, &cause) &&
              session_read_all(&self->work, pass_on, self, &cause);
    if (!ok && self->work.step == SUBMIT_CHECKING_LENGTH)
        export_failure(INGOT_ERROR_TOO_LONG, cause.message, err);
    else
        export_error(ok, &cause, err);
    if (result && self->work.replies.count)
        *result = result_of(self);
    submission_free(&self->work);
    return ok;
}

bool ingot_generate(ingot_model *handle, const char *prompt, const ingot_settings *settings,
                    ingot_result *result, ingot_error *err) {
    session_request request = session_request_defaults(handle->run);
    request.text = (meta_string){prompt, strlen(prompt)};
    return generate(handle->run, request, &(call){.settings = settings}, result, err);
}

bool ingot_chat_with_reasoning(ingot_model *handle, const ingot_message *messages, size_t count,
                               const ingot_settings *settings, ingot_text_callback *on_reasoning,
                               ingot_result *result, ingot_error *err) {
    error cause = {0};
    json_t *conversation = json_array();
    bool ok = conversation || fail_memory(&cause);
    for (size_t i = 0; ok && i < count; i++)
        ok = session_add_message(conversation, messages[i].role, messages[i].content,
                                 strlen(messages[i].content), &cause);
    session_request request = session_request_defaults(handle->run);
    request.chat.messages = conversation;
    call self = {.settings = settings, .on_reasoning = on_reasoning};
    ok = export_error(ok, &cause, err) && generate(handle->run, request, &self, result, err);
    json_decref(conversation);
    return ok;
}

bool ingot_chat(ingot_model *handle, const ingot_message *messages, size_t count,
                const ingot_settings *settings, ingot_result *result, ingot_error *err) {
    return ingot_chat_with_reasoning(handle, messages, count, settings, NULL, result, err);
}
