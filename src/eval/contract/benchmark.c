#include "eval/contract/benchmark.h"

#include <stdlib.h>
#include <string.h>

#include "base/quantile.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "eval/contract/picture.h"
#include "session/submission.h"

/* A prompt is the filler, repeated from a different place for each user, and then the closing words, after
 * which any working model writes something visible. */
static const char filler[] =
    "The harbour town kept two calendars. One hung in the post office and counted ordinary days; the other "
    "was chalked on the wall of the boat shed and followed the tides. Visitors planned their weeks by the "
    "first and were surprised to find the bakery shut at noon, the ferry gone an hour early, and the school "
    "empty on a Thursday in spring when the herring came in. In 1962 the council tried to settle the matter "
    "with a clock tower, which cost more than the sea wall and ran nine minutes slow. Nobody minded. ";
static const char closing[] = "\n\nAsked why, the oldest fisherman said that the";

enum {
    USER_STRIDE = 7,
    CHECKS = 3, /* of each reply: its length, visible text, and the same tokens as in the first run */
};

typedef struct user {
    double submitted, first_token, first_content; /* from the run's start; the last two are 0 until then */
    int generated;
    uint64_t tokens_hash, first_run_hash;
} user;

typedef struct bench {
    const session *run;
    regime kind;
    const regime_terms *terms;
    token_list filler, closing;
    token_list prompts[REGIME_MOST_USERS];
    image_inputs images[REGIME_MOST_USERS];
    user users[REGIME_MOST_USERS];
    submission work;           /* one reply a user */
    ARRAY(double) token_times; /* of all users, in this run */
    double *rates, *waits;     /* one a measured run, and one for each of its users */
    int checks_passed;
} bench;

bool benchmark_workload_hash(regime kind, const regime_terms *terms, char out[DIGEST_HEX_SIZE], error *err) {
    json_t *facts = json_pack("[s iii ss i]", regime_names[kind], terms->prompt_tokens, terms->output_tokens,
                              terms->users, filler, closing, USER_STRIDE);
    if (terms->image_width)
        facts = json_appended(facts, json_pack("[ii]", terms->image_width, terms->image_height));
    bool ok = json_hash(facts, out, err);
    json_decref(facts);
    return ok;
}

bool benchmark_check_fit(const contract *c, const model *m, error *err) {
    if (c->regimes[REGIME_MULTIMODAL_PREFILL].required && !m->shape.sees_images)
        return fail_as(err, ERROR_USAGE,
                       "this model takes only text; remove multimodal_prefill from the contract");
    for (regime r = 0; r < REGIME_COUNT; r++) {
        int needed = c->regimes[r].prompt_tokens + c->regimes[r].output_tokens;
        if (c->regimes[r].required && needed > m->shape.context)
            return fail_as(
                err, ERROR_USAGE,
                "the contract's %s regime needs a context of %d tokens, but the model has %d; lower "
                "its prompt_tokens",
                regime_names[r], needed, m->shape.context);
    }
    return true;
}

/* Prompts differ, so that no two users share a prefill. An image goes first, and since image_inputs keeps its
 * embeddings, each run has new ones. */
static bool write_prompt(bench *b, size_t who, error *err) {
    token_list *prompt = &b->prompts[who];
    size_t count = (size_t)b->terms->prompt_tokens, tail = MIN(b->closing.count, count - 1);
    bool has_bos = tokenizer_adds_bos(b->run->tok) && count > 2;
    prompt->count = 0;
    if (has_bos && !array_push(prompt, tokenizer_bos(b->run->tok)))
        return fail_memory(err);
    if (b->terms->image_width && !picture_add(&b->images[who], b->run, b->terms, who, prompt, err))
        return false;
    if (!array_reserve(prompt, prompt->count + count))
        return fail_memory(err);
    for (size_t i = has_bos; i < count - tail; i++)
        prompt->items[prompt->count++] =
            b->filler.items[(who * USER_STRIDE + i * (1 + who / b->filler.count)) % b->filler.count];
    memcpy(prompt->items + prompt->count, b->closing.items + b->closing.count - tail, tail * sizeof(int32_t));
    prompt->count += tail;
    int needed = (int)prompt->count + b->terms->output_tokens;
    return needed <= b->run->model->shape.context ||
           fail_as(err, ERROR_USAGE,
                   "the contract's %s regime needs a context of %d tokens, but the model has %d; make its "
                   "image smaller",
                   regime_names[b->kind], needed, b->run->model->shape.context);
}

