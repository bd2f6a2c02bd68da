#include "server/embeddings.h"

#include <openssl/evp.h>
#include <string.h>

#include "base/util.h"
#include "server/fields.h"
#include "server/pooled_inputs.h"
#include "server/tokens.h"

#define SEND_TEXT                                                                                            \
    "if they come from another tokenizer, send the text (in LangChain, set "                                 \
    "check_embedding_ctx_length=False)"

/* The model's default prompt goes first, as in sentence-transformers. */
static bool add_text(input_set *set, const json_t *text) {
    const char *prompt = meta_get_string(&set->call->run->model->file->meta, EMBEDDING_PROMPT_KEY);
    buffer whole = {0};
    buffer_puts(&whole, prompt ? prompt : "");
    buffer_append(&whole, json_string_value(text), json_string_length(text));
    encode_options how = {.add_special = true, .parse_special = true};
    bool ok = whole.failed
                  ? refuse_memory(set->call->why)
                  : inputs_encode(set, (meta_string){buffer_text(&whole), whole.size}, how, &set->tokens);
    buffer_free(&whole);
    return ok;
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

/* The start and end tokens stay, since the model pools or attends to them. */
static bool cut_input(input_set *set) {
    const tokenizer *tok = set->call->run->tok;
    token_list *tokens = &set->tokens;
    if (tokens->count - set->start <= set->limit)
        return true;
    size_t starts = tokenizer_adds_bos(tok);
    size_t ends = tokenizer_adds_eos(tok) && tokens->items[tokens->count - 1] == tokenizer_eos(tok);
    if (!inputs_check_room(set, starts + ends))
        return false;
    inputs_cut(set, tokens, set->start + starts, ends, set->limit - starts - ends);
    return true;
}

static bool add_input(input_set *set, const json_t *input) {
    const pooled_call *call = set->call;
    if (!json_is_string(input) && !json_is_array(input))
        return refuse_field(call->why, set->field, "must be a string, token ids, or an array of either");
    return (json_is_string(input) ? add_text(set, input) : add_ids(set, input)) && cut_input(set) &&
           inputs_end(set, 0);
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
    int width = embedder_size(set->call->run->embedder);
    int dimensions = asked ? asked : stored > 0 && stored < width ? (int)stored : width;
    inputs_begin_reply(set, "data");
    for (size_t i = 0; i < set->inputs.count; i++) {
        float *values = set->results + i * width;
        if (shape->normalizes)
            vector_normalize(values, asked ? asked : width);
        buffer_printf(out, "%s{\"object\":\"embedding\",\"index\":%zu,\"embedding\":", i ? "," : "", i);
        (as_base64 ? write_base64 : write_floats)(out, values, dimensions);
        buffer_putc(out, '}');
    }
    return inputs_end_reply(set, "]}");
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
    if (!field_int(call->body, "dimensions", 1, embedder_size(call->run->embedder), &dimensions, call->why) ||
        !field_string(call->body, "encoding_format", &format, call->why))
        return false;
    bool as_base64 = strcmp(format, "base64") == 0;
    if (!as_base64 && strcmp(format, "float") != 0)
        return refuse_field(call->why, "encoding_format", "must be float or base64");
    input_set set;
    bool ok = inputs_open(&set, call, "input") && read_inputs(&set) && inputs_drop_body(&set) &&
              inputs_run(&set) && write_embeddings(&set, dimensions, as_base64);
    inputs_free(&set);
    return ok;
}
