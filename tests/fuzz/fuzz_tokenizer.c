/* A folder's tokenizer and template files, as an object of files. Other input is a tokenizer.model. All of it
 * is also text to encode, a corpus, and a precompiled character map. */
#include "fuzz.h"

#include "base/utf8.h"
#include "chat/chat_template.h"
#include "corpus/corpus.h"
#include "tokenizer/charsmap.h"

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

/* The map normalizes its own bytes, which hold the labels of its trie. */
static void use_as_charsmap(meta_string stored) {
    static const char sample[] = "A\r\ne\xcc\x81 \xef\xbc\xa1";
    arena mem = {0};
    buffer text = {0};
    charsmap map;
    if (explained(charsmap_load(&map, stored, &mem, &failure))) {
        charsmap_apply(&map, stored, &text);
        charsmap_apply(&map, (meta_string){sample, sizeof sample - 1}, &text);
        check(utf8_valid_prefix(text.data, text.size) == text.size);
    }
    buffer_free(&text);
    arena_free(&mem);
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
    use_as_charsmap((meta_string){(const char *)data, size});
}
