#include "server/events.h"

void events_write_json(buffer *out, json_t *value) {
    json_write(out, value, 0);
    json_decref(value);
}

void events_write_unclosed(buffer *out, json_t *object) {
    events_write_json(out, object);
    buffer_truncate(out, out->size - 1);
}

json_t *events_time(time_t when) {
    char text[64] = "";
    struct tm parts;
    if (gmtime_r(&when, &parts))
        strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return json_string(text);
}

void events_write(buffer *out, const char *type, json_t *fields) {
    json_t *event = json_pack("{s:s}", "type", type);
    out->failed |= json_object_update_new(event, fields) != 0;
    buffer_printf(out, "event: %s\ndata: ", type);
    events_write_json(out, event);
    buffer_puts(out, "\n\n");
}

json_t *events_part_id(const char *prefix, const reply_header *header, int choice, size_t part) {
    return json_sprintf("%s_%.16s%02x%02zx", prefix, header->id, (unsigned)choice, part);
}

bool events_awaits_results(const reply_piece *piece) {
    size_t count = piece->parser->parts.count;
    return piece->finish == FINISH_END_TOKEN && count &&
           piece->parser->parts.items[count - 1].kind == PART_CALL;
}
