/* The unigram language model (Kudo, "Subword Regularization", 2018): of all ways to cut a word into pieces,
 * the Viterbi algorithm finds the one whose scores have the largest sum. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/unicode.h"

enum {
    UNKNOWN_PENALTY = 10, /* an unknown character scores this much below the rarest piece */
    SUM_RING = UNIGRAM_LONGEST_PIECE + 1,
};

static bool measure_pieces(tokenizer *tok, error *err) {
    double least = INFINITY;
    for (size_t id = 0; id < tok->size; id++) {
        meta_string piece = tok->bytes[id];
        if (tok->kinds[id] != TOKEN_NORMAL || !piece.size)
            continue;
        if (piece.size > UNIGRAM_LONGEST_PIECE || !isfinite(tok->scores[id]))
            return fail(
                err,
                "piece %zu needs a finite score, and a text of at most %d bytes; convert the model again", id,
                UNIGRAM_LONGEST_PIECE);
        uint8_t *longest = &tok->unigram.longest[(uint8_t)piece.data[0]];
        *longest = (uint8_t)MAX(*longest, piece.size);
        least = fmin(least, tok->scores[id]);
    }
    tok->unigram.unknown_score = fmin(least, 0) - UNKNOWN_PENALTY;
    return true;
}

static bool load_map(tokenizer *tok, const metadata *meta, error *err) {
    const meta_entry *stored = meta_find(meta, KEY_CHARSMAP);
    if (!stored || !stored->count)
        return true;
    if (stored->type != META_U8 && stored->type != META_I8)
        return fail(err, KEY_CHARSMAP " must hold bytes; convert the model again");
    return charsmap_load(&tok->unigram.map, (meta_string){stored->values, stored->count}, &tok->mem, err);
}

static bool load(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err) {
    unigram_model *unigram = &tok->unigram;
    tok->unknown = index_find(by_spelling, "<unk>", 5);
    tok->eos = index_find(by_spelling, "</s>", 4);
    /* llama.cpp's early files of XLM-RoBERTa rerankers have no key for the second separator. */
    tok->add_eos = tok->add_separator = true;
    meta_get_bool(meta, KEY_SQUEEZE_SPACES, &unigram->squeeze_spaces);
    unigram->split_words = unigram->squeeze_spaces;
    meta_get_bool(meta, KEY_SPLIT_WORDS, &unigram->split_words);
    meta_get_bool(meta, KEY_STRIP_RIGHT, &unigram->strip_right);
    meta_get_bool(meta, KEY_SPLIT_AT_SPACES, &tok->split_at_spaces);
    return pieces_load_prefix(tok, meta, PREFIX_MISSING, err) && pieces_load_scores(tok, meta, err) &&
           measure_pieces(tok, err) && load_map(tok, meta, err);
}

static void normalize(const tokenizer *tok, meta_string text, buffer *out) {
    size_t start = out->size;
    charsmap_apply(&tok->unigram.map, text, out);
    size_t end = out->size, kept = start;
    while (tok->unigram.strip_right && end > start) {
        int32_t code;
        size_t length = unicode_decode_last(out->data + start, end - start, &code);
        if (!unicode_is_space(code))
            break;
        end -= length;
    }
    for (size_t at = start; at < end; at++)
        if (!tok->unigram.squeeze_spaces || out->data[at] != ' ' || kept == start ||
            out->data[kept - 1] != ' ')
            out->data[kept++] = out->data[at];
    buffer_truncate(out, kept);
}

/* The best paths to the offsets of a word. No piece is as long as the ring, so older sums are not needed. */
typedef struct lattice {
    double sums[SUM_RING];
    int32_t *last_pieces; /* TOKEN_NONE for an unknown character */
    size_t reached;       /* the sums past this offset are not set */
} lattice;

/* Of two paths with the same sum, the first stays. */
static void offer(lattice *paths, size_t end, double sum, int32_t id) {
    while (paths->reached < end)
        paths->sums[++paths->reached % SUM_RING] = -INFINITY;
    if (sum > paths->sums[end % SUM_RING]) {
        paths->sums[end % SUM_RING] = sum;
        paths->last_pieces[end] = id;
    }
}

