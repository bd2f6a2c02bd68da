#include "kvcache/image_mark.h"

#include <string.h>

#include "base/util.h"

void image_mark_fill(const image_mark *mark, int32_t number, int32_t *tokens, int count) {
    for (int position = mark->start; position < MIN(image_mark_end(mark), count); position++)
        tokens[position] = -1 - number;
}

void image_marks_hash_tokens(const image_mark *marks, int mark_count, const int32_t *tokens, int count,
                             int32_t *out) {
    memmove(out, tokens, (size_t)count * sizeof *out);
    for (int i = 0; i < mark_count; i++) {
        uint64_t hash = mix64(fnv1a(FNV1A_START, &marks[i], sizeof *marks));
        image_mark_fill(&marks[i], (int32_t)(hash >> 33), out, count);
    }
}
