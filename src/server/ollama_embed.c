/* POST /api/embed and /api/embeddings. They are /v1/embeddings in another shape, so that answers them, with
 * the vectors in base64, and its reply is rewritten. */
#include <openssl/evp.h>
#include <stdlib.h>

#include "base/system.h"
#include "base/util.h"
#include "server/events.h"
#include "server/fields.h"
#include "server/ollama.h"

/* *out is NULL if there is no input: Ollama then only loads the model. */
static bool embed(const pooled_call *call, json_t **out) {
    const json_t *input = json_member(call->body, "input");
    *out = NULL;
    if (!input || field_is(call->body, "input", "") || (json_is_array(input) && !json_array_size(input)))
        return true;
    if (json_object_set_new((json_t *)call->body, "encoding_format", json_string("base64")) != 0)
        return refuse_memory(call->why);
    buffer text = {0};
    pooled_call inner = *call;
    inner.reply = &text;
    error err;
    bool ok =
        embeddings_answer(&inner) &&
        ((*out = json_parse(text.data, text.size, "the embeddings", &err)) || refuse_error(call->why, &err));
    buffer_free(&text);
    return ok;
}

static void write_vector(buffer *out, const json_t *item, bool normalizes) {
    const json_t *encoded = json_member(item, "embedding");
    size_t size = json_string_length(encoded);
    float *values = malloc(size / 4 * 3 + 1);
    out->failed |= !values;
    if (!values)
        return;
    /* The padding decodes to less than one more float. */
    int count = EVP_DecodeBlock((uint8_t *)values, (const uint8_t *)json_string_value(encoded), (int)size) /
                (int)sizeof *values;
    if (normalizes)
        vector_normalize(values, count);
    buffer_putc(out, '[');
    for (int i = 0; i < count; i++)
        buffer_printf(out, i ? ",%.9g" : "%.9g", values[i]);
    buffer_putc(out, ']');
    free(values);
}

/* Its vectors always have the length 1. */
bool ollama_embed(const pooled_call *call) {
    double start = system_seconds();
    json_t *answer;
    if (!embed(call, &answer))
        return false;
    const json_t *items = json_member(answer, "data");
    events_write_unclosed(
        call->reply,
        json_pack("{s:o, s:I, s:I}", "model", json_text_of(call->model), "total_duration",
                  (json_int_t)((system_seconds() - start) * 1e9), "prompt_eval_count",
                  json_integer_value(json_member(json_member(answer, "usage"), "prompt_tokens"))));
    buffer_puts(call->reply, ",\"embeddings\":[");
    for (size_t i = 0; i < json_array_size(items); i++) {
        buffer_puts(call->reply, i ? "," : "");
        write_vector(call->reply, json_array_get(items, i), true);
    }
    buffer_puts(call->reply, "]}");
    json_decref(answer);
    return !call->reply->failed || refuse_memory(call->why);
}

bool ollama_embed_one(const pooled_call *call) {
    json_t *prompt = json_member(call->body, "prompt"), *answer;
    if (!field_text(call->body, "prompt", &(meta_string){0}, call->why) ||
        !(json_object_set((json_t *)call->body, "input", prompt ? prompt : json_null()) == 0 ||
          refuse_memory(call->why)) ||
        !embed(call, &answer))
        return false;
    buffer_puts(call->reply, "{\"embedding\":");
    if (answer)
        write_vector(call->reply, json_array_get(json_member(answer, "data"), 0), false);
    buffer_puts(call->reply, answer ? "}" : "[]}");
    json_decref(answer);
    return !call->reply->failed || refuse_memory(call->why);
}
