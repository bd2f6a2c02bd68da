#include "fake_backend.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/sample.h"

#define STATE_BYTES (PAGE_TOKENS * sizeof(uint64_t))

enum {
    MAX_REWIND = 15,
    DRAFT_ERRS_EVERY = 7,
};

typedef struct fake_state {
    int64_t reached;
    uint64_t before[MAX_REWIND + 1]; /* a ring: the hash of all tokens before each position */
} fake_state;

uint64_t fake_next_state(const fake_engine *fake, uint64_t earlier, uint64_t input) {
    return mix64(earlier + fake->setup.weights + input + 1);
}

uint64_t fake_input(int32_t token, int position, const float *input_embeds, const int32_t *mrope_positions) {
    uint64_t input = (uint64_t)token + (input_embeds ? mix64((uint64_t)*input_embeds + 1) : 0);
    for (int axis = 0; mrope_positions && axis < ROPE_AXES; axis++)
        input += mix64((uint64_t)(position - mrope_positions[axis]) << (16 * axis));
    return input;
}

void fake_logits(const fake_engine *fake, uint64_t state, int position, float *logits) {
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
    if (work->ranges && work->ranges[part - work->segments].end > part->position + part->rows)
        return fail_as(err, ERROR_FAILED, "a step ends within a bidirectional range");
    uint64_t earlier = 0;
    for (int position = 0; position < part->position; position++)
        earlier = mix64(earlier ^ *state_at(fake, part, position));
    if (fake->base.state_count && !check_state(fake, work, part, earlier, err))
        return false;
    for (int position = part->position; position < part->position + part->rows; position++, row++) {
        if (work->tokens[row] < 0 || work->tokens[row] >= FAKE_VOCABULARY)
            return fail_as(err, ERROR_FAILED, "there is no token %d", work->tokens[row]);
        if (work->residual)
            earlier = spelled_hash(work->residual + row * FAKE_WIDTH);
        uint64_t input =
            fake_input(work->tokens[row], position, work->input_embeds ? work->input_embeds[row] : NULL,
                       work->mrope_positions ? work->mrope_positions + row * ROPE_AXES : NULL);
        *state_at(fake, part, position) = fake_next_state(fake, earlier, input);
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
                                        work->sampling_params != NULL, fake->submitted - fake->collected};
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
            fake_logits(fake, hashes[row], position, own);
            if (work->sampling_params)
                fake->sampled[first + output] =
                    sample_token(&work->sampling_params[output], own, FAKE_VOCABULARY, fake->scratch);
            output++;
        }
    }
    *result = work->sampling_params ? (batch_result){.sampled = fake->sampled + first}
                                    : (batch_result){.logits = logits};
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

static bool read_page(backend *self, int page, int filled, void *bytes, error *err) {
    (void)err;
    memset(bytes, 0, self->page_bytes);
    memcpy(bytes, page_at(self, page), (size_t)filled * sizeof(uint64_t));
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

static bool read_state(backend *self, int state, int position, void *bytes, error *err) {
    const fake_state *kept = &((fake_engine *)self)->states[state];
    fake_state needed = {.reached = position};
    needed.before[position % (MAX_REWIND + 1)] = kept->before[position % (MAX_REWIND + 1)];
    memcpy(bytes, &needed, sizeof needed);
    return (position <= kept->reached && position >= kept->reached - self->state_rewind) ||
           fail_as(err, ERROR_FAILED, "a state is read at a position that it cannot go on from");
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
    free(fake->sampled);
    free(fake);
}

#define PLAIN_CALLS                                                                                          \
    .run = run, .copy_page = copy_page, .read_page = read_page, .write_page = write_page,                    \
    .copy_state = copy_state, .read_state = read_state, .write_state = write_state, .destroy = destroy

fake_engine *fake_backend_create(fake_setup setup) {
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
                      .same_bits = true,
                      .takes_ranges = true};
    snprintf(base->profile, sizeof base->profile, "%s", setup.profile ? setup.profile : "fake");
    fake->setup = setup;
    fake->gate = INT_MAX;
    size_t outputs = (size_t)base->max_outputs * FAKE_MAX_DEPTH;
    fake->pages = calloc((size_t)base->page_count, STATE_BYTES);
    fake->states = calloc((size_t)setup.states + 1, sizeof *fake->states);
    fake->logits = calloc(outputs * FAKE_VOCABULARY, sizeof *fake->logits);
    fake->hidden = calloc((size_t)base->max_rows * FAKE_WIDTH, sizeof *fake->hidden);
    fake->sampled = calloc(outputs, sizeof *fake->sampled);
    fake->device = fake->store = base;
    return fake;
}
