#include "grammar/matcher.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "grammar/compiled.h"
#include "grammar/mask.h"

enum {
    STEP_WORK = 2 << 20,   /* for a mask, besides a few passes over the trie; and for accepting a symbol */
    SPARE_TERMS = 1 << 18, /* new terms that trigger a garbage collection */
};

struct matcher {
    grammar *rules;
    term_store store;
    term state, mark;
    bool finished, finished_at_mark;
    size_t live_terms; /* of its own, as of the last collection */
    masker masks;
};

static bool can_go_on(matcher *m, term state) {
    byte_set first = term_first(&m->store, state);
    bool more = memcmp(&first, &(byte_set){0}, sizeof first) != 0;
    for (size_t i = 0; !more && i < m->rules->token_runs.count; i++)
        more = term_derive(&m->store, state, SYMBOL_TOKEN + (uint32_t)m->rules->token_runs.items[i].first);
    return more;
}

static void move_to(matcher *m, term state) {
    m->state = state;
    m->finished = term_nullable(&m->store, state) && !can_go_on(m, state);
}

matcher *matcher_create(grammar *rules, const token_trie *trie, error *err) {
    matcher *m = calloc(1, sizeof *m);
    if (m) {
        atomic_fetch_add(&rules->references, 1);
        m->rules = rules;
        m->masks.store = &m->store;
        m->masks.trie = trie;
        if (term_store_extend(&m->store, &rules->store)) {
            m->store.cost.work = STEP_WORK;
            move_to(m, rules->root);
            return m;
        }
    }
    matcher_free(m);
    fail_memory(err);
    return NULL;
}

void matcher_free(matcher *m) {
    if (!m)
        return;
    masker_clear(&m->masks);
    term_store_free(&m->store);
    grammar_free(m->rules);
    free(m);
}

size_t matcher_bytes(const matcher *m) {
    size_t bytes = sizeof *m + term_store_bytes(&m->store);
    for (const cached_mask *kept = m->masks.cache; kept < m->masks.cache + MASK_CACHE_SIZE; kept++)
        if (kept->inside)
            bytes += m->masks.trie->words * sizeof *kept->inside + kept->exits.capacity * sizeof(uint32_t);
    return bytes;
}

static bool check_budget(const matcher *m, error *err) {
    if (m->store.cost.out_of_memory)
        return fail_memory(err);
    return !m->store.cost.spent ||
           fail_as(err, ERROR_USAGE,
                   "the grammar is too ambiguous or too deeply nested to follow any further; make its "
                   "alternatives differ sooner");
}

/* Starts again from the grammar's own terms, keeping only the state, the mark and *also. */
static void collect_garbage(matcher *m, term *also) {
    term_store fresh;
    if (!budget_got(&m->store.cost, term_store_extend(&fresh, &m->rules->store))) {
        term_store_free(&fresh);
        return;
    }
    budget_renew(&fresh.cost, INT64_MAX);
    m->state = term_move(&fresh, &m->store, m->state);
    m->mark = term_move(&fresh, &m->store, m->mark);
    *also = term_move(&fresh, &m->store, *also);
    term_store_free(&m->store);
    m->store = fresh;
    m->live_terms = fresh.nodes.count;
    masker_clear(&m->masks);
}

/* Returns `t`, which may have been renumbered, with a budget for one more step. */
static term begin_step(matcher *m, term t, size_t extra_work) {
    if (!m->store.cost.spent &&
        m->store.nodes.count + m->store.memo_count / 4 > m->live_terms * 5 / 4 + SPARE_TERMS)
        collect_garbage(m, &t);
    m->store.cost.work = STEP_WORK + (int64_t)extra_work;
    return t;
}

/* A range of tokens, unlike a token named alone, never stands for an end token or an unused one. */
static bool run_includes(const token_trie *trie, code_range run, int32_t id) {
    return id >= run.first && id <= run.last && (size_t)id < tokenizer_size(trie->tok) &&
           (run.first == run.last || mask_allows(trie->ordinary, id));
}

static void add_named_tokens(matcher *m, uint64_t *mask) {
    const token_trie *trie = m->masks.trie;
    int32_t size = (int32_t)tokenizer_size(trie->tok);
    for (size_t i = 0; i < m->rules->token_runs.count; i++) {
        code_range run = m->rules->token_runs.items[i];
        if (!term_derive(&m->store, m->state, SYMBOL_TOKEN + (uint32_t)run.first))
            continue;
        for (int32_t id = run.first; id <= run.last && id < size; id++)
            if (run_includes(trie, run, id))
                mask_set(mask, id);
    }
}

