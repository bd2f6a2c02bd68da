/* The block manager of the paged KV cache. The pages of a namespace form a prefix tree: each continues its
 * parent by up to PAGE_TOKENS tokens, so a path spells a sequence, and a lookup compares tokens, never
 * hashes. Sequences share full pages. A page that no sequence holds stays in the tree, as the prefix cache,
 * until LRU eviction takes it. */
#pragma once

#include "kvcache/cache_namespace.h"

typedef struct page_pool {
    struct page *pages;
    int count;
    int in_use, cached;           /* held by a sequence, and only in a tree */
    int touched;                  /* the pages from here on were never used, and so cost no memory yet */
    struct page *free;            /* used before, and empty */
    struct page *oldest, *newest; /* the cached ones, by last use */
} page_pool;

/* One sequence's pages, in order. */
typedef struct page_table {
    cache_namespace *cache_namespace; /* NULL if the state is never shared */
    int32_t *pages;                   /* with room for the sequence at its longest */
    int count;
    int filled; /* positions whose state the pages hold */
} page_table;

/* A page, and how many of its tokens are the ones that were asked for. */
typedef struct page_match {
    int32_t page;
    int tokens;
} page_match;

bool pages_init(page_pool *pool, int count, error *err);
/* After every table is released. */
void pages_free(page_pool *pool);

/* The page that agrees longest with `count` tokens, among those that follow `parent` (-1 at the start). */
page_match pages_find(const page_pool *pool, const cache_namespace *within, int32_t parent,
                      const int32_t *tokens, int count);

/* How many of the first `limit` tokens the pages have, and the page with the last of those. `within` may be
 * NULL. */
page_match pages_reach(const page_pool *pool, const cache_namespace *within, const int32_t *tokens,
                       int limit);

/* Starts an empty table with the full pages that exist for the first `limit` tokens. */
void pages_share(page_pool *pool, page_table *table, const int32_t *tokens, int limit);
/* The page from which a table that ends with a full page can copy the most of the first `limit` tokens. */
page_match pages_find_next(const page_pool *pool, const page_table *table, const int32_t *tokens, int limit);
/* Whether a table could be extended to `size` positions, with `spare` pages left. */
bool pages_suffice(const page_pool *pool, const page_table *table, int size, int spare);
/* Extends a table to `size` positions. False, with nothing changed, unless the pages suffice. */
bool pages_reserve(page_pool *pool, page_table *table, int size);
/* Notes that the table now holds the state of `filled` tokens, which others may use from here on. */
void pages_record(page_pool *pool, page_table *table, const int32_t *tokens, int filled);
/* Empties a table. */
void pages_release(page_pool *pool, page_table *table);

int common_prefix(const int32_t *a, const int32_t *b, int limit);
