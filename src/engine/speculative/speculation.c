#include "engine/speculative/speculation.h"

#include <string.h>

#include "base/util.h"

/* Costs are in units of the time that a sequence's token takes in a plain step. */
#define USUAL_ROW_COST 0.25
#define PRIOR_ROWS 8.0     /* the weight of that prior, in measured rows */
#define TIMING_MEMORY 0.99 /* the decay of measured rows after each step */
#define LEAST_ROW_COST 0.04
#define REPLAY_FACTOR 1.5 /* with recurrent layers, the good part of a bad draft is computed twice */
#define MOST_REPLAY_COST 0.6
#define LANDING_COST 0.03 /* of waiting for a step before the next is planned */
#define LEAST_GAIN 1.05   /* below this, the estimates' errors would decide */

#define USUAL_CHANCE 0.7f /* that a drafter's token is right */

enum {
    DEFAULT_DRAFT = 16,
    KEPT_LEAD = 32,     /* cached tokens that are kept again, for a match to end in */
    USUAL_REPLAYED = 4, /* a sequence with more rows to recompute gets a new draft only if they are cheap */
    MEASURE_EVERY = 64, /* after this many steps with drafts, one goes without */
};

speculator speculator_of(const engine_options *options, drafter *model, bool overlapped) {
    int most = MIN(options->max_draft > 0 ? options->max_draft : DEFAULT_DRAFT, ENGINE_MAX_DRAFT);
    return (speculator){.uses_text = !options->no_ngram_draft,
                        .overlapped = overlapped,
                        .model = model,
                        .least = options->min_draft,
                        .most = most};
}

void speculator_free(speculator *self) {
    ngram_corpus_free(&self->corpus);
}

/* What came from the prefix cache was kept with an earlier request. */
void speculator_remember(speculator *self, const sequence *seq) {
    int first = MAX(seq->counts.cached - KEPT_LEAD, 0);
    if (self->uses_text && seq->table.cache_namespace && seq->counts.generated)
        ngram_corpus_add(&self->corpus, seq->table.cache_namespace->number, seq->tokens + first,
                         seq->size - first);
}

typedef struct offer {
    int count;
    double speed; /* tokens in a unit of time */
} offer;

/* The length of draft that gives the most tokens in a given time. */
static offer best_offer(const float *chances, int count, int least, double cost) {
    offer best = {0, LEAST_GAIN};
    double tokens = 1, reach = 1;
    for (int length = 1; length <= count; length++) {
        reach *= chances[length - 1];
        tokens += reach;
        double speed = tokens / (1 + length * cost);
        if (length <= least || speed > best.speed)
            best = (offer){length, speed};
    }
    return best;
}

static bool needs_backup(const scheduler *s) {
    return s->states->count && !s->store->state_rewind;
}

/* The cost of verifying one draft token. It is near 1 when the step is compute-bound already, and then no
 * draft pays. Prefill's cost a row is only a first guess: in a small step a row may hide behind the reading
 * of the weights, or bring in more experts. */
static double row_cost(const speculator *self, const scheduler *s, const sequence *seq) {
    double cost = USUAL_ROW_COST, prompt_row = scheduler_row_seconds(s, seq->size);
    if (self->plain_seconds > 0) {
        double guess = prompt_row > 0 ? MIN(prompt_row / self->plain_seconds, cost) : cost;
        cost = (self->extra_seconds / self->plain_seconds + PRIOR_ROWS * guess) /
               (self->extra_rows + PRIOR_ROWS);
    }
    cost = MAX(cost * s->step.decode_count, LEAST_ROW_COST);
    return needs_backup(s) ? cost * REPLAY_FACTOR : cost;
}

/* Confidences that are unknown have a class of their own. */
static const struct {
    float confidence, chance;
} classes[CONFIDENCE_CLASSES] = {
    {-1, USUAL_CHANCE}, {0, 0.35f}, {0.25f, 0.55f}, {0.5f, 0.75f}, {0.8f, 0.95f}};

static int class_of(float confidence) {
    int index = CONFIDENCE_CLASSES - 1;
    while (index && !(confidence >= classes[index].confidence))
        index--;
    return index;
}

