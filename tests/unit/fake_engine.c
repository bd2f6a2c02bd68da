#include "fake_engine.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/chain.h"
#include "backend/draw.h"
#include "engine/sampler.h"

#define STATE_BYTES (PAGE_TOKENS * sizeof(uint64_t))

enum {
    MAX_REWIND = 15,
    DRAFT_ERRS_EVERY = 7,
};

typedef struct fake_state {
    int64_t reached;
    uint64_t before[MAX_REWIND + 1]; /* a ring: the hash of all tokens before each position */
} fake_state;

/* What a row puts in its page. */
static uint64_t next_state(const fake_engine *fake, uint64_t earlier, uint64_t input) {
    return mix64(earlier + fake->setup.weights + input + 1);
}

static uint64_t input_of(int32_t token, int position, const float *given, const int32_t *places) {
    uint64_t input = (uint64_t)token + (given ? mix64((uint64_t)*given + 1) : 0);
    for (int axis = 0; places && axis < ROPE_AXES; axis++)
        input += mix64((uint64_t)(position - places[axis]) << (16 * axis));
    return input;
}

static void fill_logits(const fake_engine *fake, uint64_t state, int position, float *logits) {
    for (int token = 0; token < FAKE_VOCABULARY; token++)
        logits[token] = 8 * random_unit(&state);
    if (fake->setup.script)
        logits[fake->setup.script[position + 1]] = fake->setup.script_logit ? fake->setup.script_logit : 100;
    if (fake->is_draft && position % DRAFT_ERRS_EVERY == 0)
        logits[FAKE_WORD] = 200;
}