static bool submit_all(bench *b, error *err) {
    for (size_t i = 0; i < (size_t)b->terms->users; i++)
        if (!write_prompt(b, i, err))
            return false;
    double start = system_seconds();
    for (int i = 0; i < b->terms->users; i++) {
        session_request request = session_request_greedy(b->run, b->terms->output_tokens);
        request.tokens = &b->prompts[i];
        request.images = &b->images[i];
        request.settings.ignore_eos = true;
        b->users[i] = (user){.submitted = system_seconds() - start,
                             .tokens_hash = FNV1A_START,
                             .first_run_hash = b->users[i].first_run_hash};
        if (!session_submit(b->run, &request, &b->work, err))
            return false;
    }
    return true;
}

static bool is_visible(meta_string text) {
    for (size_t i = 0; i < text.size; i++)
        if ((unsigned char)text.data[i] > ' ')
            return true;
    return false;
}

static bool time_event(void *context, const session_event *event, error *err) {
    bench *b = context;
    user *u = &b->users[event->index];
    double now = u->submitted + event->raw.seconds;
    if (u->first_content == 0 && is_visible(event->raw.text))
        u->first_content = now;
    if (event->raw.kind != EVENT_TOKEN)
        return true;
    if (u->generated++ == 0)
        u->first_token = now;
    u->tokens_hash = fnv1a(u->tokens_hash, &event->raw.token, sizeof event->raw.token);
    return array_push(&b->token_times, now) || fail_memory(err);
}

static bool counts_prompts(regime kind) {
    return kind == REGIME_PREFILL || kind == REGIME_MULTIMODAL_PREFILL;
}

/* Prefill lasts until every user has a first token, and decoding is what comes after that. */
static void score_run(bench *b, int number) {
    const regime_terms *terms = b->terms;
    double started = 0, ended = 0, decoded = 0;
    for (int i = 0; i < terms->users; i++)
        started = MAX(started, b->users[i].first_token);
    for (size_t i = 0; i < b->token_times.count; i++) {
        ended = MAX(ended, b->token_times.items[i]);
        decoded += b->token_times.items[i] > started;
    }
    double tokens = counts_prompts(b->kind) ? (double)b->prompts->count * terms->users : decoded;
    double seconds = counts_prompts(b->kind) ? started : ended - started;
    b->rates[number] = seconds > 0 ? tokens / seconds : 0;
    for (int i = 0; i < terms->users; i++) {
        user *u = &b->users[i];
        b->waits[number * terms->users + i] =
            (u->first_content > 0 ? u->first_content : ended) - u->submitted;
        u->first_run_hash = number == 0 ? u->tokens_hash : u->first_run_hash;
        b->checks_passed += (u->generated == terms->output_tokens) + (u->first_content > 0) +
                            (u->tokens_hash == u->first_run_hash || !b->run->device->same_bits);
    }
}

static bool run_all(bench *b, error *err) {
    const regime_terms *terms = b->terms;
    progress job = {
        .label = regime_names[b->kind], .unit = "runs", .total = (uint64_t)terms->warmups + terms->runs};
    bool ok = progress_set(&job, 0, err);
    for (int number = -terms->warmups; ok && number < terms->runs; number++) {
        b->token_times.count = 0;
        ok = submit_all(b, err) && session_read_all(&b->work, time_event, b, err) && report_continue(err) &&
             progress_set(&job, job.done + 1, err);
        if (ok && number >= 0)
            score_run(b, number);
        submission_free(&b->work);
        for (int i = 0; i < terms->users; i++)
            image_inputs_free(&b->images[i]);
    }
    progress_end(&job);
    return ok;
}

