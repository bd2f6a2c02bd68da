/* tiktoken.model, as Kimi K2 has it: each line is a token's bytes in base64, a space, and its rank and id. */
#include <stdlib.h>
#include <string.h>

#include "tokenizer/algorithm.h"
#include "tokenizer/draft.h"

static bool read_ranked_line(draft *d, meta_string line, error *err) {
    if (strspn(line.data, " \t") >= line.size)
        return true;
    const char *gap = memchr(line.data, ' ', line.size);
    char *end = NULL;
    int64_t rank = gap ? strtoll(gap, &end, 10) : TOKEN_NONE;
    buffer bytes = {0}, spelling = {0};
    bool ok = gap && end > gap && end + strspn(end, " \t") == line.data + line.size &&
              draft_decode_base64(&bytes, (meta_string){line.data, (size_t)(gap - line.data)});
    byte_level_spell(&spelling, (meta_string){bytes.data, bytes.size});
    ok = buffer_ok(&bytes, err) && buffer_ok(&spelling, err) &&
         (ok ||
          fail(err, "the line after token %zu is not a token in base64 and its rank; download the file again",
               d->tokens.count)) &&
         draft_set(d, rank, (meta_string){spelling.data, spelling.size}, TOKEN_NORMAL, err);
    buffer_free(&bytes);
    buffer_free(&spelling);
    return ok;
}

/* tiktoken joins the two neighbours whose concatenation has the lowest rank. So every way to cut a token into
 * two others is a merge, in the order of the ranks. */
static bool derive_merges(draft *d, error *err) {
    for (size_t id = 0; id < d->tokens.count; id++) {
        meta_string text = d->tokens.items[id].text;
        for (size_t cut = 1; cut < text.size; cut++) {
            meta_string left = {text.data, cut}, right = {text.data + cut, text.size - cut};
            if (draft_find(d, left) != TOKEN_NONE && draft_find(d, right) != TOKEN_NONE &&
                !draft_add_merge(d, left, right, err))
                return false;
        }
    }
    return true;
}

bool read_tiktoken(draft *d, const char *path, const folder_settings *settings, error *err) {
    /* The pattern is in the Python code of this class, which Kimi's repositories bring along. */
    if (!settings_name_class(settings, "TikToken"))
        return draft_unknown_class(path, err);
    draft_use_byte_level(d, pre_tokenizer_named("kimi-k2"), true, false);
    return draft_read_lines(d, path, read_ranked_line, err) && draft_index(d, err) && derive_merges(d, err) &&
           (d->merges.count || fail(err, "%s: there is no vocabulary in it; download the file again", path));
}