bool matcher_fill_mask(matcher *m, uint64_t *mask, error *err) {
    const token_trie *trie = m->masks.trie;
    memset(mask, 0, trie->words * sizeof *mask);
    begin_step(m, TERM_DEAD, 4 * trie->nodes.count);
    masker_add(&m->masks, m->state, mask);
    add_named_tokens(m, mask);
    for (size_t i = 0; i < trie->ends.count && matcher_may_end(m); i++)
        mask_set(mask, trie->ends.items[i]);
    if (!check_budget(m, err))
        return false;
    for (size_t i = 0; i < trie->words; i++)
        if (mask[i])
            return true;
    return fail_as(err, ERROR_USAGE, "the model has no token for what the grammar needs next");
}

static term derive_named_token(matcher *m, int32_t id) {
    for (size_t i = 0; i < m->rules->token_runs.count; i++)
        if (run_includes(m->masks.trie, m->rules->token_runs.items[i], id))
            return term_derive(&m->store, m->state, SYMBOL_TOKEN + (uint32_t)id);
    return TERM_DEAD;
}

bool matcher_accept_token(matcher *m, int32_t id, error *err) {
    begin_step(m, TERM_DEAD, 0);
    meta_string text = trie_token_text(m->masks.trie, id);
    term next = text.size ? term_derive_text(&m->store, m->state, text.data, text.size) : TERM_DEAD;
    next = term_or(&m->store, next, derive_named_token(m, id));
    if (tokenizer_is_end(m->masks.trie->tok, id) && (next || matcher_may_end(m)))
        next = TERM_EMPTY;
    if (!check_budget(m, err))
        return false;
    if (!next)
        return fail(err, "the grammar does not allow token %d here", id);
    move_to(m, next);
    return check_budget(m, err);
}

bool matcher_accept_bytes(matcher *m, const char *text, size_t size, size_t *fitting, error *err) {
    term next = m->state;
    size_t at = 0;
    while (at < size && (next = term_derive(&m->store, begin_step(m, next, 0), (uint8_t)text[at])))
        at++;
    if (fitting)
        *fitting = at;
    if (!check_budget(m, err))
        return false;
    if (at < size)
        return fail(err, "the grammar does not allow byte %zu of the text", at + 1);
    move_to(m, next);
    return check_budget(m, err);
}

bool matcher_advance_piece(matcher *m, piece *rest, const char *text, size_t size, error *err) {
    m->store.cost.work = STEP_WORK;
    *rest = term_derive_text(&m->store, *rest, text, size);
    return check_budget(m, err);
}

void matcher_mark(matcher *m) {
    m->mark = m->state;
    m->finished_at_mark = m->finished;
}

/* The terms that were made before the budget ran out are sound. */
void matcher_rewind(matcher *m) {
    m->state = m->mark;
    m->finished = m->finished_at_mark;
    m->mark = TERM_DEAD;
    if (m->store.cost.spent && !m->store.cost.out_of_memory)
        collect_garbage(m, &(term){TERM_DEAD});
}

/* The child of a trie's node for the one byte that `t` must go on with; NULL if there is no such. */
static const trie_node *forced_child(matcher *m, const trie_node *parent, term t) {
    byte_set first = term_first(&m->store, t);
    if (term_nullable(&m->store, t) || byte_set_count(&first) != 1)
        return NULL;
    const trie_node *children = m->masks.trie->nodes.items + parent->children;
    for (uint32_t i = parent->child_count; i-- > 0;)
        if (byte_set_has(&first, children[i].byte))
            return &children[i];
    return NULL;
}

static int32_t accept_forced_token(matcher *m) {
    const trie_node *node = &m->masks.trie->nodes.items[m->masks.trie->all];
    int32_t token = TOKEN_NONE;
    for (term rest = m->state; (node = forced_child(m, node, rest));) {
        rest = term_derive(&m->store, rest, node->byte);
        if (node->token != TOKEN_NONE) {
            token = node->token;
            m->state = rest;
        }
    }
    return token;
}

int matcher_forced_tokens(matcher *m, int32_t *tokens, int most) {
    matcher_mark(m);
    begin_step(m, TERM_DEAD, 0);
    int count = 0;
    while (count < most && (tokens[count] = accept_forced_token(m)) != TOKEN_NONE)
        count++;
    matcher_rewind(m);
    return count;
}

bool matcher_may_end(const matcher *m) {
    return term_nullable(&m->store, m->state);
}

bool matcher_must_end(const matcher *m) {
    return m->finished;
}
