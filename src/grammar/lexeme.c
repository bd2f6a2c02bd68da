#include "grammar/lexeme.h"

#include "base/util.h"
#include "grammar/chars.h"

enum {
    RECENT_LEXEMES = 64,
};

static uint32_t shortest(const lexeme *lex, uint32_t state, uint32_t min) {
    if (!min || !state)
        return lex->set->states[state].distance;
    return lex->shortest ? lex->shortest[(size_t)(min - 1) * lex->set->state_count + state] : min;
}

static bool can_finish(const lexeme *lex, uint32_t state, uint32_t min, uint32_t max) {
    uint32_t length = shortest(lex, state, min);
    return length != UNBOUNDED && length <= max;
}

/* A pattern can rule out lengths, as (ab)* does the odd ones, so both limits must be checked together. */
static bool tabulate_lengths(dfa_allocator alloc, lexeme *lex, uint32_t rows) {
    const dfa *set = lex->set;
    if (!budget_spend(alloc.cost, (size_t)rows * set->edge_count / 4))
        return false;
    uint32_t *entry = BUDGET_NEW(alloc.cost, alloc.mem, uint32_t, (size_t)rows * set->state_count);
    if (!entry)
        return false;
    lex->shortest = entry;
    for (uint32_t min = 1; min <= rows; min++) {
        const dfa_edge *edge = set->edges;
        for (uint32_t state = 0; state < set->state_count; state++) {
            uint32_t best = UNBOUNDED;
            do
                best = MIN(best, shortest(lex, edge->to, min - 1));
            while (edge++->last < CODE_LAST);
            *entry++ = best + (best != UNBOUNDED);
        }
    }
    return true;
}

static term make(term_store *store, uint16_t index, uint32_t state, uint32_t min, uint32_t max) {
    const lexeme *lex = &store->tables->lexemes.items[index];
    if (!can_finish(lex, state, min, max))
        return TERM_DEAD;
    bool nullable = !min && !lex->set->states[state].distance;
    return term_make(store, (term_node){KIND_TEXT, nullable, index, .state = state, .min = min, .max = max});
}

term term_text(term_store *store, const dfa *set, bool json, uint32_t min, uint32_t max) {
    if (!set || !set->start || min > max)
        return TERM_DEAD;
    term_tables *tables = store->tables;
    size_t count = tables->lexemes.count;
    bool needs_table = min && set != &dfa_everything;
    /* Equal strings should be one term, so that they share cached masks. */
    for (size_t i = count; !needs_table && i-- > count - MIN(count, (size_t)RECENT_LEXEMES);)
        if (tables->lexemes.items[i].set == set && tables->lexemes.items[i].json == json)
            return make(store, (uint16_t)i, set->start, min, max);
    lexeme lex = {.set = set, .json = json};
    if (!budget_require(&store->cost, count <= UINT16_MAX) ||
        (needs_table && !tabulate_lengths(term_allocator(store), &lex, min)) ||
        !budget_got(&store->cost, array_push(&tables->lexemes, lex)))
        return TERM_DEAD;
    return make(store, (uint16_t)count, set->start, min, max);
}

/* How a text's next character is written, and what its limits are after that one. */
typedef struct text_step {
    const lexeme *lex;
    const dfa_edge *edges;
    char_phase phase;
    uint32_t min, max;
} text_step;

static text_step step_of(const term_store *store, term_node text) {
    const lexeme *lex = &store->tables->lexemes.items[text.index];
    const dfa_state *state = &lex->set->states[text.state];
    return (text_step){
        .lex = lex,
        .edges = lex->set->edges + (text.max ? state->edges : 0),
        .phase = !lex->json                 ? CHAR_UTF8
                 : state->safe == UNBOUNDED ? CHAR_JSON_LOOSE
                                            : CHAR_JSON,
        .min = text.min - (text.min > 0),
        .max = text.max - (text.max != UNBOUNDED),
    };
}

void text_first(term_store *store, term_node text, byte_set *first) {
    text_step step = step_of(store, text);
    for (int32_t code = 0; code <= CODE_LAST && budget_spend(&store->cost, 1); code = step.edges++->last + 1)
        if (can_finish(step.lex, step.edges->to, step.min, step.max))
            char_first(store, step.phase, (code_range){code, step.edges->last}, first);
}

term text_derive(term_store *store, term_node text, uint8_t byte) {
    text_step step = step_of(store, text);
    if (byte < 0x80 && (byte != '\\' || !step.lex->json))
        return make(store, text.index, dfa_step(step.lex->set, text.state, byte), step.min, step.max);
    size_t begun = choice_begin(store);
    for (int32_t code = 0; code <= CODE_LAST && budget_spend(&store->cost, 1);
         code = step.edges++->last + 1) {
        code_range range = {code, step.edges->last};
        term rest = step.edges->to ? char_derive(store, step.phase, range, byte) : TERM_DEAD;
        if (rest)
            choice_add(store,
                       term_then(store, rest, make(store, text.index, step.edges->to, step.min, step.max)));
    }
    return choice_end(store, begun);
}

plain_runs text_plain_runs(const term_store *store, term_node text, uint32_t longest) {
    const dfa *set = store->tables->lexemes.items[text.index].set;
    const dfa_state *state = &set->states[text.state];
    if (state->free)
        return (plain_runs){text.max, true};
    /* After a run, reaching `min` and then acceptance takes at most min + state_count more characters. */
    bool roomy = text.max == UNBOUNDED || text.max >= (uint64_t)longest + text.min + set->state_count;
    return (plain_runs){roomy && state->safe >= text.min ? state->safe : 0, false};
}
