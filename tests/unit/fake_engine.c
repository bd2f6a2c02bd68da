#include "fake_engine.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "backend/chain.h"
#include "backend/sample.h"
#include "base/util.h"
#include "engine/sampler.h"
#include "fake_backend.h"
#include "overlapping.h"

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

static engine_draft add_draft(fake_engine *fake) {
    fake_setup setup = fake->setup;
    setup.states = setup.draft_has_states ? (setup.states ? setup.states : 16) : 0;
    setup.depth = 0;
    setup.profile = setup.draft_profile;
    fake->draft = fake_backend_create(setup);
    fake->draft->is_draft = true;
    backend *scoring = overlapping_create(&fake->draft->base, FAKE_VOCABULARY, NULL);
    require(scoring);
    fake->store = chain_create(scoring, fake->device, NULL);
    require(fake->store);
    return (engine_draft){scoring, FAKE_VOCABULARY, setup.drafts == FAKE_DRAFT_HEAD ? FAKE_WIDTH : 0};
}

fake_engine *fake_try_open(fake_setup setup, error *err) {
    fake_engine *fake = fake_backend_create(setup);
    fake->tok = make_tokenizer();
    if (setup.overlaps)
        fake->device = fake->store = overlapping_create(&fake->base, FAKE_VOCABULARY, NULL);
    require(fake->device);
    engine_draft draft = setup.drafts ? add_draft(fake) : (engine_draft){0};
    engine_model parts = {.device = fake->device,
                          .draft = draft,
                          .store = fake->store,
                          .input_embeds_width = 1,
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
    *image = (fake_image){.source = {NULL, advance_image, retain_image, release_image}};
    require(height * width <= (int)COUNT_OF(image->rows));
    size_t first = seed * COUNT_OF(image->rows);
    for (size_t i = 0; i < COUNT_OF(image->rows); i++)
        image->rows[i] = (float)(first + i);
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
        return fake_input(token, position, NULL, (int32_t[]){place, place, place});
    }
    int index = position - image->start, y = index / image->width, x = index % image->width;
    if (y == image->height - 1 && x == image->width - 1) {
        at->place += MAX(image->height, image->width);
        at->image++;
    }
    return fake_input(token, position, &((fake_image *)image->source)->rows[index],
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
        earlier =
            mix64(earlier ^ fake_next_state(fake, earlier, next_input(&at, tokens[next - 1], next - 1)));
        bool in_prompt = next < prompt_size;
        if (in_prompt && !request->prompt_logprobs)
            continue;
        float logits[FAKE_VOCABULARY];
        fake_logits(fake, earlier, next - 1, logits);
        sample_params how = sampling_at(&request->sampling, next - prompt_size);
        history past = {.tokens = tokens, .prompt_size = prompt_size, .size = next};
        sample_request edited = {
            .edits = s.edits, .edit_count = in_prompt ? 0 : sampler_list_edits(&s, &request->sampling, past)};
        if (!in_prompt)
            tokens[next] = sample_as_requested(&how, &edited, logits, FAKE_VOCABULARY, s.scratch, NULL);
        engine_event event = {.kind = in_prompt ? EVENT_PROMPT : EVENT_TOKEN, .token = tokens[next]};
        if (in_prompt || request->logprobs) {
            token_scores scores = {0};
            sample_score(logits, FAKE_VOCABULARY, tokens[next], request->top_logprobs, &scores);
            event.logprob = scores.logprob;
            event.top_count = scores.top_count;
            memcpy(event.top, scores.top, sizeof scores.top);
        }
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

void fake_assert_reuse(fake_setup setup, const char *folder, const engine_request *requests,
                       const int *expected, size_t count) {
    fake_engine *fake = fake_open(setup);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(fake_check(fake, requests[i]), expected[i]);
    fake_close(fake);
    setup.options.cache_dir = scratch_path(folder);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(fake_after_restart(setup, requests[i]), expected[i]);
}