static json_t *range_of(double *values, size_t count) {
    return json_pack("[ff]", quantile(values, count, 0), quantile(values, count, 1));
}

static json_t *describe(bench *b, uint64_t held_memory, error *err) {
    const regime_terms *t = b->terms;
    char workload[DIGEST_HEX_SIZE];
    if (!benchmark_workload_hash(b->kind, t, workload, err))
        return NULL;
    json_int_t tokens =
        (json_int_t)t->users * (counts_prompts(b->kind) ? (int)b->prompts->count : t->output_tokens);
    uint64_t peak = system_peak_memory();
    uint64_t memory = peak - MIN(held_memory, peak) + b->run->device->device_bytes;
    return json_made(
        json_pack("{ss s{ss si si si so* so*} sf sf sI si si sI si si so so}", "regime",
                  regime_names[b->kind], "workload", "sha256", workload, "prompt_tokens", t->prompt_tokens,
                  "output_tokens", t->output_tokens, "users", t->users, "image_width",
                  t->image_width ? json_integer(t->image_width) : NULL, "image_height",
                  t->image_height ? json_integer(t->image_height) : NULL, "tokens_per_second",
                  quantile(b->rates, (size_t)t->runs, 0.5), "first_token_seconds",
                  quantile(b->waits, (size_t)t->runs * (size_t)t->users, 0.5), "peak_memory",
                  (json_int_t)memory, "warmups", t->warmups, "runs", t->runs, "tokens", tokens, "checks",
                  CHECKS * t->runs * t->users, "checks_passed", b->checks_passed, "tokens_per_second_range",
                  range_of(b->rates, (size_t)t->runs), "first_token_seconds_range",
                  range_of(b->waits, (size_t)t->runs * (size_t)t->users)),
        err);
}

static bool prepare(bench *b, arena *mem, error *err) {
    const tokenizer *tok = b->run->tok;
    b->rates = ARENA_NEW(mem, double, (size_t)b->terms->runs);
    b->waits = ARENA_NEW(mem, double, (size_t)b->terms->runs *(size_t)b->terms->users);
    if (!b->rates || !b->waits)
        return fail_memory(err);
    if (!tokenizer_encode(tok, filler, strlen(filler), (encode_options){0}, &b->filler, err) ||
        !tokenizer_encode(tok, closing, strlen(closing), (encode_options){0}, &b->closing, err))
        return false;
    return (b->filler.count && b->closing.count) || fail(err, "the tokenizer makes nothing of English text");
}

json_t *benchmark_run(const char *gguf_path, const char *mmproj_path, regime kind, const regime_terms *terms,
                      backend_options options, uint64_t held_memory, error *err) {
    options.context = terms->prompt_tokens + terms->output_tokens;
    if (terms->image_width && !picture_add_context(gguf_path, mmproj_path, terms, &options.context, err))
        return NULL;
    options.cache_tokens = (int64_t)terms->users * (ROUND_UP(options.context, PAGE_TOKENS) + PAGE_TOKENS);
    options.max_outputs = terms->users;
    session_options how = {
        .backend = options,
        .no_speculation = true,
        .vision = {.path = terms->image_width ? mmproj_path : NULL, .off = !terms->image_width},
        .engine = {.max_running = terms->users, .no_prefix_cache = true}};
    system_reset_peak_memory();
    session *run = session_open(gguf_path, &how, err);
    bench b = {.run = run, .kind = kind, .terms = terms};
    arena mem = {0};
    json_t *result =
        run && prepare(&b, &mem, err) && run_all(&b, err) ? describe(&b, held_memory, err) : NULL;
    for (int i = 0; i < terms->users; i++)
        free(b.prompts[i].items);
    free(b.filler.items);
    free(b.closing.items);
    free(b.token_times.items);
    arena_free(&mem);
    session_close(run);
    return result;
}
