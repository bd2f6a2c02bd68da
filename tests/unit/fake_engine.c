#include "fake_engine.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/draw.h"
#include "engine/sampler.h"

#define STATE_BYTES (PAGE_TOKENS * sizeof(uint64_t))

static uint64_t next_state(const fake_engine *fake, uint64_t earlier, int32_t token) {
    return mix64(earlier + fake->setup.weights + (uint64_t)token + 1);
}

static void fill_logits(const fake_engine *fake, uint64_t state, int position, float *logits) {
    for (int token = 0; token < FAKE_VOCABULARY; token++)
        logits[token] = 8 * random_unit(&state);
    if (fake->setup.script)
        logits[fake->setup.script[position + 1]] = 100;
}

static uint64_t *state_at(const fake_engine *fake, const segment *part, int position) {
    return &fake->states[part->pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS];
}

static bool shares_written_page(const batch *work, const segment *writer) {
    for (int index = writer->position / PAGE_TOKENS; index * PAGE_TOKENS < writer->position + writer->rows;
         index++)
        for (const segment *other = work->segments; other < work->segments + work->segment_count; other++)
            for (int i = 0; i * PAGE_TOKENS < other->position + other->rows; i++)
                if (other->pages[i] == writer->pages[index] && (other != writer || i != index))
                    return true;
    return false;
}

static bool run(backend *self, const batch *work, batch_result *result, error *err) {
    fake_engine *fake = (fake_engine *)self;
    int step = fake->entered;
    if (step < FAKE_LOGGED_STEPS)
        fake->steps[step] =
            (fake_step){work->rows, work->segment_count, work->output_count, work->draws != NULL};
    fake->entered++;
    while (fake->gate <= step)
        fake_pause_briefly();
    if (fake->broken || work->rows > self->max_rows || work->output_count > self->max_outputs)
        return fail_as(err, ERROR_FAILED, "the fake device %s",
                       fake->broken ? "fell off the bus" : "got too large a batch");
    fake->rows += work->rows;
    int row = 0, output = 0;
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        if (shares_written_page(work, part))
            return fail_as(err, ERROR_FAILED, "a page is written while it is shared");
        uint64_t earlier = 0;
        for (int position = 0; position < part->position + part->rows; position++) {
            uint64_t *state = state_at(fake, part, position);
            if (position >= part->position)
                *state = next_state(fake, earlier, work->tokens[row++]);
            earlier = mix64(earlier ^ *state);
            if (output == work->output_count || work->outputs[output] != row - 1 || position < part->position)
                continue;
            float *logits = fake->logits + output * FAKE_VOCABULARY;
            fill_logits(fake, earlier, position, logits);
            if (work->draws)
                fake->drawn[output] =
                    draw_token(&work->draws[output], logits, FAKE_VOCABULARY, fake->scratch);
            output++;
        }
    }
    *result = work->draws ? (batch_result){.drawn = fake->drawn} : (batch_result){.logits = fake->logits};
    return true;
}

static uint64_t *page_at(backend *self, int page) {
    return ((fake_engine *)self)->states + page * PAGE_TOKENS;
}

static bool copy_page(backend *self, int to, int from, error *err) {
    memmove(page_at(self, to), page_at(self, from), STATE_BYTES);
    return to != from || fail_as(err, ERROR_FAILED, "a page is copied onto itself");
}

static bool read_page(backend *self, int page, void *bytes, error *err) {
    (void)err;
    memset(bytes, 0, self->page_bytes);
    memcpy(bytes, page_at(self, page), STATE_BYTES);
    return true;
}

static bool write_page(backend *self, int page, const void *bytes, error *err) {
    (void)err;
    memcpy(page_at(self, page), bytes, STATE_BYTES);
    return true;
}

