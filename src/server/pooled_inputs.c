#include "server/pooled_inputs.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"
#include "server/fields.h"

enum {
    BYTES_FOR_A_VALUE = 20, /* as a float, and as text in the reply */
};

/* A boolean as Jina, Ollama and TEI have it, or the side to discard as Cohere does. */
static bool read_truncate(input_set *set, bool *wanted) {
    const json_t *value = json_member(set->call->body, "truncate");
    const char *word = json_is_string(value) ? json_string_value(value) : "";
    set->cuts_start = strcasecmp(word, "start") == 0;
    *wanted = json_is_true(value) || set->cuts_start || strcasecmp(word, "end") == 0;
    return *wanted || !value || json_is_false(value) || strcasecmp(word, "none") == 0 ||
           refuse_field(set->call->why, "truncate", "must be true, false, START, END or NONE");
}

static bool read_side(input_set *set, const char *name) {
    const char *side = NULL;
    if (!field_string(set->call->body, name, &side, set->call->why))
        return false;
    if (!side)
        return true;
    set->cuts_start = strcasecmp(side, "left") == 0;
    return set->cuts_start || strcasecmp(side, "right") == 0 ||
           refuse_field(set->call->why, name, "must be left or right");
}

bool inputs_open(input_set *set, const pooled_call *call, const char *field) {
    *set = (input_set){.call = call, .field = field};
    int context = session_context(call->run), asked = 0;
    bool wanted;
    if (!read_truncate(set, &wanted) || !read_side(set, "truncation_side") ||
        !read_side(set, "truncation_direction") ||
        !field_limit(call->body, "truncate_prompt_tokens", 1, &asked, call->why))
        return false;
    if (asked > context && asked != INT_MAX)
        return refuse_field(call->why, "truncate_prompt_tokens",
                            "is %d, but the context holds %d; -1 cuts to that", asked, context);
    set->limit = asked ? (size_t)MIN(asked, context) : wanted ? (size_t)context : SIZE_MAX;
    return true;
}

bool inputs_encode(const input_set *set, meta_string text, encode_options how, token_list *out) {
    error err;
    return tokenizer_encode(set->call->run->tok, text.data, text.size, how, out, &err) ||
           refuse_error(set->call->why, &err);
}

void inputs_cut(const input_set *set, token_list *tokens, size_t first, size_t spared, size_t keep) {
    size_t count = tokens->count - first - spared;
    if (count <= keep)
        return;
    int32_t *gap = tokens->items + first + (set->cuts_start ? 0 : keep);
    memmove(gap, gap + count - keep, (spared + (set->cuts_start ? keep : 0)) * sizeof *gap);
    tokens->count -= count - keep;
}

bool inputs_check_room(const input_set *set, size_t fixed) {
    return set->limit > fixed ||
           refuse_field(set->call->why, set->field,
                        "can't be cut to %zu tokens, because the model adds %zu of its own", set->limit,
                        fixed);
}

void inputs_free(input_set *set) {
    free(set->tokens.items);
    free(set->inputs.items);
    free(set->results);
}

bool inputs_end(input_set *set, size_t second_text) {
    problem *why = set->call->why;
    size_t size = set->tokens.count - set->start, context = (size_t)session_context(set->call->run);
    set->start = set->tokens.count;
    if (size == 0)
        return refuse_field(why, set->field, "is empty at index %zu", set->inputs.count);
    if (size > context) {
        refuse_field(why, set->field,
                     "has %zu tokens at index %zu%s, but the context holds %zu; shorten or split it, or set "
                     "truncate%s",
                     size, set->inputs.count,
                     set->call->run->model->shape.pooling == POOLING_RANK ? ", with the query" : "", context,
                     size <= (size_t)set->call->run->model->shape.context
                         ? ", or start the server with a larger -c"
                         : "");
        why->code = "context_length_exceeded";
        return false;
    }
    return charge_or_refuse(size * sizeof(int32_t), why) &&
           (array_push(&set->inputs, (embedder_input){NULL, (int)size, (int)second_text}) ||
            refuse_memory(why));
}

bool inputs_drop_body(const input_set *set) {
    const pooled_call *call = set->call;
    if (!call->drop_body)
        return true;
    call->drop_body(call->wait.context);
    return charge_or_refuse(set->tokens.count * sizeof(int32_t), call->why);
}

bool inputs_run(input_set *set) {
    const pooled_call *call = set->call;
    const int32_t *next = set->tokens.items;
    for (size_t i = 0; i < set->inputs.count; next += set->inputs.items[i++].size)
        set->inputs.items[i].tokens = next;
    size_t values = set->inputs.count * (size_t)embedder_size(call->run->embedder);
    if (!charge_or_refuse(values * BYTES_FOR_A_VALUE, call->why))
        return false;
    set->results = calloc(MAX(values, 1), sizeof *set->results);
    if (!set->results)
        return refuse_memory(call->why);
    error err;
    if (!embedder_run(call->run->embedder, set->inputs.items, set->inputs.count, set->results, call->wait,
                      &err))
        return err.kind != ERROR_CANCELLED && refuse_error(call->why, &err);
    for (size_t i = 0; i < values; i++)
        if (!isfinite(set->results[i]))
            return refuse(call->why, 500, "internal_error",
                          "the model's result is not finite; convert it again, or if it runs on a GPU, use "
                          "--device cpu");
    return true;
}

void inputs_begin_reply(const input_set *set, const char *list_name) {
    buffer *out = set->call->reply;
    buffer_puts(out, "{\"object\":\"list\",\"model\":");
    json_write_string(out, set->call->model, strlen(set->call->model), false);
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu},\"%s\":[", set->tokens.count,
                  set->tokens.count, list_name);
}

bool inputs_end_reply(const input_set *set, const char *closing) {
    buffer_puts(set->call->reply, closing);
    return !set->call->reply->failed || refuse_memory(set->call->why);
}