static bool is_boundary(meta_string word, size_t at) {
    return at == word.size || (word.data[at] & 0xc0) != 0x80;
}

/* Offers every piece that begins at `start`, and returns where the next character does. */
static size_t extend_paths(const tokenizer *tok, lattice *paths, meta_string word, size_t start) {
    size_t next = start + 1, last = MIN(start + tok->unigram.longest[(uint8_t)word.data[start]], word.size);
    while (!is_boundary(word, next))
        next++;
    double sum = paths->sums[start % SUM_RING];
    uint64_t hash = tok->by_bytes.seed;
    bool is_known = false;
    for (size_t end = start + 1; end <= last; end++) {
        hash = fnv1a(hash, word.data + end - 1, 1);
        if (!is_boundary(word, end))
            continue;
        int32_t id = index_find_hashed(&tok->by_bytes, hash, word.data + start, end - start);
        if (id == TOKEN_NONE || tok->kinds[id] != TOKEN_NORMAL)
            continue;
        offer(paths, end, sum + tok->scores[id], id);
        is_known = is_known || end == next;
    }
    if (!is_known)
        offer(paths, next, sum + tok->unigram.unknown_score, TOKEN_NONE);
    return next;
}

/* Follows the best path back from the end. A run of unknown characters is one token. */
static void emit_path(encoder *enc, const int32_t *last_pieces, meta_string word) {
    token_list *out = enc->out;
    size_t first = out->count;
    bool in_unknown = false;
    for (size_t end = word.size; end > 0;) {
        int32_t id = last_pieces[end], code;
        if (id != TOKEN_NONE || !in_unknown)
            encoder_emit(enc, id != TOKEN_NONE ? id : enc->tok->unknown);
        in_unknown = id == TOKEN_NONE;
        end -= in_unknown ? unicode_decode_last(word.data, end, &code) : enc->tok->bytes[id].size;
    }
    for (size_t low = first, high = out->count; low + 1 < high; low++, high--) {
        int32_t id = out->items[low];
        out->items[low] = out->items[high - 1];
        out->items[high - 1] = id;
    }
}

static void encode_word(encoder *enc, meta_string word) {
    if (!array_reserve(&enc->last_pieces, word.size + 1)) {
        enc->failed = true;
        return;
    }
    lattice paths; /* clearing the whole ring for each word would double the time */
    paths.last_pieces = enc->last_pieces.items;
    paths.reached = 0;
    paths.sums[0] = 0;
    for (size_t at = 0; at < word.size;)
        at = extend_paths(enc->tok, &paths, word, at);
    emit_path(enc, paths.last_pieces, word);
}

/* Metaspace: a space goes in front, and each space may begin a word. */
static void encode_spaced(encoder *enc, meta_string text, bool first) {
    buffer *spaced = &enc->scratch;
    buffer_truncate(spaced, 0);
    buffer_putc(spaced, ' ');
    unmark_spaces(spaced, text);
    if (spaced->failed)
        return;
    size_t start = spaced->data[1] == ' ' || !pieces_want_prefix(enc->tok, first);
    for (size_t at = start + 1; at <= spaced->size; at++) {
        if (at == spaced->size || (enc->tok->split_at_spaces && spaced->data[at] == ' ')) {
            encode_word(enc, (meta_string){spaced->data + start, at - start});
            start = at;
        }
    }
}

static void encode(encoder *enc, meta_string text, bool first) {
    size_t start = 0;
    for (size_t at = 0, length; enc->tok->unigram.split_words && at < text.size; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.size - at, &code);
        if (!unicode_is_space(code))
            continue;
        if (at > start)
            encode_spaced(enc, (meta_string){text.data + start, at - start}, first);
        start = at + length;
    }
    if (start < text.size)
        encode_spaced(enc, (meta_string){text.data + start, text.size - start}, first);
}

const algorithm unigram_algorithm = {MODEL_UNIGRAM, unmark_spaces, load, normalize, encode};
