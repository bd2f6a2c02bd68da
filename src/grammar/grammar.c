#include "grammar/grammar.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "grammar/compiled.h"
#include "grammar/gbnf.h"
#include "grammar/lexeme.h"
#include "grammar/regex.h"
#include "grammar/schema/schema.h"

enum {
    PIECE_WORK = 8 << 20,
    GRAMMAR_WORK = 24 << 20,
    RESERVE_WORK = 1 << 15, /* so that small pieces, such as a fallback, fit whatever came before */
};

struct grammar_builder {
    grammar *built;
    int64_t work_left, work_given;
    bool failed;
    error failure;
};

grammar_builder *grammar_begin(void) {
    grammar_builder *builder = calloc(1, sizeof *builder);
    grammar *built = builder ? calloc(1, sizeof *built) : NULL;
    if (built) {
        atomic_init(&built->references, 1);
        *builder = (grammar_builder){.built = built, .work_left = GRAMMAR_WORK};
        if (term_store_create(&built->store, &built->tables))
            return builder;
    }
    grammar_free(built);
    free(builder);
    return NULL;
}

void grammar_free(grammar *rules) {
    if (!rules || atomic_fetch_sub(&rules->references, 1) > 1)
        return;
    term_store_free(&rules->store);
    free(rules->tables.rules.items);
    free(rules->tables.lexemes.items);
    free(rules->tables.member_lists.items);
    arena_free(&rules->tables.mem);
    free(rules->token_runs.items);
    free(rules);
}

size_t grammar_bytes(const grammar *rules) {
    return rules ? term_store_bytes(&rules->store) + rules->tables.mem.total : 0;
}

/* The store with a budget for one piece; NULL if the builder has failed. */
static term_store *begin_piece(grammar_builder *builder) {
    if (!builder || builder->failed)
        return NULL;
    term_store *store = &builder->built->store;
    builder->work_given = MIN(MAX(builder->work_left, 0), (int64_t)PIECE_WORK) + RESERVE_WORK;
    budget_renew(&store->cost, builder->work_given);
    fail_as(&builder->failure, ERROR_USAGE, "the grammar is too large");
    return store;
}

static void charge_piece(grammar_builder *builder, error *err) {
    const budget *cost = &builder->built->store.cost;
    builder->work_left -= builder->work_given - MAX(cost->work, 0);
    if (cost->out_of_memory)
        fail_memory(err);
}

static piece end_piece(grammar_builder *builder, term result) {
    charge_piece(builder, &builder->failure);
    builder->failed = builder->built->store.cost.spent;
    return builder->failed ? TERM_DEAD : result;
}

static piece refuse_piece(grammar_builder *builder, const char *problem) {
    if (problem)
        fail_as(&builder->failure, ERROR_USAGE, "%s", problem);
    builder->built->store.cost.spent = true;
    return end_piece(builder, TERM_DEAD);
}

piece piece_literal(grammar_builder *builder, const char *text) {
    term_store *store = begin_piece(builder);
    return store ? end_piece(builder, term_literal(store, text, strlen(text))) : TERM_DEAD;
}

piece piece_token(grammar_builder *builder, int32_t id) {
    term_store *store = begin_piece(builder);
    if (!store)
        return TERM_DEAD;
    if (id < 0 || id > TOKEN_LAST)
        return refuse_piece(builder, "the grammar needs a token that the model lacks");
    return end_piece(builder, term_symbols(store, SYMBOL_TOKEN + (uint32_t)id, SYMBOL_TOKEN + (uint32_t)id));
}

piece piece_regex(grammar_builder *builder, const char *pattern, size_t size) {
    term_store *store = begin_piece(builder);
    if (!store)
        return TERM_DEAD;
    const dfa *set = regex_compile(term_allocator(store), pattern, size, REGEX_WHOLE, &builder->failure);
    if (!set || !set->start)
        return refuse_piece(builder, set ? "the regex is unsatisfiable: no text matches it" : NULL);
    return end_piece(builder, term_text(store, set, false, 0, UNBOUNDED));
}

piece piece_text_without(grammar_builder *builder, meta_string *parts, size_t count, bool at_start) {
    term_store *store = begin_piece(builder);
    if (!store)
        return TERM_DEAD;
    const dfa *set = dfa_without(term_allocator(store), parts, count, at_start);
    return end_piece(builder, term_text(store, set, false, 0, UNBOUNDED));
}

piece piece_gbnf(grammar_builder *builder, const char *text, size_t size, const tokenizer *tok) {
    term_store *store = begin_piece(builder);
    return store ? end_piece(builder, gbnf_compile(store, text, size, tok, &builder->failure)) : TERM_DEAD;
}

