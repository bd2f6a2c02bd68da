/* A term is a set of texts. A grammar is one, and so is what remains of it after any prefix: its derivative
 * (Brzozowski, "Derivatives of regular expressions", 1964). Terms are hash-consed and derivatives are
 * memoised, so terms are the states of a lazily built automaton. A term's sequences are the parser's stack,
 * and choices share their common beginnings and ends, so ambiguity costs little.
 *
 * Every term but TERM_DEAD matches some text: that is why a grammar has no dead ends. Once the budget is
 * spent, results are meaningless but safe to use. */
#pragma once

#include "grammar/dfa.h"

typedef uint32_t term;

enum {
    TERM_DEAD,  /* no text */
    TERM_EMPTY, /* the empty text */
};

enum {
    SYMBOL_TOKEN = 256, /* a symbol is a byte, or this plus a token's id */
    TOKEN_LAST = INT32_MAX - SYMBOL_TOKEN - 1,
};

typedef enum term_kind {
    KIND_CONSTANT,
    KIND_SYMBOL,   /* one from `min` to `max` */
    KIND_CHAR,     /* what is left of a character from `min` to `max`; `index` is a char_phase */
    KIND_TEXT,     /* `min` to `max` characters that lexeme `index` accepts from `state` */
    KIND_SEQUENCE, /* `left`, then `right` */
    KIND_CHOICE,   /* `left` or `right`; only `right` can be another choice */
    KIND_REPEAT,   /* `left`, `min` to `max` times */
    KIND_RULE,     /* the body of rule `state`: the one way to recurse */
    KIND_MEMBERS,  /* the rest of member list `index`; see members.c */
    KIND_BITS,     /* not a text: a node of the bit set in which KIND_MEMBERS records its members */
} term_kind;

/* What has been worked out about a term. Each is 0 until it is needed. */
typedef struct term_cache {
    uint32_t first; /* the number of a byte set in the store */
    term unfolded;
} term_cache;

typedef struct term_node {
    uint8_t kind;
    bool nullable; /* matches the empty text */
    uint16_t index;
    term left, right; /* always older than this term */
    uint32_t state, min, max;
    term_cache cache;
} term_node;

typedef struct byte_set {
    uint64_t words[4];
} byte_set;

static inline bool byte_set_has(const byte_set *set, unsigned byte) {
    return set->words[byte >> 6] >> (byte & 63) & 1;
}

static inline int byte_set_count(const byte_set *set) {
    int count = 0;
    for (int word = 0; word < 4; word++)
        count += __builtin_popcountll(set->words[word]);
    return count;
}

static inline void byte_set_add(byte_set *set, int first, int last) {
    for (int word = first >> 6; first <= last; first = ++word << 6)
        set->words[word] |=
            UINT64_MAX << (first & 63) & UINT64_MAX >> (word == last >> 6 ? 63 - (last & 63) : 0);
}

/* An automaton and the way in which its characters are written. */
typedef struct lexeme {
    const dfa *set;
    bool json;
    /* Row k - 1 gives for each state the length of the shortest accepted text of at least k characters. */
    const uint32_t *shortest;
} lexeme;

/* Members that may each come once, such as an object's properties. */
typedef struct member_list {
    const term *members;
    const bool *required;
    uint32_t count;
    term extra; /* a member that may come any number of times */
    term separator;
    uint32_t min, max; /* members in all */
    bool in_order;
} member_list;

/* The tables that terms index into. They never change once the grammar is built. */
typedef struct term_tables {
    ARRAY(term) rules;
    ARRAY(lexeme) lexemes;
    ARRAY(member_list) member_lists;
    arena mem;
} term_tables;

typedef struct derivative {
    term from, to;
    uint32_t symbol;
} derivative;

typedef struct branch {
    term head, tail, whole;
} branch;

/* A store may extend a base, which it never changes, so that all matchers share their grammar's terms. Its
 * own terms and byte sets are then numbered after those of the base. */
