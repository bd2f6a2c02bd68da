/* Images in a request's messages, in any dialect's form. They come inside the request: no URL is fetched. */
#pragma once

#include "server/dialect.h"

bool images_is_part(const json_t *part);
/* Adds the part's image to the request's image_inputs, and its mark to `text`. `field` is blamed for a
 * refusal. */
bool images_read_part(const json_t *part, const char *field, api_request *out, buffer *text, problem *why);