piece piece_any_object(grammar_builder *builder) {
    json_t *schema = json_pack("{ss}", "type", "object");
    piece object = TERM_DEAD;
    if (schema)
        object = piece_schema(builder, schema, (schema_options){0});
    else if (begin_piece(builder))
        object = end_piece(builder, budget_got(&builder->built->store.cost, false));
    json_decref(schema);
    return object;
}

bool piece_try_schema(grammar_builder *builder, const json_t *schema, schema_options options, piece *out,
                      error *err) {
    size_t reported = options.dropped ? options.dropped->size : 0;
    bool too_complex = true;
    *out = TERM_DEAD;
    for (int attempt = 0; attempt < (options.dropped ? 2 : 1) && too_complex && !*out; attempt++) {
        term_store *store = begin_piece(builder);
        if (!store)
            return builder ? fail_as(err, builder->failure.kind, "%s", builder->failure.message)
                           : fail_memory(err);
        *out = schema_compile(store, schema, options, attempt > 0, &too_complex, err);
        charge_piece(builder, err);
        if (!*out && options.dropped)
            buffer_truncate(options.dropped, reported);
    }
    return *out != TERM_DEAD;
}

piece piece_schema(grammar_builder *builder, const json_t *schema, schema_options options) {
    piece value = TERM_DEAD;
    if (builder && !builder->failed && !piece_try_schema(builder, schema, options, &value, &builder->failure))
        builder->failed = true;
    return value;
}

piece piece_sequence(grammar_builder *builder, const piece *parts, size_t count) {
    term_store *store = begin_piece(builder);
    return store ? end_piece(builder, term_sequence(store, parts, count)) : TERM_DEAD;
}

piece piece_choice(grammar_builder *builder, const piece *parts, size_t count) {
    term_store *store = begin_piece(builder);
    if (!store)
        return TERM_DEAD;
    size_t begun = choice_begin(store);
    for (size_t i = 0; i < count; i++)
        choice_add(store, parts[i]);
    return end_piece(builder, choice_end(store, begun));
}

piece piece_repeat(grammar_builder *builder, piece part, uint32_t min, uint32_t max) {
    term_store *store = begin_piece(builder);
    return store ? end_piece(builder, term_repeat(store, part, min, max)) : TERM_DEAD;
}

bool piece_skip_text(grammar_builder *builder, piece *whole, meta_string text) {
    term_store *store = begin_piece(builder);
    if (!store)
        return true;
    term rest = term_derive_text(store, *whole, text.data, text.size);
    if (end_piece(builder, rest))
        *whole = rest;
    return rest || builder->failed;
}

/* Sets token_runs, by splitting the ids at both ends of every range that a term names. */
static void find_token_runs(grammar *built) {
    budget *cost = &built->store.cost;
    code_set cuts = {0};
    for (size_t i = 0; i < built->store.nodes.count; i++) {
        term_node node = built->store.nodes.items[i];
        if (node.kind != KIND_SYMBOL || node.min < SYMBOL_TOKEN)
            continue;
        code_set_add(&cuts, (int32_t)(node.min - SYMBOL_TOKEN), INT32_MAX, cost);
        code_set_add(&cuts, (int32_t)(node.max - SYMBOL_TOKEN + 1), INT32_MAX, cost);
    }
    code_set_sort(&cuts);
    for (size_t i = 1; i < cuts.count; i++)
        code_set_add(&built->token_runs, cuts.items[i - 1].first, cuts.items[i].first - 1, cost);
    free(cuts.items);
}

grammar *grammar_finish(grammar_builder *builder, piece root, error *err) {
    if (!builder) {
        fail_memory(err);
        return NULL;
    }
    grammar *built = builder->built;
    if (begin_piece(builder)) {
        find_token_runs(built);
        built->root = root ? end_piece(builder, root) : refuse_piece(builder, "the grammar allows no text");
    }
    if (builder->failed) {
        fail_as(err, builder->failure.kind, "%s", builder->failure.message);
        grammar_free(built);
        built = NULL;
    }
    free(builder);
    return built;
}

grammar *grammar_from_schema(const json_t *schema, schema_options options, error *err) {
    grammar_builder *builder = grammar_begin();
    return grammar_finish(builder, piece_schema(builder, schema, options), err);
}

grammar *grammar_from_any_object(error *err) {
    grammar_builder *builder = grammar_begin();
    return grammar_finish(builder, piece_any_object(builder), err);
}

grammar *grammar_from_gbnf(const char *text, size_t size, const tokenizer *tok, error *err) {
    grammar_builder *builder = grammar_begin();
    return grammar_finish(builder, piece_gbnf(builder, text, size, tok), err);
}

grammar *grammar_from_regex(const char *pattern, size_t size, error *err) {
    grammar_builder *builder = grammar_begin();
    return grammar_finish(builder, piece_regex(builder, pattern, size), err);
}
