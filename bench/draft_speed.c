/* Measures speculation for one user on a GPU, and prints JSON.
 *
 *   draft_speed MODEL.gguf RUNS
 *
 * "steps" has the seconds of a step with 0, 4 and 8 drafted rows. If the model has an MTP head, "plain" and
 * "mtp" have the engine's tokens a second without drafts and with the head's. A random head is never right,
 * so the model's samples are replaced: each is the drafted token with a fixed chance. All else runs as it
 * always does. */
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "base/util.h"
#include "session/submission.h"

#define ACCEPTANCE 0.7f

enum {
    DEPTH = 256,
    CONTEXT = 1024,
    TIMED_STEPS = 20,
    REPLY = 256,
    WARMING_REPLIES = 3,
    MOST_DRAFTED = 8,
};

static const backend_calls *own_calls;
static uint64_t dice;
static int vocabulary;

/* These make a head draft from the first quarter of the vocabulary, as English and code do with Qwen's. */
static int32_t common_token(void) {
    return (int32_t)(random_next(&dice) % (uint64_t)(vocabulary / 5));
}

static bool run_and_force(backend *self, const batch *work, batch_result *result, error *err) {
    static int32_t forced[ENGINE_MAX_DRAFT + 1];
    const backend_calls *forcing = self->calls;
    self->calls = own_calls;
    bool ok = own_calls->run(self, work, result, err);
    self->calls = forcing;
    for (int i = 0; i < work->output_count; i++) {
        int32_t drafted = i + 1 < work->output_count ? work->tokens[work->outputs[i] + 1] : TOKEN_NONE;
        int32_t other = common_token();
        bool accepts = drafted != TOKEN_NONE && random_unit(&dice) < ACCEPTANCE;
        forced[i] = accepts ? drafted : other + (other == drafted);
    }
    result->sampled = forced;
    return ok;
}

static bool time_steps(backend *compute, int drafted, json_t *seconds, error *err) {
    int32_t pages[CONTEXT / PAGE_TOKENS], tokens[DEPTH], outputs[MOST_DRAFTED + 1];
    sample_params greedy[MOST_DRAFTED + 1] = {0};
    for (int i = 0; i < DEPTH; i++)
        tokens[i] = common_token();
    for (int i = 0; i < (int)COUNT_OF(pages); i++)
        pages[i] = i;
    for (int i = 0; i <= drafted; i++)
        outputs[i] = i;
    segment part = {.rows = DEPTH, .pages = pages};
    batch work = {&part, 1, DEPTH, tokens, .outputs = outputs, .sampling_params = greedy};
    double start = 0;
    for (int step = -3; step < TIMED_STEPS; step++) {
        start = step ? start : system_seconds();
        if (!compute->calls->run(compute, &work, &(batch_result){0}, err))
            return false;
        part.position += part.rows;
        part.rows = work.rows = work.output_count = drafted + 1;
    }
    json_array_append_new(seconds, json_real((system_seconds() - start) / TIMED_STEPS));
    return true;
}

static bool time_reply(const session *run, json_t *rates, error *err) {
    int32_t prompt[DEPTH];
    for (int i = 0; i < DEPTH; i++)
        prompt[i] = common_token();
    session_request request = session_request_greedy(run, REPLY);
    request.tokens = &(token_list){prompt, DEPTH, DEPTH};
    request.settings.ignore_eos = true;
    submission work = {0};
    bool ok = session_submit(run, &request, &work, err) && session_read_all(&work, NULL, NULL, err);
    if (ok && rates) {
        const session_reply *reply = work.replies.items;
        json_array_append_new(rates, json_real((REPLY - 1) / (reply->last_seconds - reply->first_seconds)));
        fprintf(stderr, "%d tokens drafted, %d accepted\n", reply->counts.drafted, reply->counts.accepted);
    }
    submission_free(&work);
    return ok;
}

static json_t *new_list(json_t *within, const char *key) {
    json_t *list = json_array();
    json_object_set_new(within, key, list);
    return list;
}

/* The engine is idle, and never reuses a page, so its backend can be borrowed. */
static bool measure_plain(const session *run, int runs, json_t *results, error *err) {
    json_t *steps = json_object();
    json_object_set_new(results, "steps", steps);
    for (int drafted = 0; drafted <= MOST_DRAFTED; drafted += 4) {
        char key[16];
        snprintf(key, sizeof key, "%d", drafted);
        json_t *seconds = new_list(steps, key);
        for (int i = 0; i < runs; i++)
            if (!time_steps(run->device, drafted, seconds, err))
                return false;
    }
    json_t *rates = model_has_mtp(run->model) ? new_list(results, "plain") : NULL;
    for (int i = 0; rates && i < runs; i++)
        if (!time_reply(run, rates, err))
            return false;
    return true;
}

/* The first replies teach the engine what drafts cost and record the graphs of their shapes, and are not
 * counted. */
static bool measure_head(const session *run, int runs, json_t *results, error *err) {
    own_calls = run->device->calls;
    backend_calls forcing = *own_calls;
    forcing.run = run_and_force;
    run->device->calls = &forcing;
    json_t *rates = new_list(results, "mtp");
    bool ok = true;
    for (int i = -WARMING_REPLIES; ok && i < runs; i++)
        ok = time_reply(run, i < 0 ? NULL : rates, err);
    run->device->calls = own_calls;
    return ok;
}

int main(int argc, char **argv) {
    int runs = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    if (runs < 1) {
        fputs("usage: draft_speed MODEL.gguf RUNS\n", stderr);
        return 2;
    }
    session_options options = {.backend = {.context = CONTEXT, .cache_tokens = CONTEXT, .states = 8},
                               .engine.no_prefix_cache = true,
                               .drafts = DRAFTS_NONE};
    error err;
    json_t *results = json_object();
    session *run = session_open(argv[1], &options, &err);
    vocabulary = run ? run->model->shape.vocabulary : 0;
    bool ok = run && measure_plain(run, runs, results, &err);
    if (ok && model_has_mtp(run->model)) {
        session_close(run);
        options.drafts = DRAFTS_MTP;
        run = session_open(argv[1], &options, &err);
        ok = run && measure_head(run, runs, results, &err);
    }
    session_close(run);
    if (ok)
        json_dumpf(results, stdout, 0);
    else
        fprintf(stderr, "draft_speed: %s\n", err.message);
    json_decref(results);
    return !ok;
}