static tokenizer *make_tokenizer(void) {
    char names[256][8];
    meta_string tokens[FAKE_VOCABULARY] = {[FAKE_END] = {"</s>", 4}, {"<|tool|>", 8}, {"hello", 5}};
    int32_t kinds[FAKE_VOCABULARY] = {[FAKE_END] = TOKEN_CONTROL, TOKEN_CONTROL, TOKEN_NORMAL};
    float scores[FAKE_VOCABULARY] = {0};
    for (int byte = 0; byte < 256; byte++) {
        tokens[byte] =
            (meta_string){names[byte], (size_t)snprintf(names[byte], sizeof *names, "<0x%02X>", byte)};
        kinds[byte] = TOKEN_BYTE;
    }
    metadata meta = {0};
    meta_set_string(&meta, "tokenizer.ggml.model", "llama");
    meta_set_array(&meta, "tokenizer.ggml.tokens", META_STRING, tokens, FAKE_VOCABULARY);
    meta_set_array(&meta, "tokenizer.ggml.token_type", META_I32, kinds, FAKE_VOCABULARY);
    meta_set_array(&meta, "tokenizer.ggml.scores", META_F32, scores, FAKE_VOCABULARY);
    meta_set_u32(&meta, "tokenizer.ggml.eos_token_id", FAKE_END);
    error err;
    tokenizer *tok = tokenizer_load(&meta, &err);
    assert_ok(tok, &err);
    meta_free(&meta);
    return tok;
}

fake_engine *fake_try_open(fake_setup setup, error *err) {
    static const backend_calls calls = {
        .run = run, .copy_page = copy_page, .read_page = read_page, .write_page = write_page};
    fake_engine *fake = calloc(1, sizeof *fake);
    require(fake);
    backend *base = &fake->base;
    *base = (backend){.calls = &calls,
                      .context = FAKE_CONTEXT,
                      .max_rows = setup.max_rows ? setup.max_rows : 64,
                      .max_outputs = setup.max_outputs ? setup.max_outputs : 32,
                      .page_count = setup.pages ? setup.pages : 256,
                      .page_bytes = STATE_BYTES + setup.page_padding,
                      .same_bits = true};
    snprintf(base->profile, sizeof base->profile, "%s", setup.profile ? setup.profile : "fake");
    fake->setup = setup;
    fake->gate = INT_MAX;
    fake->tok = make_tokenizer();
    fake->states = calloc((size_t)base->page_count, STATE_BYTES);
    fake->logits = calloc((size_t)base->max_outputs * FAKE_VOCABULARY, sizeof *fake->logits);
    fake->drawn = calloc((size_t)base->max_outputs, sizeof *fake->drawn);
    engine_model parts = {.device = base,
                          .tok = fake->tok,
                          .vocabulary = FAKE_VOCABULARY,
                          .input_names = setup.input_names,
                          .input_count = setup.input_count,
                          .needs_whole_input = setup.needs_whole_input};
    memcpy(parts.weights.bytes, &setup.weights, sizeof setup.weights);
    fake->engine = engine_create(&parts, &setup.options, err);
    if (fake->engine)
        return fake;
    fake_close(fake);
    return NULL;
}

fake_engine *fake_open(fake_setup setup) {
    error err;
    fake_engine *fake = fake_try_open(setup, &err);
    assert_ok(fake, &err);
    return fake;
}

void fake_close(fake_engine *fake) {
    fake_run_on(fake);
    engine_destroy(fake->engine);
    tokenizer_free(fake->tok);
    free(fake->states);
    free(fake->logits);
    free(fake->drawn);
    free(fake);
}

void fake_pause_briefly(void) {
    usleep(200);
}

void fake_run_until(fake_engine *fake, int step) {
    fake->gate = step;
    while (fake->entered <= step)
        fake_pause_briefly();
}

void fake_run_on(fake_engine *fake) {
    fake->gate = INT_MAX;
}

int32_t *fake_prompt(uint64_t seed, int size) {
    static int32_t prompts[64][FAKE_CONTEXT + 1];
    static size_t made;
    int32_t *prompt = prompts[made++ % COUNT_OF(prompts)];
    prompt[0] = (int32_t)(seed % 256);
    for (int i = 1; i < size; i++)
        prompt[i] = (int32_t)(random_next(&seed) % 256);
    return prompt;
}

