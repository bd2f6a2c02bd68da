/* The oldest formats, which are bare lists: vocab.json with merges.txt, and WordPiece's vocab.txt. They don't
 * say how a text is split, so the tokenizer's class has to. */
#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "tokenizer/draft.h"

#define LITERAL(text) ((meta_string){text, sizeof(text) - 1})

static const struct {
    const char *class_name, *pre;
    bool nfc;
} byte_level_classes[] = {
    {"GPT2", "gpt-2", false},
    {"Qwen2", "qwen2", true},
};

bool draft_unknown_class(const char *path, error *err) {
    return fail(err,
                "%s: tokenizer_config.json names no tokenizer_class whose pre-tokenizer is known; "
                "save the tokenizer as tokenizer.json",
                path);
}

bool draft_read_lines(draft *d, const char *path, line_reader *read_line, error *err) {
    buffer text = {0};
    bool ok = file_read_text(&text, path, JSON_FILE_LIMIT, err);
    for (size_t at = 0, size; ok && at < text.size; at += size + 1) {
        const char *end = memchr(text.data + at, '\n', text.size - at);
        size = end ? (size_t)(end - text.data) - at : text.size - at;
        ok = read_line(d, (meta_string){text.data + at, size}, err) || fail_in(err, "%s", path);
    }
    buffer_free(&text);
    return ok;
}

/* No stored token holds white space, so any at the end of a line is an editor's. */
static meta_string without_trailing_space(meta_string line) {
    while (line.size && (line.data[line.size - 1] == ' ' || line.data[line.size - 1] == '\t'))
        line.size--;
    return line;
}

static bool read_merge_line(draft *d, meta_string line, error *err) {
    line = without_trailing_space(line);
    return !line.size || strncmp(line.data, "#version", 8) == 0 || draft_add_merge_line(d, line, err);
}

static bool read_token_line(draft *d, meta_string line, error *err) {
    return draft_set(d, (int64_t)d->tokens.count, without_trailing_space(line), TOKEN_NORMAL, err);
}

/* The tokens that a class takes for special without any file saying so. */
static int32_t make_control(draft *d, meta_string text) {
    int32_t id = draft_find(d, text);
    if (id != TOKEN_NONE)
        d->tokens.items[id].kind = TOKEN_CONTROL;
    return id;
}

bool read_vocab_and_merges(draft *d, const char *vocab_path, const char *merges_path,
                           const folder_settings *settings, error *err) {
    for (size_t i = 0; i < COUNT_OF(byte_level_classes); i++)
        if (settings_name_class(settings, byte_level_classes[i].class_name))
            draft_use_byte_level(d, pre_tokenizer_named(byte_level_classes[i].pre), false,
                                 byte_level_classes[i].nfc);
    if (!d->model)
        return draft_unknown_class(vocab_path, err);
    if (json_is_true(json_object_get(settings->tokenizer_config, "add_prefix_space")))
        return fail(err, "%s: byte-level BPE with add_prefix_space is not supported; see docs/tokenizers.md",
                    vocab_path);
    json_t *vocabulary = json_read_object(vocab_path, err);
    bool ok = vocabulary && (draft_set_vocabulary(d, vocabulary, err) || fail_in(err, "%s", vocab_path));
    json_decref(vocabulary);
    if (!ok)
        return false;
    make_control(d, LITERAL("<|endoftext|>"));
    return draft_read_lines(d, merges_path, read_merge_line, err) &&
           (d->merges.count ||
            fail(err, "%s: there are no merges in it; download the file again", merges_path));
}

bool read_wordpiece_list(draft *d, const char *path, const folder_settings *settings, error *err) {
    if (!settings_name_bert(settings))
        return draft_unknown_class(path, err);
    if (!draft_read_lines(d, path, read_token_line, err) || !draft_index(d, err))
        return false;
    draft_use_bert_settings(d, settings);
    d->bos = make_control(d, LITERAL("[CLS]"));
    d->eos = make_control(d, LITERAL("[SEP]"));
    d->unknown = make_control(d, LITERAL("[UNK]"));
    make_control(d, LITERAL("[PAD]"));
    make_control(d, LITERAL("[MASK]"));
    d->add_bos = d->add_eos = d->framing_known = true;
    return (d->bos != TOKEN_NONE && d->eos != TOKEN_NONE && d->unknown != TOKEN_NONE) ||
           fail(err, "%s: needs [CLS], [SEP] and [UNK], each on a line of its own; download the file again",
                path);
}
