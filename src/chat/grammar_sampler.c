#include "chat/grammar_sampler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/util.h"
#include "grammar/matcher.h"
#include "chat/parser.h"

/* The processor time that a grammar may take from everyone's step: at once, and in the long run. An ordinary
 * one needs about a hundredth of the latter. */
#define BURST_SECONDS 1.0
#define SECONDS_A_TOKEN 0.005
/* A request's choices share that time, but each needs some to build its own automaton. */
#define MOST_SHARES 8

struct reply_guide {
    reply_plan *plan;
    token_decoder decoder;
    buffer text;
    reply_parser parser;
    matcher *match; /* NULL if the reply is free */
    uint64_t *mask;
    double seconds_left;
    int thought;   /* tokens */
    size_t closed; /* of the plan's closing tokens, those that were forced */
};

reply_guide *reply_guide_create(reply_plan *plan, error *err) {
    reply_guide *guide = malloc(sizeof *guide);
    if (!guide) {
        fail_memory(err);
        return NULL;
    }
    atomic_fetch_add(&plan->references, 1);
    *guide = (reply_guide){
        .plan = plan, .decoder.tok = plan->style->tok, .parser.plan = plan, .seconds_left = BURST_SECONDS};
    if (!plan->rules)
        return guide;
    guide->mask = calloc(token_trie_mask_words(plan->trie), sizeof *guide->mask);
    guide->match = matcher_create(plan->rules, plan->trie, err);
    if (guide->match && (guide->mask || fail_memory(err)))
        return guide;
    reply_guide_free(guide);
    return NULL;
}

void reply_guide_free(reply_guide *guide) {
    if (!guide)
        return;
    matcher_free(guide->match);
    reply_parser_free(&guide->parser);
    reply_plan_release(guide->plan);
    buffer_free(&guide->text);
    free(guide->mask);
    free(guide);
}

bool reply_guide_restricts(const reply_guide *guide) {
    return guide && guide->match;
}

/* Unlike the wall clock, this doesn't blame a grammar for a busy machine. */
static double thread_seconds(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool charge_since(reply_guide *guide, double start, error *err) {
    int choices = atomic_load(&guide->plan->references) - 1;
    guide->seconds_left -= (thread_seconds() - start) * MAX(MIN(choices, MOST_SHARES), 1);
    return guide->seconds_left > 0 ||
           fail_as(err, ERROR_USAGE,
                   "the grammar takes too long to follow; make its alternatives differ sooner");
}

/* The token that ends the thinking, once its budget is spent. */
static int32_t forced_token(const reply_guide *guide) {
    const reply_plan *plan = guide->plan;
    bool due = guide->thought >= plan->thinking_budget && guide->closed < plan->closing.count &&
               reply_parser_is_thinking(&guide->parser);
    return due ? plan->closing.items[guide->closed] : TOKEN_NONE;
}

bool reply_guide_restrict(reply_guide *guide, const float *logits, int count, float *out, error *err) {
    double start = thread_seconds();
    if (!matcher_fill_mask(guide->match, guide->mask, err) || !charge_since(guide, start, err))
        return false;
    int32_t forced = forced_token(guide);
    if (forced != TOKEN_NONE && mask_allows(guide->mask, forced)) { /* but not within a character */
        memset(guide->mask, 0, token_trie_mask_words(guide->plan->trie) * sizeof *guide->mask);
        guide->mask[forced / 64] = UINT64_C(1) << forced % 64;
    }
    int known = (int)tokenizer_size(guide->decoder.tok);
    for (int32_t token = 0; token < count; token++)
        out[token] = token < known && mask_allows(guide->mask, token) ? logits[token] : -INFINITY;
    return true;
}

bool reply_guide_accept(reply_guide *guide, int32_t token, error *err) {
    if (guide->match) {
        double start = thread_seconds();
        guide->seconds_left = MIN(guide->seconds_left + SECONDS_A_TOKEN, BURST_SECONDS);
        if (!matcher_accept_token(guide->match, token, err) || !charge_since(guide, start, err))
            return false;
    }
    guide->closed += token == forced_token(guide);
    guide->thought += reply_parser_is_thinking(&guide->parser);
    buffer_truncate(&guide->text, 0);
    token_decoder_push(&guide->decoder, token, &guide->text);
    reply_parser_add_text(&guide->parser, buffer_text(&guide->text), guide->text.size);
    reply_parser_add_token(&guide->parser, token);
    return !(guide->text.failed || guide->parser.failed) || fail_memory(err);
}

bool reply_guide_is_complete(const reply_guide *guide) {
    return guide->match && matcher_must_end(guide->match);
}

stop_rule reply_guide_stop_rule(const reply_guide *guide) {
    reply_phase phase = guide->parser.phase;
    if (guide->plan->answer_is_json ||
        (phase != PHASE_MAY_THINK && phase != PHASE_ANSWER_START && phase != PHASE_TEXT))
        return STOPS_IGNORED;
    return guide->parser.pending.size ? STOPS_WAIT : STOPS_APPLY;
}
