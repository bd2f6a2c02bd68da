#include "server/images.h"

#include <ctype.h>
#include <limits.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "server/fields.h"

#define DATA_URL "data:image/png;base64,..."

bool images_is_part(const json_t *part) {
    return field_is(part, "type", "image_url") || field_is(part, "type", "input_image") ||
           field_is(part, "type", "image");
}

/* Either alphabet will do, line breaks may be anywhere, and the padding may be left out. libcrypto takes only
 * the standard form, so the text is first rewritten into that. */
static bool decode_base64(buffer *out, meta_string text) {
    buffer plain = {0};
    char *start = buffer_extend(&plain, text.size + 3), *end = start;
    for (const char *c = text.data; start && c < text.data + text.size; c++)
        if (!isspace((uint8_t)*c))
            *end++ = *c == '-' ? '+' : *c == '_' ? '/' : *c;
    while (end > start && end[-1] == '=')
        end--;
    size_t digits = start ? (size_t)(end - start) : 0, padded = ROUND_UP(digits, 4);
    uint8_t *bytes = start ? buffer_extend(out, padded / 4 * 3) : NULL;
    out->failed |= plain.failed;
    bool ok = true;
    if (bytes) {
        memset(end, '=', padded - digits);
        ok = padded <= INT_MAX && !memchr(start, '=', digits) &&
             EVP_DecodeBlock(bytes, (const uint8_t *)start, (int)padded) == (int)(padded / 4 * 3);
        buffer_truncate(out, digits * 3 / 4);
    }
    buffer_free(&plain);
    return ok;
}

/* The format is found from the bytes, so the media type is ignored. */
static bool find_base64(const json_t *part, const char *field, meta_string *out, problem *why) {
    const json_t *source = json_member(part, "source"), *url = json_member(part, "image_url");
    const json_t *data = json_member(source, "data");
    *out = (meta_string){json_string_value(data), json_string_length(data)};
    if (out->data)
        return true;
    if (!json_is_string(url))
        url = json_member(source ? source : url, "url");
    const char *text = json_string_value(url);
    if (!text)
        return refuse_field(why, field, "has an image without its data; no files are stored here, so send %s",
                            source ? "a source of the type base64" : "an image_url like " DATA_URL);
    if (strncasecmp(text, "data:", strlen("data:")) != 0)
        return refuse_field(why, field, "names an image by its URL, but this server fetches no URL; send %s",
                            source ? "a source of the type base64" : "the image itself, as " DATA_URL);
    size_t comma = strcspn(text, ","), tag = strlen(";base64");
    if (!text[comma] || comma < tag || strncasecmp(text + comma - tag, ";base64", tag) != 0)
        return refuse_field(why, field, "has a data URL that is not like " DATA_URL);
    *out = (meta_string){text + comma + 1, json_string_length(url) - comma - 1};
    return true;
}

static bool add_file(const buffer *file, const char *field, api_request *out, buffer *text, problem *why) {
    error err;
    if (buffer_ok(file, &err) &&
        image_inputs_add(&out->images, out->run->vision_encoder, file->data, file->size, text, &err))
        return true;
    return err.kind == ERROR_USAGE
               ? refuse_field(why, field, "has an image that was refused: %s", err.message)
               : refuse_error(why, &err);
}

bool images_read_part(const json_t *part, const char *field, api_request *out, buffer *text, problem *why) {
    if (!out->run->vision_encoder)
        return refuse_field(why, field, "has an image, but %s", out->run->no_images.message);
    /* The prompt would be refused later in any case; this spares the decoding. */
    size_t context = (size_t)session_context(out->run);
    if (out->images.tokens > context) {
        refuse(why, 400, "context_length_exceeded", PROMPT_TOO_LONG, out->images.tokens, context, context);
        snprintf(why->param, sizeof why->param, "%s", field);
        return false;
    }
    out->images.salt = json_member_string(out->body, "cache_salt");
    meta_string encoded;
    buffer file = {0};
    bool ok =
        find_base64(part, field, &encoded, why) &&
        (decode_base64(&file, encoded) || refuse_field(why, field, "has an image that is not base64")) &&
        add_file(&file, field, out, text, why);
    buffer_free(&file);
    return ok;
}
