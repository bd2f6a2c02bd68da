/* Requests in JSON. The server's dialects read and answer them, so the two can't disagree. */
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "api/shared.h"
#include "base/system.h"
#include "base/thread.h"
#include "base/util.h"
#include "server/embeddings.h"
#include "server/reply.h"

#define SLICE_SECONDS 0.05 /* how soon a reader notices that it is cancelled */

/* Either a dialect that generates, or an answer that blocks, and so gets a thread. */
typedef struct endpoint_kind {
    const dialect *api;
    bool (*answer)(const pooled_call *call);
} endpoint_kind;

static const endpoint_kind endpoints[] = {
    [INGOT_CHAT_COMPLETIONS] = {.api = &openai_chat}, [INGOT_COMPLETIONS] = {.api = &openai_completions},
    [INGOT_RESPONSES] = {.api = &openai_responses},   [INGOT_EMBEDDINGS] = {.answer = embeddings_answer},
    [INGOT_RERANK] = {.answer = rerank_answer},
};

struct ingot_request {
    const ingot_model *owner;
    const endpoint_kind *kind;
    json_t *body;
    pthread_t worker;
    bool has_worker, is_streamed;
    atomic_bool cancelled;

    pthread_mutex_t lock;
    pthread_cond_t answered;
    reply *reply; /* while it generates */
    bool is_complete;
    problem why;
    buffer out; /* as the server would send it */
    size_t taken;
};

static bool is_cancelled(void *context) {
    return ((ingot_request *)context)->cancelled;
}

static void *answer_on_worker(void *context) {
    ingot_request *self = context;
    buffer out = {0};
    problem why = {0};
    locale_t before = c_locale_enter();
    bool ok = self->kind->answer(&(pooled_call){.run = self->owner->run,
                                                .model = self->owner->name,
                                                .body = self->body,
                                                .wait = {is_cancelled, self},
                                                .reply = &out,
                                                .why = &why});
    c_locale_leave(before);
    if (!ok)
        buffer_free(&out);
    pthread_mutex_lock(&self->lock);
    self->out = out;
    self->why = why;
    self->is_complete = ok;
    pthread_cond_signal(&self->answered);
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static bool start(ingot_request *self, problem *why) {
    session *run = self->owner->run;
    if (!self->kind->api) {
        self->has_worker = thread_start(&self->worker, answer_on_worker, self) == 0;
        return self->has_worker || refuse_memory(why);
    }
    error err;
    if (!model_check_generates(run->model, &err))
        return refuse_model(why, err.message);
    self->reply = reply_start(self->kind->api, self->body, run, self->owner->name, why);
    self->is_streamed = self->reply && reply_is_streamed(self->reply);
    return self->reply;
}

ingot_request *ingot_submit(ingot_model *handle, ingot_endpoint endpoint, const char *json,
                            ingot_error *err) {
    if ((size_t)endpoint >= COUNT_OF(endpoints)) {
        export_failure(INGOT_ERROR_INVALID, "this version of the library has no such endpoint", err);
        return NULL;
    }
    ingot_request *self = calloc(1, sizeof *self);
    if (!self) {
        export_failure(INGOT_ERROR_MEMORY, "out of memory", err);
        return NULL;
    }
    self->owner = handle;
    self->kind = &endpoints[endpoint];
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->answered, NULL);
    problem why = {0};
    locale_t before = c_locale_enter();
    self->body = import_object(json, "the request", err);
    bool ok = self->body && export_problem(start(self, &why), &why, err);
    c_locale_leave(before);
    if (ok)
        return self;
    ingot_request_free(self);
    return NULL;
}

/* The next JSON that is ready, or NULL. A stream is server-sent events, which are written whole, and each has
 * its JSON on one line. */
static const char *take_json(ingot_request *self) {
    static const char field[] = "data: ", start_of_json[] = "data: {";
    while (self->taken < self->out.size) {
        char *line = self->out.data + self->taken;
        size_t length = self->is_streamed ? strcspn(line, "\n") : self->out.size;
        line[length] = 0;
        self->taken += length + 1;
        if (!self->is_streamed)
            return line;
        if (strncmp(line, start_of_json, strlen(start_of_json)) == 0)
            return line + strlen(field);
    }
    buffer_truncate(&self->out, self->taken = 0);
    return NULL;
}

static void stop_generating(ingot_request *self) {
    reply_free(self->reply);
    self->reply = NULL;
}

static void advance(ingot_request *self, double seconds) {
    if (self->has_worker) {
        struct timespec until = system_deadline(seconds);
        pthread_cond_timedwait(&self->answered, &self->lock, &until);
        return;
    }
    bool ok = reply_advance(self->reply, seconds, &self->out, &self->why) &&
              (!self->out.failed || refuse_memory(&self->why));
    self->is_complete = ok && reply_is_complete(self->reply);
    if (!ok || self->is_complete)
        stop_generating(self);
}

static ingot_read_status poll_reply(ingot_request *self, const char **json) {
    if (self->cancelled)
        problem_set(&self->why, 499, "cancelled", "the request was cancelled");
    if (self->why.status)
        return INGOT_READ_FAILED;
    *json = take_json(self);
    return *json ? INGOT_READ_JSON : self->is_complete ? INGOT_READ_END : INGOT_READ_TIMEOUT;
}

ingot_read_status ingot_read(ingot_request *request, double timeout, const char **json, ingot_error *err) {
    double deadline = timeout < 0 ? INFINITY : system_seconds() + timeout;
    *json = NULL;
    locale_t before = c_locale_enter();
    pthread_mutex_lock(&request->lock);
    ingot_read_status status = poll_reply(request, json);
    for (bool has_time = true; status == INGOT_READ_TIMEOUT && has_time;
         has_time = system_seconds() < deadline) {
        advance(request, fmin(fmax(deadline - system_seconds(), 0), SLICE_SECONDS));
        status = poll_reply(request, json);
    }
    export_problem(status != INGOT_READ_FAILED, &request->why, err);
    pthread_mutex_unlock(&request->lock);
    c_locale_leave(before);
    return status;
}

void ingot_cancel(ingot_request *request) {
    request->cancelled = true; /* first, so that a reader gives up the lock */
    pthread_mutex_lock(&request->lock);
    stop_generating(request);
    pthread_mutex_unlock(&request->lock);
}

void ingot_request_free(ingot_request *request) {
    if (!request)
        return;
    ingot_cancel(request);
    if (request->has_worker)
        pthread_join(request->worker, NULL);
    pthread_cond_destroy(&request->answered);
    pthread_mutex_destroy(&request->lock);
    buffer_free(&request->out);
    json_decref(request->body);
    free(request);
}