static uint64_t *state_at(const fake_engine *fake, const segment *part, int position) {
    return &fake->pages[part->pages[position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS];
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

static bool check_state(const fake_engine *fake, const batch *work, const segment *part, uint64_t earlier,
                        error *err) {
    for (const segment *other = work->segments; other < part; other++)
        if (other->state == part->state)
            return fail_as(err, ERROR_FAILED, "a state is shared");
    fake_state *state = &fake->states[part->state];
    if (!part->position)
        *state = (fake_state){0};
    bool in_reach =
        part->position <= state->reached && part->position >= state->reached - fake->base.state_rewind;
    return (in_reach && state->before[part->position % (MAX_REWIND + 1)] == earlier) ||
           fail_as(err, ERROR_FAILED, "position %d has the wrong state, which reached %d", part->position,
                   (int)state->reached);
}

static void spell_hash(uint64_t hash, float *row) {
    for (int i = 0; i < FAKE_WIDTH; i++)
        row[i] = (float)(hash >> (16 * i) & 0xffff);
}

static uint64_t spelled_hash(const float *row) {
    uint64_t hash = 0;
    for (int i = 0; i < FAKE_WIDTH; i++)
        hash |= (uint64_t)row[i] << (16 * i);
    return hash;
}

/* Runs the segment whose first row is `row`, and leaves each row's hash in `hashes`. */
static bool run_segment(fake_engine *fake, const batch *work, const segment *part, int row, uint64_t *hashes,
                        error *err) {
    if (shares_written_page(work, part))
        return fail_as(err, ERROR_FAILED, "a page is written while it is shared");
    uint64_t earlier = 0;
    for (int position = 0; position < part->position; position++)
        earlier = mix64(earlier ^ *state_at(fake, part, position));
    if (fake->base.state_count && !check_state(fake, work, part, earlier, err))
        return false;
    for (int position = part->position; position < part->position + part->rows; position++, row++) {
        if (work->tokens[row] < 0 || work->tokens[row] >= FAKE_VOCABULARY)
            return fail_as(err, ERROR_FAILED, "there is no token %d", work->tokens[row]);
        if (work->stream)
            earlier = spelled_hash(work->stream + row * FAKE_WIDTH);
        uint64_t input = input_of(work->tokens[row], position, work->given ? work->given[row] : NULL,
                                  work->places ? work->places + row * ROPE_AXES : NULL);
        *state_at(fake, part, position) = next_state(fake, earlier, input);
        hashes[row] = earlier = mix64(earlier ^ *state_at(fake, part, position));
        if (fake->base.state_count) {
            fake_state *state = &fake->states[part->state];
            state->reached = MAX(state->reached, position + 1);
            state->before[(position + 1) % (MAX_REWIND + 1)] = earlier;
        }
    }
    return true;
}

static bool pass_gate(fake_engine *fake, const batch *work, error *err) {
    int step = fake->entered;
    if (step < FAKE_LOGGED_STEPS)
        fake->steps[step] = (fake_step){work->rows, work->segment_count, work->output_count,
                                        work->draws != NULL, fake->submitted - fake->collected};
    fake->entered++;
    while (fake->gate <= step)
        fake_pause_briefly();
    if (fake->broken || work->rows > fake->base.max_rows || work->output_count > fake->base.max_outputs)
        return fail_as(err, ERROR_FAILED, "the fake device %s",
                       fake->broken ? "fell off the bus" : "got too large a batch");
    fake->rows += work->rows;
    return true;
}

static bool run(backend *self, const batch *work, batch_result *result, error *err) {
    fake_engine *fake = (fake_engine *)self;
    if (!pass_gate(fake, work, err))
        return false;
    int first = fake->submitted % FAKE_MAX_DEPTH * self->max_outputs, row = 0, output = 0;
    float *logits = fake->logits + first * FAKE_VOCABULARY;
    uint64_t hashes[FAKE_CONTEXT] = {0};
    for (const segment *part = work->segments; part < work->segments + work->segment_count; part++) {
        if (!run_segment(fake, work, part, row, hashes, err))
            return false;
        for (int position = part->position; position < part->position + part->rows; position++, row++) {
            spell_hash(hashes[row], fake->hidden + (fake->is_draft ? output : row) * FAKE_WIDTH);
            if (output == work->output_count || work->outputs[output] != row)
                continue;
            float *own = logits + output * FAKE_VOCABULARY;
            fill_logits(fake, hashes[row], position, own);
            if (work->draws)
                fake->drawn[first + output] =
                    draw_token(&work->draws[output], own, FAKE_VOCABULARY, fake->scratch);
            output++;
        }
    }
    *result = work->draws ? (batch_result){.drawn = fake->drawn + first} : (batch_result){.logits = logits};
    result->hidden = work->wants_hidden ? fake->hidden : NULL;
    return true;
}

static bool submit(backend *self, const batch *work, error *err) {
    fake_engine *fake = (fake_engine *)self;
    if (fake->submitted - fake->collected == self->depth)
        return fail_as(err, ERROR_FAILED, "too many batches are in flight");
    bool ok = run(self, work, &fake->results[fake->submitted % FAKE_MAX_DEPTH], err);
    fake->submitted++;
    return ok;
}

static bool collect(backend *self, batch_result *result, error *err) {
    fake_engine *fake = (fake_engine *)self;
    *result = fake->results[fake->collected++ % FAKE_MAX_DEPTH];
    return fake->collected <= fake->submitted || fail_as(err, ERROR_FAILED, "nothing is in flight");
}

static uint64_t *page_at(backend *self, int page) {
    return ((fake_engine *)self)->pages + page * PAGE_TOKENS;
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

static bool copy_state(backend *self, int to, int from, error *err) {
    fake_state *states = ((fake_engine *)self)->states;
    states[to] = states[from];
    return to != from || fail_as(err, ERROR_FAILED, "a state is copied onto itself");
}

static bool read_state(backend *self, int state, void *bytes, error *err) {
    (void)err;
    memcpy(bytes, &((fake_engine *)self)->states[state], sizeof(fake_state));
    return true;
}

static bool write_state(backend *self, int state, const void *bytes, error *err) {
    (void)err;
    memcpy(&((fake_engine *)self)->states[state], bytes, sizeof(fake_state));
    return true;
}

static void destroy(backend *self) {
    fake_engine *fake = (fake_engine *)self;
    free(fake->pages);
    free(fake->states);
    free(fake->logits);
    free(fake->hidden);
    free(fake->drawn);
    free(fake);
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

#define PLAIN_CALLS                                                                                          \
    .run = run, .copy_page = copy_page, .read_page = read_page, .write_page = write_page,                    \
    .copy_state = copy_state, .read_state = read_state, .write_state = write_state, .destroy = destroy

static fake_engine *make_backend(fake_setup setup) {
    static const backend_calls plain = {PLAIN_CALLS},
                               piped = {PLAIN_CALLS, .submit = submit, .collect = collect};
    require(setup.rewind <= MAX_REWIND && setup.depth <= FAKE_MAX_DEPTH);
    fake_engine *fake = calloc(1, sizeof *fake);
    require(fake);
    backend *base = &fake->base;
    *base = (backend){.calls = setup.depth ? &piped : &plain,
                      .context = FAKE_CONTEXT,
                      .max_rows = setup.max_rows ? setup.max_rows : 64,
                      .max_outputs = setup.max_outputs ? setup.max_outputs : 32,
                      .page_count = setup.pages ? setup.pages : 256,
                      .page_bytes = STATE_BYTES + setup.page_padding,
                      .state_count = setup.states,
                      .state_bytes = setup.states ? sizeof(fake_state) : 0,
                      .state_rewind = setup.rewind,
                      .depth = setup.depth,
                      .same_bits = true};
    snprintf(base->profile, sizeof base->profile, "%s", setup.profile ? setup.profile : "fake");
    fake->setup = setup;
    fake->gate = INT_MAX;
    size_t outputs = (size_t)base->max_outputs * FAKE_MAX_DEPTH;
    fake->pages = calloc((size_t)base->page_count, STATE_BYTES);
    fake->states = calloc((size_t)setup.states + 1, sizeof *fake->states);
    fake->logits = calloc(outputs * FAKE_VOCABULARY, sizeof *fake->logits);
    fake->hidden = calloc((size_t)base->max_rows * FAKE_WIDTH, sizeof *fake->hidden);
    fake->drawn = calloc(outputs, sizeof *fake->drawn);
    fake->store = base;
    return fake;
}

static engine_draft add_draft(fake_engine *fake) {
    fake_setup setup = fake->setup;
    setup.states = setup.draft_has_states ? (setup.states ? setup.states : 16) : 0;
    setup.depth = 0;
    fake->draft = make_backend(setup);
    fake->draft->is_draft = true;
    fake->store = chain_create(&fake->draft->base, &fake->base, NULL);
    require(fake->store);
    return (engine_draft){&fake->draft->base, FAKE_VOCABULARY,
                          setup.drafts == FAKE_DRAFT_HEAD ? FAKE_WIDTH : 0};
}

fake_engine *fake_try_open(fake_setup setup, error *err) {
    fake_engine *fake = make_backend(setup);
    fake->tok = make_tokenizer();
    engine_draft draft = setup.drafts ? add_draft(fake) : (engine_draft){0};
    engine_model parts = {.device = &fake->base,
                          .draft = draft,
                          .store = fake->store,
                          .given_width = 1,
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
    backend_destroy(fake->store);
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

static bool advance_image(image_source *self, const float **rows, error *err) {
    fake_image *image = (fake_image *)self;
    if (image->slices < 3)
        image->slices++;
    *rows = image->slices == 3 ? image->rows : NULL;
    return !image->broken || fail_as(err, ERROR_USAGE, "the image is torn");
}

static void retain_image(image_source *self) {
    ((fake_image *)self)->users++;
}

static void release_image(image_source *self) {
    ((fake_image *)self)->users--;
}

image_span fake_image_at(fake_image *image, uint8_t seed, int start, int height, int width) {
    *image = (fake_image){.source = {advance_image, retain_image, release_image}};
    require(height * width <= (int)COUNT_OF(image->rows));
    for (size_t i = 0; i < COUNT_OF(image->rows); i++)
        image->rows[i] = (float)(seed * COUNT_OF(image->rows) + i);
    return (image_span){start, height, width, .identity.bytes[31] = seed, .source = &image->source};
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

/* The inputs of a request's rows, a position at a time. */
typedef struct walk {
    const image_span *image, *end;
    int32_t place;
} walk;

static uint64_t next_input(walk *at, int32_t token, int position) {
    const image_span *image = at->image;
    int32_t place = at->place;
    if (image == at->end || position < image->start) {
        at->place++;
        return input_of(token, position, NULL, (int32_t[]){place, place, place});
    }
    int index = position - image->start, y = index / image->width, x = index % image->width;
    if (y == image->height - 1 && x == image->width - 1) {
        at->place += MAX(image->height, image->width);
        at->image++;
    }
    return input_of(token, position, &((fake_image *)image->source)->rows[index],
                    (int32_t[]){place, place + y, place + x});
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
    walk at = {request->images,
               request->image_count ? request->images + request->image_count : request->images, 0};
    for (int next = 1; next < size; next++) {
        earlier = mix64(earlier ^ next_state(fake, earlier, next_input(&at, tokens[next - 1], next - 1)));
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

generation *fake_block(fake_engine *fake) {
    int step = fake->entered;
    fake->gate = step;
    engine_request request = fake_request((int32_t[]){FAKE_WORD}, 1, 1);
    generation *gen = fake_submit(fake, &request);
    fake_run_until(fake, step);
    return gen;
}

void fake_check_together(fake_engine *fake, const engine_request *requests, int count) {
    generation *gens[16], *blocker = fake_block(fake);
    transcript *got = calloc((size_t)count, sizeof *got);
    require(got);
    for (int i = 0; i < count; i++)
        gens[i] = fake_submit(fake, &requests[i]);
    fake_run_on(fake);
    fake_finish(blocker);
    for (int ended = 0; ended < count;) {
        engine_event event;
        int index = generation_read_any(gens, count, 100, &event);
        require(index >= 0);
        transcript_add(&got[index], &event);
        ended += event.kind == EVENT_END;
    }
    assert_int_equal(generation_read_any(gens, count, 0.001, &(engine_event){0}), -1);
    for (int i = 0; i < count; i++) {
        assert_correct(fake, &requests[i], &got[i]);
        generation_release(gens[i]);
    }
    free(got);
}

int fake_after_restart(fake_setup setup, engine_request request) {
    fake_engine *fake = fake_open(setup);
    int cached = fake_check(fake, request);
    assert_int_equal(engine_get_stats(fake->engine).disk_tokens, cached);
    fake_close(fake);
    return cached;
}
