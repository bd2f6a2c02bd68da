#include "engine/stops.h"

#include <string.h>

#include "base/util.h"

/* Where the stop first occurs, counting one that the end of the text cuts off; `size` if nowhere. */
static size_t first_start(meta_string stop, const char *text, size_t size) {
    size_t at = 0;
    while (at < size &&
           (text[at] != stop.data[0] || memcmp(text + at, stop.data, MIN(stop.size, size - at)) != 0))
        at++;
    return at;
}

stop_result stops_search(const meta_string *stops, size_t count, const char *text, size_t size) {
    stop_result found = {.index = -1};
    size_t found_end = size, clear = size;
    for (size_t i = 0; i < count; i++) {
        size_t start = first_start(stops[i], text, size), end = start + stops[i].size;
        clear = MIN(clear, start);
        if (end < found_end || (end == found_end && (found.index < 0 || start < found.clear))) {
            found = (stop_result){(int)i, start};
            found_end = end;
        }
    }
    return found.index >= 0 ? found : (stop_result){-1, clear};
}
