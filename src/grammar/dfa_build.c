/* Explores an automaton's states, then works out what matching needs to know about each. */
#include <stdlib.h>
#include <string.h>

#include "grammar/dfa.h"
#include "grammar/interner.h"

struct dfa_builder {
    interner keys;
    ARRAY(dfa_state) states;
    ARRAY(dfa_edge) edges;
    int32_t covered; /* the first code point that the current state has no edge for */
};

static void cover(dfa_builder *builder, int32_t last, uint32_t to) {
    if (last < builder->covered)
        return;
    if (builder->covered && builder->edges.items[builder->edges.count - 1].to == to)
        builder->edges.items[builder->edges.count - 1].last = last;
    else if (!budget_got(builder->keys.cost, array_push(&builder->edges, (dfa_edge){last, to})))
        return;
    builder->covered = last + 1;
}

void dfa_add_edge(dfa_builder *builder, int32_t first, int32_t last, const void *key, size_t size) {
    uint32_t to;
    bool unwritable = first >= SURROGATE_FIRST && last <= SURROGATE_LAST;
    if (!size || unwritable || !intern(&builder->keys, key, size, &to))
        return;
    cover(builder, first - 1, 0);
    cover(builder, last, to);
}

/* An edge of the reversed graph, in a linked list of those that lead to one state. */
typedef struct arrival {
    uint32_t from, next; /* `next` is the target's next arrival, or 0 */
    bool plain;
} arrival;

typedef struct reversed {
    uint32_t count;
    uint32_t *first, *queue;
    arrival *arrivals;
} reversed;

static void reverse(reversed *graph, const dfa_builder *builder) {
    uint32_t from = 0;
    int32_t first = 0;
    for (uint32_t i = 0; i < builder->edges.count; i++) {
        dfa_edge edge = builder->edges.items[i];
        graph->arrivals[i + 1] = (arrival){from, graph->first[edge.to], range_has_plain(first, edge.last)};
        graph->first[edge.to] = i + 1;
        first = edge.last == CODE_LAST ? 0 : edge.last + 1;
        from += !first;
    }
}

/* Given 0 at the goals and UNBOUNDED elsewhere, a breadth-first search finds each distance to a goal. */
static void search_back(const reversed *graph, uint32_t *distance, bool plain_only) {
    uint32_t queued = 0;
    for (uint32_t state = 0; state < graph->count; state++)
        if (!distance[state])
            graph->queue[queued++] = state;
    for (uint32_t done = 0; done < queued; done++) {
        uint32_t state = graph->queue[done];
        for (uint32_t i = graph->first[state]; i; i = graph->arrivals[i].next) {
            arrival edge = graph->arrivals[i];
            if (distance[edge.from] == UNBOUNDED && (edge.plain || !plain_only)) {
                distance[edge.from] = distance[state] + 1;
                graph->queue[queued++] = edge.from;
            }
        }
    }
}

static void classify(dfa_state *states, const reversed *graph, uint32_t *distance) {
    for (uint32_t i = 0; i < graph->count; i++)
        distance[i] = states[i].distance;
    search_back(graph, distance, false);
    for (uint32_t i = 0; i < graph->count; i++) {
        states[i].distance = distance[i];
        distance[i] = states[i].distance == UNBOUNDED ? 0 : UNBOUNDED;
    }
    search_back(graph, distance, true);
    for (uint32_t i = 0; i < graph->count; i++) {
        states[i].safe = distance[i] - (distance[i] && distance[i] != UNBOUNDED);
        distance[i] = states[i].distance ? 0 : UNBOUNDED;
    }
    search_back(graph, distance, true);
    for (uint32_t i = 0; i < graph->count; i++)
        states[i].free = distance[i] == UNBOUNDED;
}

static const dfa *finish(dfa_allocator alloc, dfa_builder *builder, uint32_t start) {
    uint32_t count = (uint32_t)builder->states.count, edge_count = (uint32_t)builder->edges.count;
    arena *scratch = &builder->keys.keys;
    reversed graph = {count, BUDGET_NEW(alloc.cost, scratch, uint32_t, count),
                      BUDGET_NEW(alloc.cost, scratch, uint32_t, count),
                      BUDGET_NEW(alloc.cost, scratch, arrival, edge_count + 1)};
    uint32_t *distance = BUDGET_NEW(alloc.cost, scratch, uint32_t, count);
    dfa_state *states = BUDGET_NEW(alloc.cost, alloc.mem, dfa_state, count);
    dfa_edge *edges = BUDGET_NEW(alloc.cost, alloc.mem, dfa_edge, edge_count);
    dfa *result = BUDGET_NEW(alloc.cost, alloc.mem, dfa, 1);
    if (!graph.first || !graph.queue || !graph.arrivals || !distance || !states || !edges || !result)
        return NULL;
    for (uint32_t i = 0; i < count; i++)
        states[i] = builder->states.items[i];
    reverse(&graph, builder);
    classify(states, &graph, distance);
    for (uint32_t i = 0; i < edge_count; i++) {
        edges[i] = builder->edges.items[i];
        if (states[edges[i].to].distance == UNBOUNDED)
            edges[i].to = 0;
    }
    *result = (dfa){states, edges, count, edge_count, start};
    return states[start].distance == UNBOUNDED ? &dfa_nothing : result;
}

const dfa *dfa_explore(dfa_allocator alloc, const void *start, size_t size, dfa_explorer *explore,
                       void *context) {
    dfa_builder builder = {.keys.cost = alloc.cost};
    uint32_t dead, first = 0;
    bool started = intern(&builder.keys, "", 0, &dead) && intern(&builder.keys, start, size, &first);
    for (size_t i = 0; started && i < builder.keys.entries.count && !alloc.cost->spent; i++) {
        interned name = builder.keys.entries.items[i];
        dfa_state state = {.edges = (uint32_t)builder.edges.count};
        builder.covered = 0;
        state.distance = name.size && explore(&builder, name.key, name.size, context) ? 0 : UNBOUNDED;
        cover(&builder, CODE_LAST, 0);
        budget_got(alloc.cost, array_push(&builder.states, state));
    }
    const dfa *result = alloc.cost->spent ? NULL : finish(alloc, &builder, first);
    interner_free(&builder.keys);
    free(builder.states.items);
    free(builder.edges.items);
    return result;
}
