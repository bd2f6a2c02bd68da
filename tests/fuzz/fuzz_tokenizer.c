/* A folder's tokenizer and template files, as an object of files. Other input is a tokenizer.model. All of it
 * is also text to encode, and a corpus. */
#include "fuzz.h"

#include "base/utf8.h"
#include "chat/chat_template.h"
#include "corpus/corpus.h"

static void round_trip(const uint8_t *data, size_t size) {
    token_list tokens = {0};
    buffer text = {0};
    const char *valid = (const char *)data;
    size = utf8_valid_prefix(valid, size);
    check(tokenizer_encode(fixture_tokenizer(), valid, size, (encode_options){0}, &tokens, &failure));
    tokenizer_decode(fixture_tokenizer(), tokens.items, tokens.count, true, &text);
    check(text.size == size && (!size || memcmp(text.data, valid, size) == 0));
    buffer_free(&text);
    free(tokens.items);
}

void fuzz_tokenizer(const uint8_t *data, size_t size, json_t *json) {
    const char *path = scratch_file(json ? "corpus" : "tokenizer.model", data, size);
    const char *folder = scratch_folder(json);
    metadata meta = {0};
    if (explained(tokenizer_import(&meta, folder, size % 2 ? 0 : 300, &failure) &&
                  chat_template_import(&meta, folder, &failure)))
        tokenizer_exercise(&meta);
    meta_free(&meta);
    corpus text = {0};
    explained(
        corpus_read(&text, &path, 1, fixture_tokenizer(), &fixture_model()->file->meta, false, &failure));
    corpus_free(&text);
    round_trip(data, size);
}
