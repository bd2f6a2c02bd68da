/* Follows one sequence through a grammar and says which tokens may come next. */
#pragma once

#include "grammar/grammar.h"

/* A vocabulary arranged for masks. Build it once for a model; any number of threads may share it. */
typedef struct token_trie token_trie;

/* `tok` must outlast the trie, and the trie its matchers. */
token_trie *token_trie_create(const tokenizer *tok, error *err);
void token_trie_free(token_trie *trie);
/* The length of a mask: one bit for each of tokenizer_size() tokens, rounded up. */
size_t token_trie_mask_words(const token_trie *trie);

static inline bool mask_allows(const uint64_t *mask, int32_t id) {
    return mask[id >> 6] >> (id & 63) & 1;
}

/* Used by one thread at a time. The work of each call is bounded: a grammar too ambiguous for that fails
 * with ERROR_USAGE, after which only matcher_free() is of use. */
typedef struct matcher matcher;

/* `trie` may be NULL if only bytes are to be matched. */
matcher *matcher_create(grammar *rules, const token_trie *trie, error *err);
void matcher_free(matcher *m);
/* Its own memory, which grows as it is used. The grammar's is shared, and not counted. */
size_t matcher_bytes(const matcher *m);

/* Sets the bit of each token that may come next, and clears the rest. End tokens are allowed where the text
 * may end. An empty mask is an error: the vocabulary can't spell what the grammar needs. */
bool matcher_fill_mask(matcher *m, uint64_t *mask, error *err);

/* These two leave the matcher as it was if the grammar does not allow the input, and fail with ERROR_FAILED.
 * After an end token the text must end. */
bool matcher_accept_token(matcher *m, int32_t id, error *err);
/* `*fitting`, unless NULL, gets the number of leading bytes that the grammar allows. */
bool matcher_accept_bytes(matcher *m, const char *text, size_t size, size_t *fitting, error *err);

/* Replaces *rest, a piece of the grammar or an earlier result, with what may follow the text in it:
 * PIECE_NOTHING if it does not allow the text. Equal results allow the same texts. This follows any number of
 * texts at once, on a matcher that is used for nothing else. */
bool matcher_advance_piece(matcher *m, piece *rest, const char *text, size_t size, error *err);

/* For looking ahead: the second returns to where the first was called, also after a call that was too
 * ambiguous. */
void matcher_mark(matcher *m);
void matcher_rewind(matcher *m);
/* Spells the text that must come next, each time with the longest token, and returns how many it wrote. */
int matcher_forced_tokens(matcher *m, int32_t *tokens, int most);

/* Whether the text so far is complete, and whether nothing more can follow it. */
bool matcher_may_end(const matcher *m);
bool matcher_must_end(const matcher *m);
