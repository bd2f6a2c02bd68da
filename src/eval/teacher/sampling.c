#include "eval/teacher/sampling.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "corpus/overlap.h"

enum {
    PROMPT_SHARE = 8, /* the first eighth of a passage has too little context to be scored */
    LEAST_PIECE = 2,
    MOST_TOP_UP = 4, /* times as many passages, to make up for repeated text */
};

/* A stretch of one document. One that starts inside it is given a BOS of its own, if the model has one. */
typedef struct piece {
    size_t start;
    int size;
    bool needs_bos;
} piece;

typedef struct sampler {
    const corpus *text;
    const tokenizer *tok;
    int length, longest_prompt;
    ARRAY(piece) pieces;
    size_t total;        /* of the pieces' tokens */
    window_list windows; /* of the whole corpus */
    bool *repeats;       /* for the tokens of one piece */
    /* The points that the chosen passages have, and would have had with their repeated text. */
    size_t kept, offered;
} sampler;

static bool cut_document(sampler *s, size_t start, size_t end, error *err) {
    for (size_t at = start; end - at >= LEAST_PIECE;) {
        piece next = {.start = at, .needs_bos = tokenizer_adds_bos(s->tok) && at > start};
        next.size = (int)MIN(end - at, (size_t)s->length - next.needs_bos);
        if (!array_push(&s->pieces, next))
            return fail_memory(err);
        at += (size_t)next.size;
        s->total += (size_t)next.size + next.needs_bos;
    }
    return report_continue(err) && windows_add(&s->windows, s->text->tokens.items + start, end - start, err);
}

/* A document that occurs several times is taken once. `table` is a hash set with more slots than there are
 * documents. */
static bool is_first_copy(uint64_t *table, size_t slots, const int32_t *tokens, size_t count) {
    uint64_t hash = mix64(fnv1a(FNV1A_START, tokens, count * sizeof *tokens)) | 1;
    size_t at = (hash >> 1) % slots;
    while (table[at] && table[at] != hash)
        at = (at + 1) % slots;
    bool is_first = !table[at];
    table[at] = hash;
    return is_first;
}

static bool cut_documents(sampler *s, error *err) {
    const corpus *text = s->text;
    size_t slots = 2 * text->starts.count + 1;
    uint64_t *table = calloc(slots, sizeof *table);
    bool ok = table || fail_memory(err);
    for (size_t i = 0; ok && i < text->starts.count; i++) {
        size_t start = text->starts.items[i], end = corpus_document_end(text, i);
        ok = end == start || !is_first_copy(table, slots, text->tokens.items + start, end - start) ||
             cut_document(s, start, end, err);
    }
    free(table);
    windows_sort(&s->windows);
    return ok;
}

/* Narrows a passage to the stretch with the most tokens that do not repeat, and returns how many it has. A
 * repeat shorter than LEAK_TOKENS does not end a stretch. */
static int narrow(passage *p, const bool *repeats) {
    int best = 0, fresh = 0, first = 0, last = 0;
    for (int i = p->prompt, end = p->length; i < end; i++) {
        if (repeats[i])
            continue;
        if (!fresh || i - last > LEAK_TOKENS) {
            first = i;
            fresh = 0;
        }
        last = i;
        if (++fresh > best) {
            best = fresh;
            p->prompt = first;
            p->length = last + 1;
        }
    }
    return best;
}

/* Adds no passage if all of the piece repeats. */
static bool take_piece(sampler *s, teacher_plan *plan, piece from) {
    const int32_t *tokens = s->text->tokens.items + from.start;
    int length = from.size + from.needs_bos;
    passage p = {.length = length, .prompt = MAX(length / PROMPT_SHARE, 1)};
    int offered = length - p.prompt;
    memset(s->repeats, 0, (size_t)length * sizeof *s->repeats);
    windows_mark(&s->windows, 2, tokens, (size_t)from.size, s->repeats + from.needs_bos);
    int first_point = p.prompt, fresh = narrow(&p, s->repeats);
    if (!fresh)
        return true;
    /* After a shared opening, the prompt takes some of the passage's own text too, or all prompts would be
     * equal. */
    if (p.prompt > first_point)
        p.prompt += (p.length - p.prompt) / PROMPT_SHARE;
    p.prompt = MIN(p.prompt, s->longest_prompt);
    p.tokens = ARENA_NEW(&plan->mem, int32_t, (size_t)length);
    if (!p.tokens)
        return false;
    p.tokens[0] = tokenizer_bos(s->tok);
    memcpy(p.tokens + from.needs_bos, tokens, (size_t)from.size * sizeof *tokens);
    plan->passages[plan->count++] = p;
    s->kept += (size_t)fresh;
    s->offered += (size_t)offered;
    return true;
}

static bool keep_unused(teacher_plan *plan, piece from, const corpus *text) {
    token_list *unused = &plan->unused;
    if (!array_reserve(unused, unused->count + (size_t)from.size))
        return false;
    memcpy(unused->items + unused->count, text->tokens.items + from.start,
           (size_t)from.size * sizeof(int32_t));
    unused->count += (size_t)from.size;
    return true;
}

/* Takes evenly spaced pieces. Where one only repeats, the next stands in for it. */
static bool choose(sampler *s, teacher_plan *plan, size_t wanted, error *err) {
    plan->count = plan->unused.count = s->kept = s->offered = 0;
    plan->passages = ARENA_NEW(&plan->mem, passage, wanted);
    bool ok = plan->passages != NULL;
    for (size_t i = 0; ok && i < s->pieces.count; i++) {
        size_t taken = plan->count;
        if (taken < wanted && i >= taken * s->pieces.count / wanted)
            ok = take_piece(s, plan, s->pieces.items[i]);
        ok = ok && (plan->count > taken || keep_unused(plan, s->pieces.items[i], s->text));
    }
    return ok || fail_memory(err);
}

static bool choose_enough(sampler *s, teacher_plan *plan, int tokens, error *err) {
    size_t count = s->pieces.count, wanted = MIN(MAX(count * (size_t)tokens / s->total, 1), count);
    if (!choose(s, plan, wanted, err))
        return false;
    /* If everything repeats, overlap_find() will count each text once. */
    if (!s->kept) {
        s->windows.count = 0;
        return choose(s, plan, wanted, err);
    }
    /* Half of the pieces are left, since `auto` calibrates on them. */
    size_t more = MIN(MIN(wanted * s->offered / s->kept, wanted * MOST_TOP_UP), count / 2);
    return 4 * s->kept >= 3 * s->offered || more <= wanted || choose(s, plan, more, err);
}

bool sample_passages(teacher_plan *plan, const corpus *text, const tokenizer *tok, int tokens, int length,
                     int longest_prompt, error *err) {
    sampler s = {.text = text,
                 .tok = tok,
                 .length = length,
                 .longest_prompt = longest_prompt,
                 .repeats = ARENA_NEW(&plan->mem, bool, (size_t)length)};
    bool ok = (s.repeats || fail_memory(err)) && cut_documents(&s, err) &&
              (s.total || fail(err, "the corpus has no text of two tokens or more; give a longer one")) &&
              choose_enough(&s, plan, tokens, err);
    free(s.pieces.items);
    free(s.windows.items);
    return ok;
}
