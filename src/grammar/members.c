#include "grammar/members.h"

#include "base/util.h"

/* What a KIND_MEMBERS node holds. */
typedef struct tally {
    uint16_t index;
    term taken;       /* a bit set; for a list in order, one word: the first member that may still come */
    uint32_t count;   /* members so far; with no maximum it stops at the minimum, so that states repeat */
    uint32_t missing; /* required members to come */
    bool after;       /* a member has just ended; otherwise one must begin */
} tally;

static const member_list *list_of(const term_store *store, tally now) {
    return &store->tables->member_lists.items[now.index];
}

static bool is_complete(const term_store *store, tally now) {
    return !now.missing && now.count >= list_of(store, now)->min;
}

static term make(term_store *store, tally now) {
    return term_make(store, (term_node){KIND_MEMBERS, now.after && is_complete(store, now), now.index,
                                        .left = now.taken, .state = now.after, .min = now.count,
                                        .max = now.missing});
}

/* A bit set is a tree of 32-bit words, so that sets which differ in one bit share all but one path. */
static uint32_t get_word(const term_store *store, term set, uint32_t word) {
    for (; word; word = (word - 1) / 2)
        set = word & 1 ? term_get(store, set).left : term_get(store, set).right;
    return term_get(store, set).state;
}

static term with_bits(term_store *store, term set, uint32_t word, uint32_t bits) {
    term_node old = term_get(store, set);
    term_node node = {.kind = KIND_BITS, .left = old.left, .right = old.right, .state = old.state};
    if (!word)
        node.state |= bits;
    else if (word & 1)
        node.left = with_bits(store, old.left, (word - 1) / 2, bits);
    else
        node.right = with_bits(store, old.right, (word - 1) / 2, bits);
    return term_make(store, node);
}

/* Whether the list can still be completed after member `i`, where list->count stands for the extra one. */
static bool may_take(const term_store *store, tally now, uint32_t i) {
    const member_list *list = list_of(store, now);
    bool named = i < list->count;
    if ((uint64_t)now.count + 1 + now.missing - (named && list->required[i]) > list->max)
        return false;
    if (!named)
        return list->extra != TERM_DEAD;
    if (list->in_order)
        return list->extra != TERM_DEAD || now.count + list->count - i >= list->min;
    return !(get_word(store, now.taken, i / 32) >> i % 32 & 1);
}

/* The first member from `i` on that may come next, or UNBOUNDED. */
static uint32_t next_candidate(const term_store *store, tally now, uint32_t i) {
    const member_list *list = list_of(store, now);
    uint32_t first = list->in_order ? get_word(store, now.taken, 0) : 0;
    for (i = MAX(i, first); i <= list->count; i++) {
        if (list->in_order && i > first && list->required[i - 1])
            break;
        if (may_take(store, now, i))
            return i;
    }
    return UNBOUNDED;
}

static term take(term_store *store, tally now, uint32_t i) {
    const member_list *list = list_of(store, now);
    bool named = i < list->count;
    if (list->in_order)
        now.taken = with_bits(store, TERM_DEAD, 0, i + named);
    else if (named)
        now.taken = with_bits(store, now.taken, i / 32, 1u << i % 32);
    now.count += list->max != UNBOUNDED || now.count < list->min;
    now.missing -= named && list->required[i];
    now.after = true;
    return term_then(store, named ? list->members[i] : list->extra, make(store, now));
}

/* A choice between ending the list, if it is complete, and `lead` followed by another member. */
static term end_or_more(term_store *store, tally now, term lead) {
    now.after = false;
    term more =
        next_candidate(store, now, 0) == UNBOUNDED ? TERM_DEAD : term_then(store, lead, make(store, now));
    return term_or(store, more, is_complete(store, now) ? TERM_EMPTY : TERM_DEAD);
}

term term_members(term_store *store, member_list list) {
    size_t index = store->tables->member_lists.count;
    tally start = {.index = (uint16_t)index};
    for (uint32_t i = 0; i < list.count; i++)
        start.missing += list.required[i];
    if (MAX(start.missing, list.min) > list.max || (list.extra == TERM_DEAD && list.count < list.min) ||
        !budget_require(&store->cost, index <= UINT16_MAX) ||
        !budget_got(&store->cost, array_push(&store->tables->member_lists, list)))
        return TERM_DEAD;
    return end_or_more(store, start, TERM_EMPTY);
}

term members_unfold(term_store *store, term_node node) {
    tally now = {node.index, node.left, node.min, node.max, node.state != 0};
    if (!budget_spend(&store->cost, list_of(store, now)->count))
        return TERM_DEAD;
    if (now.after)
        return end_or_more(store, now, list_of(store, now)->separator);
    size_t begun = choice_begin(store);
    for (uint32_t i = next_candidate(store, now, 0); i != UNBOUNDED; i = next_candidate(store, now, i + 1))
        choice_add(store, take(store, now, i));
    return choice_end(store, begun);
}
