#include "server/images.h"

#include <ctype.h>
#include <string.h>

#include "server/fields.h"

#define DATA_URL "data:image/png;base64,..."

bool images_is_part(const json_t *part) {
    return field_is(part, "type", "image_url") || field_is(part, "type", "input_image") ||
           field_is(part, "type", "image");
}

/* Of either alphabet, or -1. */
static int digit_value(char c) {
    return c >= 'A' && c <= 'Z'   ? c - 'A'
           : c >= 'a' && c <= 'z' ? c - 'a' + 26
           : c >= '0' && c <= '9' ? c - '0' + 52
           : c == '+' || c == '-' ? 62
           : c == '/' || c == '_' ? 63
                                  : -1;
}

/* Line breaks may be anywhere, and the padding may be left out. */
static bool decode_base64(buffer *out, meta_string text) {
    uint8_t *start = buffer_extend(out, text.size / 4 * 3 + 2);
    size_t size = 0;
    uint32_t bits = 0, held = 0;
    bool padded = false;
    for (const char *c = text.data; start && c < text.data + text.size; c++) {
        int value = digit_value(*c);
        padded |= *c == '=';
        if (value < 0 && (*c == '=' || isspace((uint8_t)*c)))
            continue;
        if (value < 0 || padded)
            return false;
        bits = bits << 6 | (uint32_t)value;
        held += 6;
        if (held >= 8) {
            held -= 8;
            start[size++] = (uint8_t)(bits >> held);
        }
    }
    buffer_truncate(out, size);
    return true;
}

/* The bytes say what format they are, so the media type is not read. */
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
    if (out->images.tokens > (size_t)session_context(out->run)) {
        refuse_field(why, field, "has an image after %zu tokens of others, but the context is %d",
                     out->images.tokens, session_context(out->run));
        why->code = "context_length_exceeded";
        return false;
    }
    meta_string encoded;
    buffer file = {0};
    bool ok =
        find_base64(part, field, &encoded, why) &&
        (decode_base64(&file, encoded) || refuse_field(why, field, "has an image that is not base64")) &&
        add_file(&file, field, out, text, why);
    buffer_free(&file);
    return ok;
}
