#include "kvcache/pages.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

typedef struct page {
    int holders;
    int size; /* of `tokens`; 0 unless the page is in a tree. It grows while its one holder writes. */
    cache_namespace *cache_namespace;
    struct page *children;
    struct page *sibling,
        **link; /* `link` is the pointer that leads here; `sibling` also chains free pages */
    struct page *older, *newer;
    int32_t tokens[PAGE_TOKENS];
} page;

int common_prefix(const int32_t *a, const int32_t *b, int limit) {
    int same = 0;
    while (same < limit && a[same] == b[same])
        same++;
    return same;
}

static int32_t number_of(const page_pool *pool, const page *p) {
    return (int32_t)(p - pool->pages);
}

static void leave_cache(page_pool *pool, page *p) {
    *(p->older ? &p->older->newer : &pool->oldest) = p->newer;
    *(p->newer ? &p->newer->older : &pool->newest) = p->older;
    pool->cached--;
}

/* For a page without holders or children. */
static void make_free(page_pool *pool, page *p) {
    if (p->size) {
        *p->link = p->sibling;
        if (p->sibling)
            p->sibling->link = p->link;
        cache_namespace_release(p->cache_namespace);
    }
    p->size = 0;
    p->sibling = pool->free;
    pool->free = p;
}

static void evict(page_pool *pool, page *p) {
    leave_cache(pool, p);
    make_free(pool, p);
}

static void hold(page_pool *pool, page *p) {
    if (p->holders++)
        return;
    pool->in_use++;
    if (p->size)
        leave_cache(pool, p);
}

/* A sequence that holds a page holds its ancestors too, and releases those later. So a page is never more
 * recently used than its parent, and the LRU page is always a leaf. */
static void release(page_pool *pool, page *p, bool keep) {
    if (--p->holders)
        return;
    pool->in_use--;
    if (!keep) {
        make_free(pool, p);
        return;
    }
    p->older = pool->newest;
    p->newer = NULL;
    *(pool->newest ? &pool->newest->newer : &pool->oldest) = p;
    pool->newest = p;
    pool->cached++;
}

static page *take_empty(page_pool *pool) {
    if (!pool->free && pool->touched < pool->count)
        make_free(pool, &pool->pages[pool->touched++]);
    if (!pool->free)
        evict(pool, pool->oldest);
    page *p = pool->free;
    pool->free = p->sibling;
    hold(pool, p);
    return p;
}

bool pages_init(page_pool *pool, int count, error *err) {
    *pool = (page_pool){.pages = calloc((size_t)count, sizeof(page)), .count = count};
    return pool->pages || fail_memory(err);
}

void pages_free(page_pool *pool) {
    while (pool->oldest)
        evict(pool, pool->oldest);
    free(pool->pages);
}

page_match pages_find(const page_pool *pool, const cache_namespace *within, int32_t parent,
                      const int32_t *tokens, int count) {
    page_match best = {.page = -1};
    const page *p = parent < 0 ? within->first_pages : pool->pages[parent].children;
    for (; p && best.tokens < MIN(count, PAGE_TOKENS); p = p->sibling) {
        int same = common_prefix(p->tokens, tokens, MIN(p->size, count));
        if (same > best.tokens)
            best = (page_match){number_of(pool, p), same};
    }
    return best;
}

page_match pages_find_next(const page_pool *pool, const page_table *table, const int32_t *tokens, int limit) {
    if (!table->cache_namespace)
        return (page_match){.page = -1};
    int32_t parent = table->filled ? table->pages[table->filled / PAGE_TOKENS - 1] : -1;
    return pages_find(pool, table->cache_namespace, parent, tokens + table->filled, limit - table->filled);
}

page_match pages_reach(const page_pool *pool, const cache_namespace *within, const int32_t *tokens,
                       int limit) {
    page_match reach = {.page = -1};
    while (within && reach.tokens % PAGE_TOKENS == 0) {
        page_match next = pages_find(pool, within, reach.page, tokens + reach.tokens, limit - reach.tokens);
        if (!next.tokens)
            break;
        reach = (page_match){next.page, reach.tokens + next.tokens};
    }
    return reach;
}

void pages_share(page_pool *pool, page_table *table, const int32_t *tokens, int limit) {
    page_match next;
    while ((next = pages_find_next(pool, table, tokens, limit)).tokens == PAGE_TOKENS) {
        hold(pool, &pool->pages[next.page]);
        table->pages[table->count++] = next.page;
        table->filled += PAGE_TOKENS;
    }
    if (next.tokens) { /* it is about to be copied, so it should be the last to be evicted */
        hold(pool, &pool->pages[next.page]);
        release(pool, &pool->pages[next.page], true);
    }
}

bool pages_suffice(const page_pool *pool, const page_table *table, int size, int spare) {
    return CEIL_DIV(size, PAGE_TOKENS) - table->count + spare <= pool->count - pool->in_use;
}

bool pages_reserve(page_pool *pool, page_table *table, int size) {
    if (!pages_suffice(pool, table, size, 0))
        return false;
    while (table->count * PAGE_TOKENS < size)
        table->pages[table->count++] = number_of(pool, take_empty(pool));
    return true;
}

static page **siblings_at(page_pool *pool, const page_table *table, int index) {
    return index ? &pool->pages[table->pages[index - 1]].children : &table->cache_namespace->first_pages;
}

/* For a page that has stopped growing: returns a sibling that holds all that it holds, or else drops the
 * cached siblings that it makes useless. */
static page *deduplicate(page_pool *pool, page *siblings, const page *p) {
    for (page *other = siblings, *next; other; other = next) {
        next = other->sibling;
        int same = other == p ? 0 : common_prefix(other->tokens, p->tokens, MIN(other->size, p->size));
        if (same == p->size)
            return other;
        if (same == other->size && !other->holders)
            evict(pool, other);
    }
    return NULL;
}

static void record_page(page_pool *pool, page_table *table, int index, const int32_t *tokens, int size) {
    page *p = &pool->pages[table->pages[index]], **siblings = siblings_at(pool, table, index);
    if (!p->size) {
        p->cache_namespace = cache_namespace_hold(table->cache_namespace);
        p->sibling = *siblings;
        p->link = siblings;
        if (p->sibling)
            p->sibling->link = &p->sibling;
        *siblings = p;
    }
    memcpy(p->tokens + p->size, tokens + p->size, (size_t)(size - p->size) * sizeof *tokens);
    p->size = size;
    page *duplicate = size == PAGE_TOKENS ? deduplicate(pool, *siblings, p) : NULL;
    if (duplicate) {
        hold(pool, duplicate);
        release(pool, p, false);
        table->pages[index] = number_of(pool, duplicate);
    }
}

void pages_record(page_pool *pool, page_table *table, const int32_t *tokens, int filled) {
    while (table->cache_namespace && table->filled < filled) {
        int index = table->filled / PAGE_TOKENS, start = index * PAGE_TOKENS;
        table->filled = MIN(filled, start + PAGE_TOKENS);
        record_page(pool, table, index, tokens + start, table->filled - start);
    }
    table->filled = filled;
}

void pages_release(page_pool *pool, page_table *table) {
    while (table->count) {
        page *p = &pool->pages[table->pages[--table->count]];
        bool partial = p->size > 0 && p->size < PAGE_TOKENS;
        bool redundant = partial && deduplicate(pool, *siblings_at(pool, table, table->count), p);
        release(pool, p, p->size > 0 && !redundant);
    }
    table->filled = 0;
}
