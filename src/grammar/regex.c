/* A parsed regex to an NFA by Thompson's construction, and that to a DFA by the subset construction. */
#include "grammar/regex.h"

#include <stdlib.h>
#include <string.h>

typedef struct nfa_state {
    const regex_node *test; /* a set or an anchor; NULL for a fork to `next` and `other` */
    uint32_t next, other;
    uint32_t visit;
} nfa_state;

typedef ARRAY(uint32_t) number_list;

typedef struct nfa {
    budget *cost;
    ARRAY(nfa_state) states;
    bool inner_lookahead;
    uint32_t visit;
    number_list stack, reached, cuts;
} nfa;

/* The first states of every automaton. From MATCH_REST on, whatever follows is accepted. */
enum {
    MATCH,
    SKIP_REST,
    MATCH_REST,
};

static const regex_node any_character = {.ranges = &(const code_range){0, CODE_LAST}, .range_count = 1};

static void push(nfa *n, number_list *list, uint32_t value) {
    if (budget_spend(n->cost, 1))
        budget_got(n->cost, array_push(list, value));
}

static uint32_t add_state(nfa *n, const regex_node *test, uint32_t next, uint32_t other) {
    bool added = budget_spend(n->cost, 4) &&
                 budget_got(n->cost, array_push(&n->states, (nfa_state){test, next, other, 0}));
    return added ? (uint32_t)n->states.count - 1 : MATCH;
}

static uint32_t build(nfa *n, const regex_node *node, uint32_t next);

static uint32_t build_repeat(nfa *n, const regex_node *part, uint32_t min, uint32_t max, uint32_t next) {
    uint32_t start = next;
    if (max == UNBOUNDED) {
        start = add_state(n, NULL, next, next);
        uint32_t again = build(n, part, start);
        if (!n->cost->spent)
            n->states.items[start].other = again;
    }
    for (uint32_t i = min; max != UNBOUNDED && i < max && !n->cost->spent; i++)
        start = add_state(n, NULL, build(n, part, start), next);
    for (uint32_t i = 0; i < min && !n->cost->spent; i++)
        start = build(n, part, start);
    return start;
}

/* Returns the state that matches `node` and goes on to `next`. */
static uint32_t build(nfa *n, const regex_node *node, uint32_t next) {
    uint32_t start = next;
    if (!budget_spend(n->cost, 1))
        return MATCH;
    switch (node->kind) {
    case REGEX_SEQUENCE:
        for (const regex_node *part = node->child; part; part = part->previous)
            start = build(n, part, start);
        return start;
    case REGEX_CHOICE:
        start = build(n, node->child, next);
        for (const regex_node *part = node->child->previous; part; part = part->previous)
            start = add_state(n, NULL, build(n, part, next), start);
        return start;
    case REGEX_REPEAT:
        return build_repeat(n, node->child, node->min, node->max, next);
    case REGEX_AHEAD:
    case REGEX_NOT_AHEAD:
        n->inner_lookahead = true;
        return next;
    default:
        return add_state(n, node, next, next);
    }
}

static int compare_numbers(const void *a, const void *b) {
    return (*(const uint32_t *)a > *(const uint32_t *)b) - (*(const uint32_t *)a < *(const uint32_t *)b);
}

static void sort(number_list *list) {
    if (list->count > 1)
        qsort(list->items, list->count, sizeof *list->items, compare_numbers);
}

/* Sets `reached` to the epsilon closure of the stack: the sorted states that need a character or the end. */
static void close_over(nfa *n, bool at_start, bool at_end) {
    n->visit++;
    n->reached.count = 0;
    while (n->stack.count) {
        uint32_t id = n->stack.items[--n->stack.count];
        nfa_state *state = &n->states.items[id];
        if (state->visit == n->visit)
            continue;
        state->visit = n->visit;
        regex_kind kind = state->test ? state->test->kind : REGEX_CHOICE;
        if (id == MATCH || kind == REGEX_SET || (kind == REGEX_END && !at_end)) {
            push(n, &n->reached, id);
        } else if (kind != REGEX_BEGIN || at_start) {
            push(n, &n->stack, state->next);
            push(n, &n->stack, state->other);
        }
    }
    sort(&n->reached);
    if (n->states.items[SKIP_REST].visit == n->visit && n->reached.count > 2)
        n->reached.count = 2; /* a match is certain, so the other states would only enlarge the DFA */
}

