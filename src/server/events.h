/* What the dialects share when they write a reply. */
#pragma once

#include "server/dialect.h"

/* Appends the JSON, which it takes over. */
void events_write_json(buffer *out, json_t *value);
/* The same for an object that has members, without its closing brace. */
void events_write_unclosed(buffer *out, json_t *object);
/* Appends a server-sent event whose name is also its "type". It takes over `fields`, an object. */
void events_write(buffer *out, const char *type, json_t *fields);

/* As RFC 3339 writes it, in UTC. */
json_t *events_time(time_t when);
/* The id of a part of a reply, such as a call. */
json_t *events_part_id(const char *prefix, const reply_header *header, int choice, size_t part);

static inline json_t *events_part_text(const reply_part *part) {
    return json_text(part->text.data, part->text.size);
}

/* Whether the choice ended with a complete tool call. */
bool events_awaits_results(const reply_piece *piece);
