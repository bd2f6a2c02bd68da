/* Vocabularies for tiktoken, which give each token's bytes in base64 and its rank, and no merges. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "tokenizer/algorithm.h"
#include "tokenizer/draft.h"

enum {
    /* Deriving merges takes time and memory by the sum of the tokens' squared sizes. */
    MERGE_WORK_LIMIT = 1 << 28,
};

static bool set_token(draft *d, int64_t id, meta_string base64, error *err) {
    buffer bytes = {0}, spelling = {0};
    bool ok = draft_decode_base64(&bytes, base64);
    byte_level_spell(&spelling, (meta_string){bytes.data, bytes.size});
    ok = buffer_ok(&bytes, err) && buffer_ok(&spelling, err) &&
         (ok || fail(err, "token %" PRId64 " is not in base64; download the file again", id)) &&
         draft_set(d, id, (meta_string){spelling.data, spelling.size}, TOKEN_NORMAL, err);
    buffer_free(&bytes);
    buffer_free(&spelling);
    return ok;
}

/* tiktoken joins the two neighbours whose concatenation has the lowest rank. So every way to cut a token into
 * two others is a merge, in the order of the ranks. */
static bool derive_merges(draft *d, error *err) {
    uint64_t work = 0;
    for (size_t id = 0; id < d->tokens.count; id++)
        work += (uint64_t)d->tokens.items[id].text.size * d->tokens.items[id].text.size;
    if (work > MERGE_WORK_LIMIT)
        return fail(err, "its tokens are too long to derive merges from; download the file again");
    if (!draft_index(d, err))
        return false;
    for (size_t id = 0; id < d->tokens.count; id++) {
        meta_string text = d->tokens.items[id].text;
        for (size_t cut = 1; cut < text.size; cut++) {
            meta_string left = {text.data, cut}, right = {text.data + cut, text.size - cut};
            if (draft_find(d, left) != TOKEN_NONE && draft_find(d, right) != TOKEN_NONE &&
                !draft_add_merge(d, left, right, err))
                return false;
        }
    }
    return d->merges.count || fail(err, "there is no vocabulary in it; download the file again");
}

/* A line of tiktoken.model, as Kimi K2 has it: a token, a space, and its rank, which is also its id. */
static bool read_ranked_line(draft *d, meta_string line, error *err) {
    if (strspn(line.data, " \t") >= line.size)
        return true;
    const char *gap = memchr(line.data, ' ', line.size);
    char *end = NULL;
    int64_t rank = gap ? strtoll(gap, &end, 10) : TOKEN_NONE;
    if (!gap || end == gap || end + strspn(end, " \t") != line.data + line.size)
        return fail(err, "the line after token %zu is not a token and its rank; download the file again",
                    d->tokens.count);
    return set_token(d, rank, (meta_string){line.data, (size_t)(gap - line.data)}, err);
}

bool read_tiktoken(draft *d, const char *path, const folder_settings *settings, error *err) {
    /* The pattern is in the Python code of this class, which Kimi's repositories bring along. */
    if (!settings_name_class(settings, "TikToken"))
        return draft_unknown_class(path, err);
    draft_use_byte_level(d, pre_tokenizer_named("kimi-k2"), true, false);
    return draft_read_lines(d, path, read_ranked_line, err) &&
           (derive_merges(d, err) || fail_in(err, "%s", path));
}

static bool has_rank(const json_t *entry, size_t index, error *err) {
    const json_t *rank = json_member(entry, "rank");
    return (json_is_integer(rank) && (size_t)json_integer_value(rank) == index) ||
           fail(err, "a list of tokens has no rank %zu in its place; download the file again", index);
}

/* Older files have no list, and mean these. The ids past either are reserved. */
static bool set_tekken_controls(draft *d, const json_t *list, size_t count, error *err) {
    static const char *const unlisted[] = {"<unk>",
                                           "<s>",
                                           "</s>",
                                           "[INST]",
                                           "[/INST]",
                                           "[AVAILABLE_TOOLS]",
                                           "[/AVAILABLE_TOOLS]",
                                           "[TOOL_RESULTS]",
                                           "[/TOOL_RESULTS]",
                                           "[TOOL_CALLS]",
                                           "[IMG]",
                                           "<pad>",
                                           "[IMG_BREAK]",
                                           "[IMG_END]",
                                           "[PREFIX]",
                                           "[MIDDLE]",
                                           "[SUFFIX]",
                                           "[SYSTEM_PROMPT]",
                                           "[/SYSTEM_PROMPT]",
                                           "[TOOL_CONTENT]"};
    for (size_t id = 0; id < count; id++) {
        char reserved[32];
        snprintf(reserved, sizeof reserved, "<SPECIAL_%zu>", id);
        const char *usual = !list && id < COUNT_OF(unlisted) ? unlisted[id] : reserved;
        const json_t *entry = json_array_get(list, id);
        meta_string text =
            entry ? json_meta_string(json_member(entry, "token_str")) : (meta_string){usual, strlen(usual)};
        if ((entry && !has_rank(entry, id, err)) || !draft_set(d, (int64_t)id, text, TOKEN_CONTROL, err))
            return false;
    }
    return draft_index(d, err);
}

/* The control tokens take the first ids. The list of the others is longer than the model's vocabulary. */
static bool read_tekken_tokens(draft *d, const json_t *root, error *err) {
    const json_t *config = json_member(root, "config"), *list = json_member(root, "vocab");
    const json_t *controls = json_member(root, "special_tokens");
    size_t first = (size_t)json_integer_value(json_member(config, "default_num_special_tokens"));
    size_t size = (size_t)json_integer_value(json_member(config, "default_vocab_size"));
    if (first >= size || size - first > json_array_size(list) || json_array_size(controls) > first)
        return fail(err, "default_vocab_size and default_num_special_tokens do not fit its lists; download "
                         "the file again");
    const pre_tokenizer *pre = pre_tokenizer_matching(
        &(pre_tokenizer){.patterns = {json_member_string(config, "pattern")}, .ignore_merges = true});
    if (!pre)
        return fail(err, "its pattern is not supported; see docs/tokenizers.md");
    draft_use_byte_level(d, pre, true, false);
    for (size_t rank = 0; rank < size - first; rank++) {
        const json_t *entry = json_array_get(list, rank);
        if (!has_rank(entry, rank, err) ||
            !set_token(d, (int64_t)MIN(first + rank, VOCABULARY_LIMIT),
                       json_meta_string(json_member(entry, "token_bytes")), err))
            return false;
    }
    return derive_merges(d, err) && set_tekken_controls(d, controls, first, err);
}

bool read_tekken(draft *d, const char *path, error *err) {
    json_t *root = json_read_object(path, err);
    bool ok = root && (read_tekken_tokens(d, root, err) || fail_in(err, "%s", path));
    json_decref(root);
    if (!ok)
        return false;
    d->unknown = draft_find(d, (meta_string){"<unk>", strlen("<unk>")});
    d->bos = draft_find(d, (meta_string){"<s>", strlen("<s>")});
    d->eos = draft_find(d, (meta_string){"</s>", strlen("</s>")});
    d->add_bos = true;
    return true;
}
