#include "grammar/dfa.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

enum {
    OVERLAP_LIMIT = 64, /* beginnings of banned parts that one text can end with */
};

static const dfa_state constant_states[] = {{.distance = UNBOUNDED},
                                            {.edges = 1, .safe = UNBOUNDED, .free = true}};
static const dfa_edge constant_edges[] = {{CODE_LAST, 0}, {CODE_LAST, 1}};

const dfa dfa_nothing = {constant_states, constant_edges, 1, 1, 0};
const dfa dfa_everything = {constant_states, constant_edges, 2, 2, 1};

uint32_t dfa_step(const dfa *set, uint32_t state, int32_t code) {
    const dfa_edge *edge = set->edges + set->states[state].edges;
    while (edge->last < code)
        edge++;
    return edge->to;
}

bool dfa_accepts(const dfa *set, const char *text, size_t size) {
    uint32_t state = set->start;
    for (size_t at = 0; at < size && state && set != &dfa_everything;) {
        int32_t code;
        at += utf8_decode(text + at, size - at, &code);
        state = dfa_step(set, state, code);
    }
    return !set->states[state].distance;
}

typedef enum operation {
    INTERSECT,
    UNITE,
    SUBTRACT,
} operation;

typedef struct product {
    const dfa *a, *b;
    operation how;
    budget *cost;
} product;

static bool explore_product(dfa_builder *builder, const void *key, size_t size, void *context) {
    const product *p = context;
    const uint32_t *pair = key;
    const dfa_state *a = &p->a->states[pair[0]], *b = &p->b->states[pair[1]];
    const dfa_edge *left = p->a->edges + a->edges, *right = p->b->edges + b->edges;
    for (int32_t first = 0; first <= CODE_LAST && budget_spend(p->cost, 1);) {
        int32_t last = MIN(left->last, right->last);
        uint32_t to[] = {left->to, right->to};
        if (p->how == UNITE ? to[0] || to[1] : to[0] && (to[1] || p->how == SUBTRACT))
            dfa_add_edge(builder, first, last, to, size);
        left += left->last == last;
        right += right->last == last;
        first = last + 1;
    }
    if (p->how == UNITE)
        return !a->distance || !b->distance;
    return !a->distance && (p->how == SUBTRACT ? b->distance != 0 : !b->distance);
}

static const dfa *combine(dfa_allocator alloc, const dfa *a, const dfa *b, operation how) {
    if (!a || !b)
        return NULL;
    uint32_t start[] = {a->start, b->start};
    return dfa_explore(alloc, start, sizeof start, explore_product, &(product){a, b, how, alloc.cost});
}

const dfa *dfa_intersect(dfa_allocator alloc, const dfa *a, const dfa *b) {
    if (a == &dfa_everything || a == b)
        return b;
    return b == &dfa_everything ? a : combine(alloc, a, b, INTERSECT);
}

const dfa *dfa_unite(dfa_allocator alloc, const dfa *a, const dfa *b) {
    return a == &dfa_nothing ? b : combine(alloc, a, b, UNITE);
}

const dfa *dfa_subtract(dfa_allocator alloc, const dfa *a, const dfa *b) {
    if (a == b || b == &dfa_everything)
        return a ? &dfa_nothing : NULL;
    return b == &dfa_nothing ? a : combine(alloc, a, b, SUBTRACT);
}

/* The sorted texts from `begin` to before `end`, which share their first `offset` bytes. */
typedef struct text_span {
    size_t begin, end, offset;
} text_span;

static bool explore_texts(dfa_builder *builder, const void *key, size_t size, void *context) {
    const meta_string *texts = context;
    const text_span *span = key;
    size_t at = span->begin, offset = span->offset;
    while (at < span->end && texts[at].size == offset)
        at++;
    bool accepts = at > span->begin;
    while (at < span->end) {
        int32_t code;
        const char *character = texts[at].data + offset;
        size_t length = utf8_decode(character, texts[at].size - offset, &code);
        text_span next = {at, at, offset + length};
        while (at < span->end && texts[at].size >= next.offset &&
               !memcmp(texts[at].data + offset, character, length))
            next.end = ++at;
        dfa_add_edge(builder, code, code, &next, size);
    }
    return accepts;
}

int compare_texts(const void *left, const void *right) {
    const meta_string *a = left, *b = right;
    int order = memcmp(a->data, b->data, MIN(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

const dfa *dfa_from_texts(dfa_allocator alloc, meta_string *texts, size_t count) {
    if (!count)
        return &dfa_nothing;
    for (size_t i = 0; i < count; i++)
        if (!budget_spend(alloc.cost, 8 + texts[i].size))
            return NULL;
    qsort(texts, count, sizeof *texts, compare_texts);
    return dfa_explore(alloc, &(text_span){.end = count}, sizeof(text_span), explore_texts, texts);
}

static bool explore_lengths(dfa_builder *builder, const void *key, size_t size, void *context) {
    (void)context;
    uint32_t min = ((const uint32_t *)key)[0], max = ((const uint32_t *)key)[1];
    if (max)
        dfa_add_edge(builder, 0, CODE_LAST, (uint32_t[]){min - (min > 0), max - (max != UNBOUNDED)}, size);
    return !min;
}

const dfa *dfa_from_lengths(dfa_allocator alloc, uint32_t min, uint32_t max) {
    uint32_t start[] = {min, max};
    return !min && max == UNBOUNDED ? &dfa_everything
                                    : dfa_explore(alloc, start, sizeof start, explore_lengths, NULL);
}

typedef struct banned_parts {
    const dfa *trie;
    uint32_t restart; /* the trie's state in which a part may begin at every character, or 0 */
    budget *cost;
} banned_parts;

/* The subset construction: a key lists the trie's states for the parts that the text may be in the middle of.
 */
static bool explore_without(dfa_builder *builder, const void *key, size_t size, void *context) {
    const banned_parts *parts = context;
    const dfa *trie = parts->trie;
    const dfa_edge *edges[OVERLAP_LIMIT];
    size_t count = size / sizeof(uint32_t);
    if (!budget_require(parts->cost, count < OVERLAP_LIMIT))
        return false;
    for (size_t i = 0; i < count; i++)
        edges[i] = trie->edges + trie->states[((const uint32_t *)key)[i]].edges;
    for (int32_t first = 0; first <= CODE_LAST && budget_spend(parts->cost, count);) {
        uint32_t next[OVERLAP_LIMIT] = {parts->restart}, live = 1;
        int32_t last = CODE_LAST;
        bool completes = false;
        for (size_t i = 0; i < count; i++) {
            edges[i] += edges[i]->last < first;
            last = MIN(last, edges[i]->last);
            completes |= !trie->states[edges[i]->to].distance;
            if (edges[i]->to)
                next[live++] = edges[i]->to;
        }
        if (!completes)
            dfa_add_edge(builder, first, last, next, live * sizeof *next);
        first = last + 1;
    }
    return true;
}

const dfa *dfa_without(dfa_allocator alloc, meta_string *parts, size_t count, bool at_start) {
    if (!count)
        return &dfa_everything;
    const dfa *trie = dfa_from_texts(alloc, parts, count);
    if (!trie)
        return NULL;
    banned_parts banned = {trie, at_start ? 0 : trie->start, alloc.cost};
    return dfa_explore(alloc, &trie->start, sizeof trie->start, explore_without, &banned);
}