typedef struct term_store {
    const struct term_store *base; /* or NULL */
    uint32_t base_terms, base_byte_sets;
    term_cache **base_caches; /* for the terms of the base, in pages that are made when first needed */
    size_t base_cache_pages;  /* that were made */
    term_tables *tables;
    budget cost;
    ARRAY(term_node) nodes;
    term *slots; /* a hash table of the nodes */
    size_t slot_count;
    ARRAY(byte_set) byte_sets;
    derivative *memo;
    size_t memo_count, memo_slots;
    ARRAY(branch) branches; /* of the choices being built */
    term left_recursive;    /* a rule that term_first() found to begin with itself */
} term_store;

/* term.c */

/* Both leave a store that can be freed even if they fail. The base must have no base itself. */
bool term_store_create(term_store *store, term_tables *tables);
bool term_store_extend(term_store *store, const term_store *base);
void term_store_free(term_store *store);
/* Its memory, without that of its base and its tables. */
size_t term_store_bytes(const term_store *store);
/* Rebuilds `t` in `to`. Both stores extend the same base. */
term term_move(term_store *to, const term_store *from, term t);

/* Good until the next term is made. */
static inline const term_node *term_at(const term_store *store, term t) {
    return t < store->base_terms ? &store->base->nodes.items[t] : &store->nodes.items[t - store->base_terms];
}

/* Returns a copy, since making a term may reallocate the nodes. */
static inline term_node term_get(const term_store *store, term t) {
    return *term_at(store, t);
}

static inline bool term_nullable(const term_store *store, term t) {
    return term_at(store, t)->nullable;
}

enum {
    TERM_CACHE_PAGE = 256, /* terms */
};

static inline term_cache term_recall(const term_store *store, term t) {
    const term_cache *page = t < store->base_terms ? store->base_caches[t / TERM_CACHE_PAGE] : NULL;
    return page ? page[t % TERM_CACHE_PAGE] : term_at(store, t)->cache;
}

void term_remember(term_store *store, term t, term_cache cache);

static inline dfa_allocator term_allocator(term_store *store) {
    return (dfa_allocator){&store->tables->mem, &store->cost};
}

term term_make(term_store *store, term_node node);
term term_symbols(term_store *store, uint32_t first, uint32_t last);
term term_literal(term_store *store, const char *text, size_t size);
term term_then(term_store *store, term head, term tail);
term term_sequence(term_store *store, const term *parts, size_t count);
term term_repeat(term_store *store, term part, uint32_t min, uint32_t max);
/* A new rule, whose body is to be set before anything is matched. */
term term_rule(term_store *store);
void term_set_rule(term_store *store, term rule, term body);
/* Splits a term into a first part that is no sequence, and the rest. */
branch term_split(term_store *store, term t);

/* A choice of any size: begin, add, end. Choices may be built while another is open. */
static inline size_t choice_begin(const term_store *store) {
    return store->branches.count;
}

void choice_add(term_store *store, term t);
term choice_end(term_store *store, size_t begun);
term term_or(term_store *store, term a, term b);

/* Takes the first alternative off *rest, which is TERM_DEAD after the last. */
static inline term choice_next(const term_store *store, term *rest) {
    const term_node *node = term_at(store, *rest);
    term first = node->kind == KIND_CHOICE ? node->left : *rest;
    *rest = node->kind == KIND_CHOICE ? node->right : TERM_DEAD;
    return first;
}

#define TERM_SEQUENCE(store, ...)                                                                            \
    term_sequence(store, (const term[]){__VA_ARGS__}, sizeof((const term[]){__VA_ARGS__}) / sizeof(term))

static inline term term_byte(term_store *store, char byte) {
    return term_symbols(store, (uint8_t)byte, (uint8_t)byte);
}

/* derive.c */

/* The FIRST set: exactly the bytes that a text of the term can begin with. */
byte_set term_first(term_store *store, term t);
/* The derivative: what may follow the symbol, or the text. */
term term_derive(term_store *store, term t, uint32_t symbol);
term term_derive_text(term_store *store, term t, const char *text, size_t size);
/* The body of a rule, or the choices that a member list has next. */
term term_unfold(term_store *store, term t);
