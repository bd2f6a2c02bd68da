#include "server/tokens.h"

#include <stdlib.h>

#include "server/fields.h"

enum {
    BYTES_FOR_AN_ID = 64, /* in the list, as JSON and in the reply */
    COPIES_OF_A_TEXT = 4, /* decoded, as JSON, and twice in the reply */
};

bool tokens_read_ids(const json_t *ids, const char *field, const tokenizer *tok, token_list *out,
                     problem *why) {
    bool ok = json_is_array(ids);
    for (size_t i = 0; ok && i < json_array_size(ids); i++) {
        const json_t *id = json_array_get(ids, i);
        ok = json_is_integer(id) && (uint64_t)json_integer_value(id) < tokenizer_size(tok);
        if (ok && !array_push(out, (int32_t)json_integer_value(id)))
            return refuse_memory(why);
    }
    return ok || refuse_field(why, field, "must hold token ids from 0 to %zu", tokenizer_size(tok) - 1);
}

static bool encode_text(const session *run, const json_t *body, token_list *out, problem *why) {
    /* Each spelling keeps its own default: vLLM adds BOS to a "prompt", llama.cpp adds none to "content". */
    const json_t *prompt = json_member(body, "prompt"),
                 *text = prompt ? prompt : json_member(body, "content");
    encode_options options = {.add_special = prompt, .parse_special = true};
    if (!json_is_string(text))
        return refuse_field(why, "prompt", "must be a string");
    if (!field_bool(body, "add_special_tokens", &options.add_special, why) ||
        !field_bool(body, "add_special", &options.add_special, why) ||
        !field_bool(body, "parse_special", &options.parse_special, why))
        return false;
    error err;
    return tokenizer_encode(run->tok, json_string_value(text), json_string_length(text), options, out,
                            &err) ||
           refuse_error(why, &err);
}

json_t *tokens_encode(const session *run, const json_t *body, problem *why) {
    token_list tokens = {0};
    json_t *ids =
        encode_text(run, body, &tokens, why) && charge_or_refuse(tokens.count * BYTES_FOR_AN_ID, why)
            ? json_array()
            : NULL;
    for (size_t i = 0; ids && i < tokens.count; i++)
        ids = json_appended(ids, json_integer(tokens.items[i]));
    free(tokens.items);
    return json_pack("{s:o, s:I, s:i}", "tokens", ids, "count", (json_int_t)tokens.count, "max_model_len",
                     session_context(run));
}

json_t *tokens_decode(const session *run, const json_t *body, problem *why) {
    token_list tokens = {0};
    buffer text = {0};
    bool ok = tokens_read_ids(json_member(body, "tokens"), "tokens", run->tok, &tokens, why);
    uint64_t size = 0;
    for (size_t i = 0; i < tokens.count; i++)
        size += tokenizer_bytes(run->tok, tokens.items[i]).size;
    ok = ok && charge_or_refuse(size * COPIES_OF_A_TEXT, why);
    if (ok)
        tokenizer_decode(run->tok, tokens.items, tokens.count, true, &text);
    json_t *string = ok && !text.failed ? json_text(text.data, text.size) : NULL;
    free(tokens.items);
    buffer_free(&text);
    return json_pack("{s:O, s:o}", "prompt", string, "content", string);
}

static json_t *token_text(const tokenizer *tok, int32_t token) {
    meta_string bytes = tokenizer_bytes(tok, token);
    return token == TOKEN_NONE ? json_null() : json_text(bytes.data, bytes.size);
}

json_t *tokens_describe(const session *run, const json_t *body, problem *why) {
    (void)body, (void)why;
    return json_pack("{s:o, s:o}", "bos_token", token_text(run->tok, tokenizer_bos(run->tok)), "eos_token",
                     token_text(run->tok, tokenizer_eos(run->tok)));
}