static void learn_from_last_draft(speculator *self, model_draft *last) {
    for (int i = 0; i < last->checked; i++) {
        acceptance_rate_add(&last->acceptance_rate, i < last->accepted);
        acceptance_rate_add(&self->by_confidence[class_of(last->confidences[i])], i < last->accepted);
    }
    if (!last->checked)
        acceptance_rate_fade(&last->acceptance_rate); /* so that an idle drafter is tried again */
    last->checked = 0;
}

/* The count is larger than the best on average, so that a confident drafter can go on. judge_token() cuts it.
 */
static offer drafter_offer(speculator *self, model_draft *next, int most, double cost) {
    learn_from_last_draft(self, next);
    float chances[ENGINE_MAX_DRAFT], chance = acceptance_rate_estimate(&next->acceptance_rate, USUAL_CHANCE);
    for (int i = 0; i < most; i++)
        chances[i] = chance;
    double drafting = self->plain_seconds > 0 ? drafter_step_seconds(self->model) / self->plain_seconds : 0;
    offer best = best_offer(chances, most, self->least, cost + drafting);
    next->reach = 1;
    next->least_to_check = (float)(best.speed * cost);
    next->least_to_go_on = (float)(best.speed * (cost + drafting)) / chance;
    best.count = best.count ? MIN(2 * best.count + 2, most) : 0;
    return best;
}

static int longest_draft(const speculator *self, const scheduler *s, const sequence *seq) {
    const backend *compute = s->device;
    int most = MIN(self->most, MIN(seq->request.max_tokens - seq->counts.generated, seq->room) - 1);
    most = MIN(most, MIN(compute->max_rows - s->step.rows, compute->max_outputs - s->step.outputs));
    if (seq->size <= compute->short_context)
        most = MIN(most, compute->short_context - seq->size);
    bool is_behind = seq->rows > USUAL_REPLAYED && seq->rows * row_cost(self, s, seq) > MOST_REPLAY_COST;
    if (needs_backup(s))
        return states_available(s->states) && !is_behind ? most : 0;
    return s->states->count ? MIN(most, s->store->state_rewind) : most;
}

static void set_draft_count(scheduler *s, sequence *seq, int count) {
    s->step.rows += count - seq->draft_count;
    s->step.outputs += count - seq->draft_count;
    seq->draft_count = count;
}

/* Tokens that may follow a sequence's, with the chance of each if those before it are right. */
typedef struct guess {
    int32_t tokens[ENGINE_MAX_DRAFT + 1];
    float chances[ENGINE_MAX_DRAFT + 1];
    int count;
} guess;

/* A guess that starts with a token in flight is drafted from its second on, and only if the first is right.
 */
static offer guess_offer(const speculator *self, const guess *text, int in_flight, double cost) {
    offer best = best_offer(text->chances + in_flight, text->count - in_flight, self->least, cost);
    if (best.count && in_flight)
        best.speed = 1 + (best.speed - 1) * text->chances[0];
    return best;
}

/* The better of what the grammar forces and what n-grams suggest. It is left in the sequence's draft. */
static offer text_offer(const speculator *self, sequence *seq, int most, double cost) {
    if (!self->uses_text || most <= 0)
        return (offer){0};
    int in_flight = seq->carried != 0;
    guess forced, seen;
    forced.count = forced_draft_propose(&seq->forced_draft, seq->grammar_sampler, seq->tokens, seq->size,
                                        most + in_flight, forced.tokens, forced.chances);
    if (seq->table.cache_namespace) {
        seq->ngram_draft.corpus = &self->corpus;
        seq->ngram_draft.owner = seq->table.cache_namespace->number;
    }
    seen.count = ngram_draft_propose(&seq->ngram_draft, seq->tokens, seq->size,
                                     seq->counts.prompt + seq->request.max_tokens, most + in_flight,
                                     seen.tokens, seen.chances);
    offer of_forced = guess_offer(self, &forced, in_flight, cost),
          best = guess_offer(self, &seen, in_flight, cost);
    bool is_forced = of_forced.count && (!best.count || of_forced.speed > best.speed);
    best = is_forced ? of_forced : best;
    memcpy(seq->draft, (is_forced ? &forced : &seen)->tokens, (size_t)best.count * sizeof *seq->draft);
    return best;
}