engine_request fake_request(const int32_t *prompt, int size, int max_tokens) {
    engine_request request = {.prompt = prompt,
                              .prompt_size = (size_t)size,
                              .max_tokens = max_tokens,
                              .sampling = sampling_defaults(&(metadata){.failed = false}),
                              .ignore_eos = true,
                              .logprobs = true,
                              .top_logprobs = 3};
    request.sampling.seed = 7;
    return request;
}

generation *fake_submit(fake_engine *fake, const engine_request *request) {
    error err;
    generation *gen = engine_submit(fake->engine, request, &err);
    assert_ok(gen, &err);
    return gen;
}

void transcript_add(transcript *so_far, const engine_event *event) {
    size_t length = strlen(so_far->text);
    snprintf(so_far->text + length, sizeof so_far->text - length, "%s",
             event->text.data ? event->text.data : "");
    if (event->kind == EVENT_END) {
        so_far->end = *event;
        return;
    }
    so_far->tokens[so_far->count++] = event->token;
    so_far->hash = fnv1a(so_far->hash, &event->kind, sizeof event->kind);
    so_far->hash = fnv1a(so_far->hash, &event->token, sizeof event->token);
    so_far->hash = fnv1a(so_far->hash, &event->logprob, sizeof event->logprob);
    so_far->hash = fnv1a(so_far->hash, event->top, (size_t)event->top_count * sizeof *event->top);
}

transcript fake_finish(generation *gen) {
    transcript all = {0};
    for (engine_event event; all.end.kind != EVENT_END; transcript_add(&all, &event))
        require(generation_read(gen, 100, &event));
    if (all.end.finish == FINISH_FAILED)
        fail_msg("%s", all.end.failure);
    generation_release(gen);
    return all;
}

/* For a request with ignore_eos and without stops. */
static transcript expect(const fake_engine *fake, const engine_request *request) {
    int prompt_size = (int)request->prompt_size;
    int size = MIN(prompt_size + request->max_tokens, engine_context(fake->engine));
    int32_t tokens[FAKE_CONTEXT];
    memcpy(tokens, request->prompt, request->prompt_size * sizeof *tokens);
    sampler s;
    require(sampler_init(&s, FAKE_VOCABULARY, NULL));
    transcript all = {0};
    if (request->prompt_logprobs)
        transcript_add(&all, &(engine_event){.kind = EVENT_PROMPT, .token = tokens[0], .logprob = NAN});
    uint64_t earlier = 0;
    for (int next = 1; next < size; next++) {
        earlier = mix64(earlier ^ next_state(fake, earlier, tokens[next - 1]));
        bool in_prompt = next < prompt_size;
        if (in_prompt && !request->prompt_logprobs)
            continue;
        float logits[FAKE_VOCABULARY];
        fill_logits(fake, earlier, next - 1, logits);
        if (!in_prompt)
            tokens[next] = sampler_pick(&s, &request->sampling, (history){tokens, prompt_size, next}, logits);
        engine_event event = {.kind = in_prompt ? EVENT_PROMPT : EVENT_TOKEN, .token = tokens[next]};
        if (in_prompt || request->logprobs)
            sampler_score(&s, logits, request->top_logprobs, &event);
        transcript_add(&all, &event);
    }
    sampler_free(&s);
    return all;
}

void assert_correct(const fake_engine *fake, const engine_request *request, const transcript *got) {
    transcript wanted = expect(fake, request);
    assert_int_equal(got->count, wanted.count);
    assert_memory_equal(got->tokens, wanted.tokens, sizeof wanted.tokens);
    assert_int_equal(got->hash, wanted.hash);
    assert_int_equal(got->end.finish, FINISH_LENGTH);
    assert_int_equal(got->end.counts.prompt, request->prompt_size);
    assert_int_equal(got->end.counts.generated,
                     got->count - (request->prompt_logprobs ? request->prompt_size : 0));
}

int fake_check(fake_engine *fake, engine_request request) {
    transcript got = fake_finish(fake_submit(fake, &request));
    assert_correct(fake, &request, &got);
    return got.end.counts.cached;
}
