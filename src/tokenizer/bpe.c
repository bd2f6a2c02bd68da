/* Byte-pair merging: the best pair of neighbours in a word becomes one token, until no pair can. */
#include <string.h>

#include "base/half.h"
#include "base/utf8.h"
#include "base/util.h"
#include "tokenizer/algorithm.h"

typedef struct merge_rule {
    int32_t left, right, result;
    uint32_t rank; /* from 1, the lowest first; 0 marks a free slot */
} merge_rule;

/* A part of a word, in a linked list that ends with an empty part. */
typedef struct symbol {
    int32_t id;     /* TOKEN_NONE for a character that the vocabulary lacks */
    int32_t merged; /* the token that merging this symbol with the next would give */
    uint32_t start, previous, next;
} symbol;

enum {
    REACHED_UNKNOWN,
    REACHED_YES,
    REACHED_NO,
};

#define NO_MERGE UINT64_MAX

static size_t rule_slot(const tokenizer *tok, int32_t left, int32_t right) {
    const bpe_model *bpe = &tok->bpe;
    for (size_t at = mix64(tok->by_bytes.seed ^ ((uint64_t)left << 32 | (uint32_t)right));; at++) {
        const merge_rule *rule = &bpe->rules[at & bpe->rule_mask];
        if (!rule->rank || (rule->left == left && rule->right == right))
            return at & bpe->rule_mask;
    }
}

/* False for a merge that must be skipped: it can never apply, or would make a control token from plain text.
 */
static bool parse_rule(const tokenizer *tok, const token_index *by_spelling, meta_string line,
                       merge_rule *rule) {
    char joined[TOKEN_SIZE_LIMIT];
    const char *gap = line.size > 1 ? memchr(line.data + 1, ' ', line.size - 1) : NULL;
    if (!gap || line.size - 1 > sizeof joined)
        return false;
    size_t left = (size_t)(gap - line.data), right = line.size - left - 1;
    memcpy(joined, line.data, left);
    memcpy(joined + left, gap + 1, right);
    rule->left = index_find(by_spelling, joined, left);
    rule->right = index_find(by_spelling, joined + left, right);
    rule->result = index_find(by_spelling, joined, left + right);
    token_kind kind = tokenizer_kind(tok, rule->result);
    return rule->left != TOKEN_NONE && rule->right != TOKEN_NONE &&
           (kind == TOKEN_NORMAL || kind == TOKEN_USER_DEFINED);
}

static bool load_rules(tokenizer *tok, const metadata *meta, const char *key, const token_index *by_spelling,
                       error *err) {
    const meta_entry *merges = meta_find_array(meta, key, META_STRING);
    if (!merges || merges->count > 4 * (size_t)VOCABULARY_LIMIT)
        return fail(err, "%s is missing or is no list of merges; convert the model again", key);
    size_t slots = index_slot_count(merges->count);
    merge_rule *rules = ARENA_NEW(&tok->mem, merge_rule, slots);
    if (!rules)
        return fail_memory(err);
    tok->bpe.rules = rules;
    tok->bpe.rule_mask = slots - 1;
    for (size_t i = 0; i < merges->count; i++) {
        merge_rule rule = {.rank = (uint32_t)i + 1};
        if (parse_rule(tok, by_spelling, ((const meta_string *)merges->values)[i], &rule))
            rules[rule_slot(tok, rule.left, rule.right)] = rule;
    }
    return true;
}

bool bpe_load(tokenizer *tok, const metadata *meta, const char *merges_key, const token_index *by_spelling,
              error *err) {
    tok->bpe.reached = ARENA_NEW(&tok->mem, atomic_uchar, tok->size);
    if (!tok->bpe.reached)
        return fail_memory(err);
    return merges_key ? load_rules(tok, meta, merges_key, by_spelling, err)
                      : pieces_load_scores(tok, meta, err);
}

/* The higher the score, the lower the rank. */
static uint32_t rank_of_score(float score) {
    uint32_t bits = float_bits(score + 0.0f); /* the sum turns -0 into 0 */
    return bits >> 31 ? bits : ~bits & 0x7fffffff;
}

/* Works out the merge of a symbol with the next. Keys sort by rank, then from left to right. */
static uint64_t merge_key(const tokenizer *tok, const char *word, symbol *symbols, size_t count,
                          uint32_t at) {
    symbol *left = &symbols[at];
    if (left->next == count)
        return NO_MERGE;
    const symbol *right = &symbols[left->next];
    if (tok->bpe.rules) {
        const merge_rule *rule = &tok->bpe.rules[rule_slot(tok, left->id, right->id)];
        left->merged = rule->result;
        return rule->rank ? (uint64_t)rule->rank << 32 | at : NO_MERGE;
    }
    left->merged = index_find(&tok->by_bytes, word + left->start, symbols[right->next].start - left->start);
    if (tokenizer_kind(tok, left->merged) != TOKEN_NORMAL)
        return NO_MERGE;
    return (uint64_t)rank_of_score(tok->scores[left->merged]) << 32 | at;
}