static bool add_draft(speculator *self, scheduler *s, sequence *seq, error *err) {
    double cost = row_cost(self, s, seq);
    int most = longest_draft(self, s, seq);
    offer best = text_offer(self, seq, most, cost);
    offer other = self->model ? drafter_offer(self, &seq->model_draft, most, cost) : (offer){0};
    seq->model_draft.asked = other.count && (!best.count || other.speed > best.speed);
    int count = seq->model_draft.asked ? other.count : best.count;
    if (!count || !pages_reserve(s->pool, &seq->table, seq->size + count))
        return true;
    set_draft_count(s, seq, count);
    return !needs_backup(s) || states_back_up(s->states, &seq->state, err);
}

/* The length of a draft, now that the drafter has sampled its token number `index`. */
static int judge_token(const speculator *self, sequence *seq, int index) {
    model_draft *draft = &seq->model_draft;
    int kind = class_of(draft->confidences[index]);
    float chance = acceptance_rate_estimate(&self->by_confidence[kind], classes[kind].chance);
    draft->reach *= chance;
    if (index >= self->least && draft->reach < draft->least_to_check) {
        acceptance_rate_add(&draft->acceptance_rate, chance);
        return index;
    }
    return index + 1 >= self->least && draft->reach < draft->least_to_go_on ? index + 1 : seq->draft_count;
}

static bool run_drafter(speculator *self, scheduler *s, error *err) {
    for (int index = 0;; index++) {
        sequence *seq = s->list;
        while (seq && !drafter_is_asked(seq, index))
            seq = seq->next;
        if (!seq)
            return true;
        if (!drafter_draft(self->model, seq, index, err))
            return false;
        for (; seq; seq = seq->next) {
            if (!drafter_is_asked(seq, index))
                continue;
            set_draft_count(s, seq, judge_token(self, seq, index));
            if (seq->draft_count <= index + 1 && !drafter_undo(self->model, seq, err))
                return false;
            if (!seq->draft_count)
                states_settle(s->states, &seq->state, false);
        }
    }
}

static bool is_time_for_drafts(const speculator *self, const step_plan *step) {
    bool measured = self->since_plain < MEASURE_EVERY && step->decode_count <= 2 * self->plain_rows &&
                    2 * step->rows >= self->plain_rows;
    return self->least || (measured && !step->prefill_rows);
}

static bool takes_draft(const sequence *seq) {
    return seq->status == SEQUENCE_DECODING && !seq->in_flight && seq->rows &&
           seq->rows == sequence_rows_left(seq);
}

static bool is_carried(const sequence *seq) {
    return seq->carried && sequence_is_running(seq);
}

/* Steps with drafts don't overlap, which costs every sequence some time. */
static bool pays_for_landing(const speculator *self, const scheduler *s, bool (*counts)(const sequence *)) {
    double gain = 0;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (!counts(seq))
            continue;
        offer best = text_offer(self, seq, longest_draft(self, s, seq), row_cost(self, s, seq));
        if (best.count && self->least)
            return true;
        gain += best.count ? best.speed - 1 : 0;
    }
    return gain > LANDING_COST * s->step.decode_count;
}

bool speculator_awaits_tokens(const speculator *self, const scheduler *s) {
    return is_time_for_drafts(self, &s->step) && pays_for_landing(self, s, is_carried);
}

bool speculator_plan(speculator *self, scheduler *s, error *err) {
    if (!is_time_for_drafts(self, &s->step) || (self->overlapped && !pays_for_landing(self, s, takes_draft)))
        return true;
    for (sequence *seq = s->list; seq; seq = seq->next)
        if (takes_draft(seq) && !add_draft(self, s, seq, err))
            return false;
    return !self->model || run_drafter(self, s, err);
}

void speculator_measure(speculator *self, const step_plan *step, double seconds) {
    self->since_plain++;
    self->extra_seconds *= TIMING_MEMORY;
    self->extra_rows *= TIMING_MEMORY;
    int extra = step->rows - step->decode_count;
    if (!step->prefill_rows && extra && step->decode_count == self->plain_rows) {
        self->extra_seconds += MIN(MAX(seconds - self->plain_seconds, 0), extra * self->plain_seconds);
        self->extra_rows += extra;
    }
    if (step->prefill_rows || extra)
        return;
    /* Noise only ever slows a step, so the estimate falls at once and rises slowly. */
    bool comparable = step->rows == self->plain_rows && seconds > self->plain_seconds;
    self->plain_seconds =
        comparable ? MIN(0.75 * self->plain_seconds + 0.25 * seconds, 1.25 * self->plain_seconds) : seconds;
    self->plain_rows = step->rows;
    self->since_plain = 0;
}
