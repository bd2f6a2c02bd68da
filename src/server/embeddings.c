#include "server/embeddings.h"

#include <limits.h>
#include <math.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "server/fields.h"
#include "server/tokens.h"

#define SEND_TEXT                                                                                            \
    "if they come from another tokenizer, send the text (in LangChain, set "                                 \
    "check_embedding_ctx_length=False)"

enum {
    MAX_INPUTS = 2048,
    BYTES_FOR_A_VALUE = 20, /* as a float, and as text in the reply */
};

/* A request's inputs, and then their results. */
typedef struct input_set {
    const pooled_call *call;
    const char *field;
    token_list tokens; /* of all inputs, end to end */
    size_t start;      /* of the one that is being read */
    ARRAY(embedder_input) inputs;
    float *results;
} input_set;

static void input_set_free(input_set *set) {
    free(set->tokens.items);
    free(set->inputs.items);
    free(set->results);
}

/* The model's default prompt goes first, as in sentence-transformers. */
static bool add_text(input_set *set, const json_t *text) {
    const char *prompt = meta_get_string(&set->call->run->model->file->meta, EMBEDDING_PROMPT_KEY);
    buffer whole = {0};
    buffer_puts(&whole, prompt ? prompt : "");
    buffer_append(&whole, json_string_value(text), json_string_length(text));
    encode_options how = {.add_special = true, .parse_special = true};
    error err;
    bool ok = buffer_ok(&whole, &err) &&
              tokenizer_encode(set->call->run->tok, buffer_text(&whole), whole.size, how, &set->tokens, &err);
    buffer_free(&whole);
    return ok || refuse_error(set->call->why, &err);
}

/* Some clients send the ids of OpenAI's tokenizer, which would give a meaningless vector. They lack the token
 * that the model's own tokenizer puts first or, if there is none, last. */
static bool check_own_ids(const input_set *set) {
    const tokenizer *tok = set->call->run->tok;
    bool starts = tokenizer_adds_bos(tok);
    if (set->tokens.count == set->start || (!starts && !tokenizer_adds_eos(tok)))
        return true;
    int32_t wanted = starts ? tokenizer_bos(tok) : tokenizer_eos(tok);
    return set->tokens.items[starts ? set->start : set->tokens.count - 1] == wanted ||
           refuse_field(set->call->why, set->field,
                        "has token ids at index %zu that lack this model's %s token, %d; " SEND_TEXT,
                        set->inputs.count, starts ? "start" : "end", wanted);
}

static bool add_ids(input_set *set, const json_t *ids) {
    size_t size = tokenizer_size(set->call->run->tok);
    for (size_t i = 0; i < json_array_size(ids); i++)
        if (json_integer_value(json_array_get(ids, i)) >= (json_int_t)size)
            return refuse_field(set->call->why, set->field, "must hold token ids from 0 to %zu; " SEND_TEXT,
                                size - 1);
    return tokens_read_ids(ids, set->field, set->call->run->tok, &set->tokens, set->call->why) &&
           check_own_ids(set);
}

