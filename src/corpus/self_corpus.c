#include "corpus/self_corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "corpus/chat_encoder.h"
#include "corpus/seeds.h"
#include "corpus/sequences.h"

enum {
    LEAST_PASSAGES = 32, /* of calibration text, so that the fitted seven eighths have every prompt */
    LEAST_LENGTH = 64,
};

typedef struct author {
    const reference *ref;
    token_list prompts[SEED_COUNT + HELD_OUT_SEED_COUNT];
    size_t first_held_out; /* of the passages */
} author;

static bool encode_chat(const reference *ref, const char *text, token_list *out) {
    json_t *messages = json_pack("[{ss ss}]", "role", "user", "content", text);
    chat_input input = {.messages = messages, .add_generation_prompt = true};
    bool ok = ref->chat && chat_encode_messages(ref->tok, ref->chat, input, out, NULL);
    json_decref(messages);
    return ok && out->count > 0;
}

/* Where the model has no template that takes a lone message, a chat becomes a question and an answer. */
static bool encode_seed(const reference *ref, const seed_prompt *seed, token_list *out, error *err) {
    if (seed->is_chat && encode_chat(ref, seed->text, out))
        return true;
    out->count = 0;
    buffer text = {0};
    buffer_printf(&text, seed->is_chat ? "Question: %s\nAnswer:" : "%s", seed->text);
    bool ok = buffer_ok(&text, err) && tokenizer_encode(ref->tok, text.data, text.size,
                                                        (encode_options){.add_special = true}, out, err);
    buffer_free(&text);
    return ok && (out->count > 0 || fail(err, "the tokenizer makes nothing of a built-in prompt"));
}

/* The prompt of passage `index` if `later` is 0, or else the one that many places further in its list. */
static const token_list *prompt_of(const author *a, size_t index, size_t later) {
    if (index < a->first_held_out)
        return &a->prompts[(index + later) % SEED_COUNT];
    return &a->prompts[SEED_COUNT + (index - a->first_held_out + later) % HELD_OUT_SEED_COUNT];
}

/* A prompt that is longer than `room` loses its start. */
static void append_prompt(const token_list *prompt, passage *text, int room) {
    size_t count = MIN(prompt->count, (size_t)room);
    memcpy(text->tokens + text->prompt, prompt->items + prompt->count - count, count * sizeof(int32_t));
    text->prompt += (int)count;
}

static bool has_ended(const author *a, const passage *text) {
    return tokenizer_is_end(a->ref->tok, text->tokens[text->prompt - 1]);
}

static void start_again(void *context, passage *text, size_t index) {
    if (has_ended(context, text))
        append_prompt(prompt_of(context, index, (size_t)text->prompt), text, text->length - text->prompt);
}

static void stop(void *context, passage *text, size_t index) {
    (void)index;
    if (has_ended(context, text))
        text->length = text->prompt;
}

static passage *begin_passages(const author *a, int length, size_t count, arena *mem, error *err) {
    passage *list = ARENA_NEW(mem, passage, count);
    int32_t *tokens = arena_alloc(mem, count, (size_t)length * sizeof *tokens);
    if (!list || !tokens) {
        fail_memory(err);
        return NULL;
    }
    for (size_t i = 0; i < count; i++) {
        list[i] = (passage){.tokens = tokens + i * (size_t)length, .length = length};
        append_prompt(prompt_of(a, i, 0), &list[i], MAX(length / 2, 1));
    }
    return list;
}

/* The text is sampled from nearly the model's own distribution: only the far tail, which derails a small
 * model, is cut. */
static passage *write_part(const reference *ref, corpus_part part, int length, size_t count,
                           size_t first_held_out, arena *mem, error *err) {
    author a = {.ref = ref, .first_held_out = first_held_out};
    writing_rule rule = {
        .label = part == PART_CALIBRATION ? "writing calibration text" : "writing evaluation text",
        .how = {.temperature = 1, .top_p = 1, .min_p = 0.02f, .key = mix64(part + 1)},
        .after_token = part == PART_CALIBRATION ? start_again : stop,
        .context = &a,
    };
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(a.prompts); i++)
        ok = encode_seed(ref, i < SEED_COUNT ? &seed_prompts[part][i] : &held_out_prompts[i - SEED_COUNT],
                         &a.prompts[i], err);
    passage *list = ok ? begin_passages(&a, length, count, mem, err) : NULL;
    backend *runner = list ? reference_start(ref, length, count, err) : NULL;
    ok = runner && passes_write(runner, list, count, &rule, err);
    backend_destroy(runner);
    for (size_t i = 0; ok && i < count; i++)
        list[i].prompt = (int)MIN(prompt_of(&a, i, 0)->count, (size_t)MAX(length / 2, 1));
    for (size_t i = 0; i < COUNT_OF(a.prompts); i++)
        free(a.prompts[i].items);
    return ok ? list : NULL;
}

/* Few sequences are each made of several passages, or most kinds of text would be missing from the fitted
 * ones, and the held-out one would be of a single kind. */
bool self_corpus_for_calibration(const reference *ref, int length, int count, token_list *out, error *err) {
    size_t pieces = 1, each = (size_t)length, sequences = (size_t)count;
    for (; sequences * pieces < LEAST_PASSAGES && each % 2 == 0 && each / 2 >= LEAST_LENGTH; pieces *= 2)
        each /= 2;
    arena mem = {0};
    size_t fitted = 0, held = (size_t)fitted_count(count) * pieces;
    const passage *list = write_part(ref, PART_CALIBRATION, (int)each, sequences * pieces, held, &mem, err);
    bool ok = list && (array_reserve(out, out->count + sequences * (size_t)length) || fail_memory(err));
    for (size_t i = 0; ok && i < sequences * pieces; i++, out->count += each)
        memcpy(out->items + out->count, list[is_held_out(i / pieces, sequences) ? held++ : fitted++].tokens,
               each * sizeof(int32_t));
    arena_free(&mem);
    return ok;
}

passage *self_corpus_for_evaluation(const reference *ref, int length, int count, arena *mem, error *err) {
    return write_part(ref, PART_EVALUATION, length, (size_t)count, SIZE_MAX, mem, err);
}