static bool set_holds(const regex_node *set, int32_t code) {
    size_t low = 0, high = set->range_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (set->ranges[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set->range_count && set->ranges[low].first <= code;
}

/* The code points at which a range in any of the states' character sets begins or ends. */
static void find_cuts(nfa *n, const uint32_t *states, size_t count) {
    n->cuts.count = 0;
    const regex_node *previous = NULL;
    for (size_t i = 0; i < count; i++) {
        const regex_node *set = n->states.items[states[i]].test;
        for (size_t j = 0; set && set != previous && j < set->range_count && !n->cost->spent; j++) {
            push(n, &n->cuts, (uint32_t)set->ranges[j].first);
            push(n, &n->cuts, (uint32_t)set->ranges[j].last + 1);
        }
        previous = set;
    }
    sort(&n->cuts);
}

static bool explore(dfa_builder *builder, const void *key, size_t size, void *context) {
    nfa *n = context;
    const uint32_t *states = key;
    size_t count = size / sizeof *states;
    find_cuts(n, states, count);
    for (size_t cut = 1; cut < n->cuts.count; cut++) {
        int32_t first = (int32_t)n->cuts.items[cut - 1], end = (int32_t)n->cuts.items[cut];
        if (first == end || !budget_spend(n->cost, count))
            continue;
        for (size_t i = 0; i < count; i++) {
            const nfa_state *state = &n->states.items[states[i]];
            if (state->test && set_holds(state->test, first))
                push(n, &n->stack, state->next);
        }
        close_over(n, false, false);
        dfa_add_edge(builder, first, end - 1, n->reached.items, n->reached.count * sizeof *states);
    }
    for (size_t i = 0; i < count; i++)
        push(n, &n->stack, states[i]);
    close_over(n, false, true);
    return n->states.items[MATCH].visit == n->visit;
}

static const dfa *determinize(dfa_allocator alloc, const regex_node *root, bool open_start, bool open_end,
                              error *err) {
    nfa n = {.cost = alloc.cost};
    add_state(&n, NULL, MATCH, MATCH);
    add_state(&n, &any_character, MATCH_REST, MATCH_REST);
    add_state(&n, NULL, SKIP_REST, MATCH);
    uint32_t start = build(&n, root, open_end ? MATCH_REST : MATCH);
    push(&n, &n.stack, open_start ? build_repeat(&n, &any_character, 0, UNBOUNDED, start) : start);
    const dfa *result = NULL;
    if (n.inner_lookahead) {
        fail_as(err, ERROR_USAGE, "a lookahead is supported only at the start of the regex, right after ^");
    } else if (!alloc.cost->spent && n.states.items) {
        close_over(&n, true, false);
        result = dfa_explore(alloc, n.reached.items, n.reached.count * sizeof(uint32_t), explore, &n);
    }
    free(n.states.items);
    free(n.stack.items);
    free(n.reached.items);
    free(n.cuts.items);
    return result;
}

static bool is_lookahead(const regex_node *node) {
    return node->kind == REGEX_AHEAD || node->kind == REGEX_NOT_AHEAD;
}

/* A lookahead at the very start tests the whole text, so it is an automaton of its own. Returns what those
 * allow, and takes them out of the tree. */
static const dfa *lift_lookaheads(dfa_allocator alloc, regex_node *root, regex_scope scope, error *err) {
    regex_node *leading = root->child->previous ? NULL : root->child->child;
    bool anchored = false;
    for (regex_node *part = leading; part; part = part->previous) {
        anchored |= part->kind == REGEX_BEGIN;
        if (part->kind != REGEX_BEGIN && !is_lookahead(part)) {
            leading = part->previous;
            anchored = false;
        }
    }
    const dfa *allowed = &dfa_everything;
    for (; allowed && leading && (anchored || scope == REGEX_WHOLE); leading = leading->previous) {
        if (!is_lookahead(leading))
            continue;
        const dfa *ahead = determinize(alloc, leading->child, false, true, err);
        allowed = (leading->kind == REGEX_AHEAD ? dfa_intersect : dfa_subtract)(alloc, allowed, ahead);
        leading->kind = REGEX_BEGIN;
    }
    return allowed;
}

const dfa *regex_compile(dfa_allocator alloc, const char *pattern, size_t size, regex_scope scope,
                         error *err) {
    arena tree = {0};
    regex_node *root = regex_parse((dfa_allocator){&tree, alloc.cost}, pattern, size, err);
    const dfa *result = root ? lift_lookaheads(alloc, root, scope, err) : NULL;
    bool open = scope == REGEX_ANYWHERE;
    if (result)
        result = dfa_intersect(alloc, result, determinize(alloc, root, open, open, err));
    arena_free(&tree);
    if (alloc.cost->spent)
        fail_as(err, ERROR_USAGE, "the regex is too complex; use smaller counts or fewer alternatives");
    return alloc.cost->spent ? NULL : result;
}