/* Makes one input of the tokens that were added since the last. */
static bool end_input(input_set *set, size_t second_text) {
    problem *why = set->call->why;
    size_t size = set->tokens.count - set->start, context = (size_t)session_context(set->call->run);
    set->start = set->tokens.count;
    if (size == 0)
        return refuse_field(why, set->field, "is empty at index %zu", set->inputs.count);
    if (size > context) {
        refuse_field(why, set->field,
                     "has %zu tokens at index %zu%s, but the context holds %zu; shorten or split it%s", size,
                     set->inputs.count, second_text ? ", with the query" : "", context,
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

/* The inputs may wait for a long time, and their tokens are far smaller than their JSON. */
static bool drop_body(const input_set *set) {
    const pooled_call *call = set->call;
    if (!call->drop_body)
        return true;
    call->drop_body(call->wait.context);
    return charge_or_refuse(set->tokens.count * sizeof(int32_t), call->why);
}

static bool run_inputs(input_set *set) {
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

/* A reply is an object whose last member is the list of results. */
static void begin_reply(const input_set *set, const char *list_name) {
    buffer *out = set->call->reply;
    buffer_puts(out, "{\"object\":\"list\",\"model\":");
    json_write_string(out, set->call->model, strlen(set->call->model), false);
    buffer_printf(out, ",\"usage\":{\"prompt_tokens\":%zu,\"total_tokens\":%zu},\"%s\":[", set->tokens.count,
                  set->tokens.count, list_name);
}

static bool end_reply(const pooled_call *call) {
    buffer_puts(call->reply, "]}");
    return !call->reply->failed || refuse_memory(call->why);
}

static bool add_input(input_set *set, const json_t *input) {
    const pooled_call *call = set->call;
    if (!json_is_string(input) && !json_is_array(input))
        return refuse_field(call->why, set->field, "must be a string, token ids, or an array of either");
    return (json_is_string(input) ? add_text(set, input) : add_ids(set, input)) && end_input(set, 0);
}

static bool read_inputs(input_set *set) {
    const json_t *input = json_member(set->call->body, set->field);
    size_t count = json_array_size(input);
    if (count == 0 || json_is_number(json_array_get(input, 0)))
        return add_input(set, input);
    if (count > MAX_INPUTS)
        return refuse_field(set->call->why, set->field, "has %zu items, but the limit is %d", count,
                            MAX_INPUTS);
    for (size_t i = 0; i < count; i++)
        if (!add_input(set, json_array_get(input, i)))
            return false;
    return true;
}

static void write_base64(buffer *out, const float *values, int count) {
    int bytes = count * (int)sizeof *values;
    buffer_putc(out, '"');
    unsigned char *room = buffer_extend(out, (size_t)CEIL_DIV(bytes, 3) * 4);
    if (room) /* the NUL that it adds falls on the buffer's own */
        EVP_EncodeBlock(room, (const unsigned char *)values, bytes);
    buffer_putc(out, '"');
}

/* Nine digits give back the same f32. */
static void write_floats(buffer *out, const float *values, int count) {
    for (int i = 0; i < count; i++)
        buffer_printf(out, "%c%.9g", i ? ',' : '[', values[i]);
    buffer_putc(out, ']');
}

/* sentence-transformers applies truncate_dim after normalizing, and OpenAI's API applies `dimensions` before.
 * `asked` is the request's `dimensions`, or 0. */
static bool write_embeddings(const input_set *set, int asked, bool as_base64) {
    const model_shape *shape = &set->call->run->model->shape;
    buffer *out = set->call->reply;
    int64_t stored = 0;
    meta_get_int(&set->call->run->model->file->meta, EMBEDDING_DIMENSIONS_KEY, &stored);
    int dimensions = asked ? asked : stored > 0 && stored < shape->width ? (int)stored : shape->width;
    begin_reply(set, "data");
    for (size_t i = 0; i < set->inputs.count; i++) {
        float *values = set->results + i * shape->width;
        if (shape->normalizes)
            vector_normalize(values, asked ? asked : shape->width);
        buffer_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", i ? "," : "", i);
        (as_base64 ? write_base64 : write_floats)(out, values, dimensions);
        buffer_putc(out, '}');
    }
    return end_reply(set->call);
}

bool embeddings_answer(const pooled_call *call) {
    const model_shape *shape = &call->run->model->shape;
    if (shape->pooling == POOLING_NONE)
        return refuse_model(call->why,
                            "this model has no pooling, so it gives no embeddings; serve an embedding "
                            "model, such as sentence-transformers/all-MiniLM-L6-v2");
    if (shape->pooling == POOLING_RANK)
        return refuse_model(call->why,
                            "this model is a cross-encoder, and gives no embeddings; use /v1/rerank");
    int dimensions = 0;
    const char *format = "float";
    if (!field_int(call->body, "dimensions", 1, shape->width, &dimensions, call->why) ||
        !field_string(call->body, "encoding_format", &format, call->why))
        return false;
    bool as_base64 = strcmp(format, "base64") == 0;
    if (!as_base64 && strcmp(format, "float") != 0)
        return refuse_field(call->why, "encoding_format", "must be float or base64");
    input_set set = {.call = call, .field = "input"};
    bool ok = read_inputs(&set) && drop_body(&set) && run_inputs(&set) &&
              write_embeddings(&set, dimensions, as_base64);
    input_set_free(&set);
    return ok;
}

static const json_t *document_text(const json_t *documents, size_t index) {
    const json_t *document = json_array_get(documents, index);
    return json_is_object(document) ? json_member(document, "text") : document;
}

/* A pair is [CLS] query [SEP] document [SEP], so the document loses its start token. */
static bool add_pair(input_set *set, const token_list *query, const json_t *document) {
    token_list *tokens = &set->tokens;
    for (size_t i = 0; i < query->count; i++)
        if (!array_push(tokens, query->items[i]))
            return refuse_memory(set->call->why);
    size_t second = tokens->count;
    if (!add_text(set, document))
        return false;
    if (tokenizer_adds_bos(set->call->run->tok))
        memmove(tokens->items + second, tokens->items + second + 1,
                (--tokens->count - second) * sizeof(int32_t));
    return end_input(set, query->count);
}

static bool read_pairs(input_set *set, const json_t *documents) {
    problem *why = set->call->why;
    const json_t *text = json_member(set->call->body, "query");
    size_t count = json_array_size(documents);
    if (!json_is_string(text))
        return refuse_field(why, "query", "must be a string");
    if (count < 1 || count > MAX_INPUTS)
        return refuse_field(why, set->field, "must be an array of 1 to %d texts", MAX_INPUTS);
    input_set query = {.call = set->call};
    bool ok = add_text(&query, text);
    for (size_t i = 0; ok && i < count; i++)
        ok = json_is_string(document_text(documents, i))
                 ? add_pair(set, &query.tokens, document_text(documents, i))
                 : refuse_field(why, set->field, "must hold strings, or objects with a text");
    input_set_free(&query);
    return ok;
}

typedef struct ranked {
    float score;
    size_t index;
} ranked;

static int best_first(const void *a, const void *b) {
    const ranked *x = a, *y = b;
    if (x->score != y->score)
        return x->score > y->score ? -1 : 1;
    return x->index < y->index ? -1 : x->index > y->index;
}

typedef struct rank_options {
    int top_n;
    bool raw_scores, return_documents;
} rank_options;

static bool write_ranking(const input_set *set, const json_t *documents, const rank_options *options) {
    ranked order[MAX_INPUTS];
    for (size_t i = 0; i < set->inputs.count; i++)
        order[i] = (ranked){set->results[i], i};
    qsort(order, set->inputs.count, sizeof *order, best_first);
    buffer *out = set->call->reply;
    begin_reply(set, "results");
    for (size_t i = 0; i < MIN(set->inputs.count, (size_t)options->top_n); i++) {
        double score = order[i].score;
        buffer_printf(out, "%s{\"index\":%zu,\"relevance_score\":", i ? "," : "", order[i].index);
        json_write_real(out, options->raw_scores ? score : 1 / (1 + exp(-score)));
        if (options->return_documents) {
            buffer_puts(out, ",\"document\":{\"text\":");
            json_write(out, document_text(documents, order[i].index), 0);
            buffer_putc(out, '}');
        }
        buffer_putc(out, '}');
    }
    return end_reply(set->call);
}

bool rerank_answer(const pooled_call *call) {
    if (call->run->model->shape.pooling != POOLING_RANK)
        return refuse_model(call->why, "this model cannot rank documents; serve a cross-encoder, such as "
                                       "cross-encoder/ms-marco-MiniLM-L6-v2");
    rank_options options = {.top_n = INT_MAX};
    if (!field_int(call->body, "top_n", 1, INT_MAX, &options.top_n, call->why) ||
        !field_bool(call->body, "raw_scores", &options.raw_scores, call->why) ||
        !field_bool(call->body, "return_documents", &options.return_documents, call->why))
        return false;
    input_set set = {.call = call, .field = "documents"};
    const json_t *documents = json_member(call->body, set.field);
    bool ok = read_pairs(&set, documents) && (options.return_documents || drop_body(&set)) &&
              run_inputs(&set) && write_ranking(&set, documents, &options);
    input_set_free(&set);
    return ok;
}