/* The best merge is found with a tournament tree, a binary tree in an array: leaves from `count` on, each
 * node the lesser of its two children. Unlike a heap it holds no stale entries, and neighbouring updates
 * share their cache lines. */
static void set_leaf(uint64_t *tree, size_t count, size_t at, uint64_t key) {
    size_t node = count + at;
    for (tree[node] = key; node > 1; node /= 2) {
        key = MIN(key, tree[node ^ 1]);
        if (tree[node / 2] == key)
            break;
        tree[node / 2] = key;
    }
}

static void merge_symbols(const tokenizer *tok, const char *word, symbol *symbols, size_t count,
                          uint64_t *tree) {
    for (uint32_t i = 0; i < count; i++)
        tree[count + i] = merge_key(tok, word, symbols, count, i);
    for (size_t node = count - 1; node > 0; node--)
        tree[node] = MIN(tree[2 * node], tree[2 * node + 1]);
    while (tree[1] != NO_MERGE) {
        uint32_t at = (uint32_t)tree[1];
        symbol *left = &symbols[at];
        set_leaf(tree, count, left->next, NO_MERGE);
        left->id = left->merged;
        left->next = symbols[left->next].next;
        symbols[left->next].previous = at;
        set_leaf(tree, count, at, merge_key(tok, word, symbols, count, at));
        if (at)
            set_leaf(tree, count, left->previous, merge_key(tok, word, symbols, count, left->previous));
    }
}

/* Splits a word into its initial symbols and returns how many there are. A byte that has no token is left
 * out, as `tokenizers` does. */
static size_t first_symbols(const tokenizer *tok, const char *word, size_t size, symbol *symbols) {
    uint32_t count = 0;
    for (size_t at = 0, length = 1; at < size; at += length) {
        int32_t id = tok->bpe.byte_tokens[(uint8_t)word[at]], code;
        if (tok->bpe.by_character) {
            length = utf8_decode(word + at, size - at, &code);
            id = index_find(&tok->by_bytes, word + at, length);
        } else if (id == TOKEN_NONE) {
            continue;
        }
        symbols[count] = (symbol){.id = id, .start = (uint32_t)at, .previous = count - 1, .next = count + 1};
        count++;
    }
    symbols[count] = (symbol){.start = (uint32_t)size};
    return count;
}

static void emit_bytes(encoder *enc, const char *bytes, size_t size) {
    for (size_t i = 0; i < size; i++) {
        int32_t id = enc->tok->bpe.byte_tokens[(uint8_t)bytes[i]];
        if (id == TOKEN_NONE) {
            encoder_emit(enc, enc->tok->unknown);
            return;
        }
        encoder_emit(enc, id);
    }
}

static void merge_word(encoder *enc, const char *word, size_t size) {
    if (!array_reserve(&enc->symbols, size + 1) || !array_reserve(&enc->tournament, 2 * size)) {
        enc->failed = true;
        return;
    }
    symbol *symbols = enc->symbols.items;
    size_t count = first_symbols(enc->tok, word, size, symbols);
    if (count > 1)
        merge_symbols(enc->tok, word, symbols, count, enc->tournament.items);
    for (const symbol *part = symbols; part < symbols + count; part = &symbols[part->next]) {
        if (part->id != TOKEN_NONE)
            encoder_emit(enc, part->id);
        else
            emit_bytes(enc, word + part->start, symbols[part->next].start - part->start);
    }
}

/* Most words are a single token, so each token records whether merging its bytes gives it back. This cache
 * needs no lock and no eviction, because threads that race store the same answer. */
void bpe_encode_word(encoder *enc, const char *word, size_t size) {
    const tokenizer *tok = enc->tok;
    int32_t id = index_find(&tok->by_bytes, word, size);
    if (id == TOKEN_NONE || tok->kinds[id] != TOKEN_NORMAL) {
        merge_word(enc, word, size);
        return;
    }
    int reached = atomic_load_explicit(&tok->bpe.reached[id], memory_order_relaxed);
    if (reached == REACHED_YES || tok->bpe.ignore_merges) {
        encoder_emit(enc, id);
        return;
    }
    size_t before = enc->out->count;
    merge_word(enc, word, size);
    if (reached == REACHED_UNKNOWN && !enc->failed) {
        bool same = enc->out->count == before + 1 && enc->out->items[before] == id;
        atomic_store_explicit(&tok->bpe.reached[id], same ? REACHED_YES : REACHED_NO, memory_order_relaxed);
    }
}
