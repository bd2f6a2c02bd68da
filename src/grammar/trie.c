#include "grammar/trie.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "base/util.h"
#include "grammar/dfa.h"

typedef struct spelling {
    meta_string text; /* first, for compare_texts() */
    int32_t token;
    uint8_t plain; /* its characters; UINT8_MAX if it is not plain */
} spelling;

meta_string trie_token_text(const token_trie *trie, int32_t id) {
    token_kind kind = tokenizer_kind(trie->tok, id);
    meta_string bytes = tokenizer_bytes(trie->tok, id);
    bool is_text = kind == TOKEN_NORMAL || kind == TOKEN_USER_DEFINED || kind == TOKEN_BYTE;
    if (!is_text || tokenizer_is_end(trie->tok, id) || bytes.size > TOKEN_BYTE_LIMIT)
        bytes.size = 0;
    return bytes;
}

static uint8_t count_plain(meta_string text) {
    size_t count = 0;
    for (size_t at = 0; at < text.size; count++) {
        int32_t code;
        at += utf8_decode(text.data + at, text.size - at, &code);
        if (code != UTF8_INCOMPLETE && !range_has_plain(code, code))
            return UINT8_MAX;
    }
    return count <= PLAIN_TOKEN_LIMIT ? (uint8_t)count : UINT8_MAX;
}

/* Where the child that begins with the first of these sorted tokens ends. */
static size_t child_size(const spelling *tokens, size_t count, size_t depth) {
    size_t size = 1;
    while (size < count && tokens[size].text.data[depth] == tokens[0].text.data[depth])
        size++;
    bool has_twin = size > 1 && tokens[1].text.size == depth + 1;
    return has_twin ? 1 : size;
}

/* The tokens share their first `depth` bytes, and have more. */
static bool add_children(token_trie *trie, size_t parent, const spelling *tokens, size_t count,
                         size_t depth) {
    size_t child = trie->nodes.count;
    for (size_t at = 0; at < count; at += child_size(tokens + at, count - at, depth)) {
        trie_node node = {.byte = (uint8_t)tokens[at].text.data[depth]};
        node.token = tokens[at].text.size == depth + 1 ? tokens[at].token : TOKEN_NONE;
        if (!array_push(&trie->nodes, node))
            return false;
    }
    trie->nodes.items[parent].children = (uint32_t)child;
    trie->nodes.items[parent].child_count = (uint32_t)(trie->nodes.count - child);
    for (size_t at = 0; at < count; child++) {
        size_t size = child_size(tokens + at, count - at, depth), ended = tokens[at].text.size == depth + 1;
        for (size_t i = at; i < at + size; i++)
            trie->nodes.items[child].longest = MAX(trie->nodes.items[child].longest, tokens[i].plain);
        if (!add_children(trie, child, tokens + at + ended, size - ended, depth + 1))
            return false;
        at += size;
    }
    return true;
}

static bool add_root(token_trie *trie, uint32_t *root, const spelling *tokens, size_t count) {
    *root = (uint32_t)trie->nodes.count;
    return array_push(&trie->nodes, (trie_node){.token = TOKEN_NONE}) &&
           add_children(trie, *root, tokens, count, 0);
}

/* Moves plain tokens from the list to the masks, and returns how many tokens are left. */
static size_t slice_plain(token_trie *trie, spelling *tokens, size_t count) {
    size_t left = 0;
    for (size_t i = 0; i < count; i++) {
        if (tokens[i].plain != UINT8_MAX)
            mask_set(trie->plain + tokens[i].plain * trie->words, tokens[i].token);
        else
            tokens[left++] = tokens[i];
    }
    for (size_t i = 0; i < PLAIN_TOKEN_LIMIT * trie->words; i++)
        trie->plain[i + trie->words] |= trie->plain[i];
    return left;
}

static bool arrange(token_trie *trie, spelling *tokens) {
    size_t count = 0;
    for (int32_t id = 0; (size_t)id < tokenizer_size(trie->tok); id++) {
        meta_string text = trie_token_text(trie, id);
        tokens[count] = (spelling){text, id, count_plain(text)};
        count += text.size > 0;
        if (tokenizer_is_end(trie->tok, id)) {
            if (!array_push(&trie->ends, id))
                return false;
        } else if (tokenizer_kind(trie->tok, id) != TOKEN_UNUSED) {
            mask_set(trie->ordinary, id);
        }
    }
    qsort(tokens, count, sizeof *tokens, compare_texts);
    return add_root(trie, &trie->all, tokens, count) &&
           add_root(trie, &trie->not_plain, tokens, slice_plain(trie, tokens, count));
}

token_trie *token_trie_create(const tokenizer *tok, error *err) {
    token_trie *trie = calloc(1, sizeof *trie);
    spelling *tokens = calloc(tokenizer_size(tok), sizeof *tokens);
    if (trie) {
        *trie = (token_trie){.tok = tok, .words = CEIL_DIV(tokenizer_size(tok), 64)};
        trie->plain = calloc((PLAIN_TOKEN_LIMIT + 1) * trie->words, sizeof *trie->plain);
        trie->ordinary = calloc(trie->words, sizeof *trie->ordinary);
    }
    bool ok = trie && tokens && trie->plain && trie->ordinary && arrange(trie, tokens);
    free(tokens);
    if (ok)
        return trie;
    token_trie_free(trie);
    fail_memory(err);
    return NULL;
}

void token_trie_free(token_trie *trie) {
    if (!trie)
        return;
    free(trie->nodes.items);
    free(trie->plain);
    free(trie->ordinary);
    free(trie->ends.items);
    free(trie);
}

size_t token_trie_mask_words(const token_trie *trie) {
    return trie->words;
}
