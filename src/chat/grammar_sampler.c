#include "chat/grammar_sampler.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/util.h"
#include "chat/parser.h"
#include "grammar/matcher.h"

/* The processor time that a grammar may use: a reserve, and what each token adds to it. An ordinary grammar
 * needs about a hundredth of the latter. */
#define BURST_SECONDS 1.0
#define SECONDS_A_TOKEN 0.005
/* A request's choices share that time, but each needs some to build its own automaton. */
#define MOST_SHARES 8

struct grammar_sampler {
    reply_plan *plan;
    token_decoder decoder;
    buffer text;
    reply_parser parser;
    matcher *match; /* NULL if the reply is free */
    uint64_t *mask;
    bool has_mask; /* for the next token */
    double seconds_left;
    int thought;   /* tokens */
    size_t closed; /* of the plan's closing tokens, those that were forced */
};

grammar_sampler *grammar_sampler_create(reply_plan *plan, error *err) {
    grammar_sampler *sampler = malloc(sizeof *sampler);
    if (!sampler) {
        fail_memory(err);
        return NULL;
    }
    atomic_fetch_add(&plan->references, 1);
    *sampler = (grammar_sampler){
        .plan = plan, .decoder.tok = plan->format->tok, .parser.plan = plan, .seconds_left = BURST_SECONDS};
    if (!plan->rules)
        return sampler;
    sampler->mask = calloc(token_trie_mask_words(plan->trie), sizeof *sampler->mask);
    sampler->match = matcher_create(plan->rules, plan->trie, err);
    if (sampler->match && (sampler->mask || fail_memory(err)))
        return sampler;
    grammar_sampler_free(sampler);
    return NULL;
}

void grammar_sampler_free(grammar_sampler *sampler) {
    if (!sampler)
        return;
    matcher_free(sampler->match);
    reply_parser_free(&sampler->parser);
    reply_plan_release(sampler->plan);
    buffer_free(&sampler->text);
    free(sampler->mask);
    free(sampler);
}

size_t grammar_sampler_bytes(const grammar_sampler *sampler) {
    if (!grammar_sampler_restricts(sampler))
        return 0;
    return matcher_bytes(sampler->match) + token_trie_mask_words(sampler->plan->trie) * sizeof *sampler->mask;
}

bool grammar_sampler_restricts(const grammar_sampler *sampler) {
    return sampler && sampler->match;
}

/* Unlike the wall clock, this doesn't blame a grammar for a busy machine. */
static double thread_seconds(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static bool charge_since(grammar_sampler *sampler, double start, error *err) {
    int choices = atomic_load(&sampler->plan->references) - 1;
    sampler->seconds_left -= (thread_seconds() - start) * MAX(MIN(choices, MOST_SHARES), 1);
    return sampler->seconds_left > 0 ||
           fail_as(err, ERROR_USAGE,
                   "the grammar takes too long to follow; make its alternatives differ sooner");
}

/* The token that ends the thinking, once its budget is spent. */
static int32_t forced_token(const grammar_sampler *sampler) {
    const reply_plan *plan = sampler->plan;
    bool due = sampler->thought >= plan->thinking_budget && sampler->closed < plan->closing.count &&
               reply_parser_is_thinking(&sampler->parser);
    return due ? plan->closing.items[sampler->closed] : TOKEN_NONE;
}

const uint64_t *grammar_sampler_mask(grammar_sampler *sampler, error *err) {
    if (sampler->has_mask)
        return sampler->mask;
    double start = thread_seconds();
    if (!matcher_fill_mask(sampler->match, sampler->mask, err) || !charge_since(sampler, start, err))
        return NULL;
    int32_t forced = forced_token(sampler);
    if (forced != TOKEN_NONE && mask_allows(sampler->mask, forced)) { /* but not within a character */
        memset(sampler->mask, 0, token_trie_mask_words(sampler->plan->trie) * sizeof *sampler->mask);
        sampler->mask[forced / 64] = UINT64_C(1) << forced % 64;
    }
    sampler->has_mask = true;
    return sampler->mask;
}

bool grammar_sampler_accept(grammar_sampler *sampler, int32_t token, error *err) {
    sampler->has_mask = false;
    if (sampler->match) {
        double start = thread_seconds();
        sampler->seconds_left = MIN(sampler->seconds_left + SECONDS_A_TOKEN, BURST_SECONDS);
        if (!matcher_accept_token(sampler->match, token, err) || !charge_since(sampler, start, err))
            return false;
    }
    /* From the first call on, nothing here depends on the parser. */
    if (sampler->parser.phase >= PHASE_ARGUMENTS)
        return true;
    bool thinking = reply_parser_is_thinking(&sampler->parser);
    sampler->closed = thinking ? sampler->closed + (token == forced_token(sampler)) : 0;
    sampler->thought += thinking;
    buffer_truncate(&sampler->text, 0);
    token_decoder_push(&sampler->decoder, token, &sampler->text);
    reply_parser_add_text(&sampler->parser, buffer_text(&sampler->text), sampler->text.size);
    reply_parser_add_token(&sampler->parser, token);
    return !(sampler->text.failed || sampler->parser.failed) || fail_memory(err);
}

/* Guesses get only the upper half of the reserve, so that they don't fail a request. */
static bool has_time_to_spare(const grammar_sampler *sampler) {
    return sampler->seconds_left > BURST_SECONDS / 2;
}

int grammar_sampler_masks_ahead(grammar_sampler *sampler, const int32_t *draft, int count, uint64_t *masks) {
    size_t words = token_trie_mask_words(sampler->plan->trie);
    int made = 0;
    matcher_mark(sampler->match);
    for (bool allowed = true; allowed && made < count && has_time_to_spare(sampler); made += allowed) {
        double start = thread_seconds();
        allowed = matcher_accept_token(sampler->match, draft[made], NULL) &&
                  matcher_fill_mask(sampler->match, masks + (size_t)made * words, NULL);
        charge_since(sampler, start, NULL);
    }
    matcher_rewind(sampler->match);
    return made;
}

bool grammar_sampler_is_closing(const grammar_sampler *sampler) {
    return sampler && forced_token(sampler) != TOKEN_NONE;
}

int grammar_sampler_forced_tokens(grammar_sampler *sampler, int32_t *tokens, int most) {
    if (!grammar_sampler_restricts(sampler) || !has_time_to_spare(sampler))
        return 0;
    double start = thread_seconds();
    int count = matcher_forced_tokens(sampler->match, tokens, most);
    charge_since(sampler, start, NULL);
    return count;
}

bool grammar_sampler_is_complete(const grammar_sampler *sampler) {
    return sampler->match && matcher_must_end(sampler->match);
}

stop_rule grammar_sampler_stop_rule(const grammar_sampler *sampler) {
    reply_phase phase = sampler->parser.phase;
    if (sampler->plan->answer_is_json ||
        (phase != PHASE_MAY_THINK && phase != PHASE_ANSWER_START && phase != PHASE_TEXT))
        return STOPS_IGNORED;
    return sampler->parser.pending.size ? STOPS_WAIT : STOPS_APPLY;
}
