/* tokenizer_driver MODEL [OUT.gguf] < TEXTS.json
 * Loads a folder or a GGUF once and prints, for each text of a JSON array, its ids with and without special
 * tokens and what the latter decode to. Saves the imported metadata as a vocabulary-only GGUF if asked. */
#include <stdio.h>
#include <stdlib.h>

#include "base/json.h"
#include "format/gguf_writer.h"
#include "tokenizer/tokenizer.h"

static error err;

static void check(bool ok) {
    if (!ok) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

static tokenizer *open_tokenizer(const char *model, const char *save_path) {
    metadata imported = {0};
    gguf *file = NULL;
    check(file_is_folder(model) ? tokenizer_import(&imported, model, 0, &err)
                                : (file = gguf_open(model, &err)) != NULL);
    if (save_path) {
        meta_set_string(&imported, "general.architecture", "llama");
        check(gguf_save(save_path, &imported, NULL, 0, &err));
    }
    tokenizer *tok = tokenizer_load(file ? &file->meta : &imported, &err);
    check(tok);
    gguf_close(file);
    meta_free(&imported);
    return tok;
}

static void print_ids(buffer *out, const tokenizer *tok, const json_t *text, bool special, token_list *ids) {
    encode_options options = {.add_special = special, .parse_special = special};
    ids->count = 0;
    check(tokenizer_encode(tok, json_string_value(text), json_string_length(text), options, ids, &err));
    buffer_printf(out, "\"%s\":[", special ? "special" : "plain");
    for (size_t i = 0; i < ids->count; i++)
        buffer_printf(out, i ? ",%d" : "%d", ids->items[i]);
    buffer_puts(out, "],");
}

int main(int argc, char **argv) {
    check(argc > 1 || fail(&err, "usage: tokenizer_driver MODEL [OUT.gguf] < TEXTS.json"));
    tokenizer *tok = open_tokenizer(argv[1], argv[2]);
    json_t *texts = json_read_file("-", &err);
    check(texts);
    buffer out = {0}, decoded = {0};
    token_list ids = {0};
    for (size_t i = 0; i < json_array_size(texts); i++) {
        buffer_puts(&out, i ? ",{" : "{");
        print_ids(&out, tok, json_array_get(texts, i), true, &ids);
        print_ids(&out, tok, json_array_get(texts, i), false, &ids);
        buffer_truncate(&decoded, 0);
        tokenizer_decode(tok, ids.items, ids.count, true, &decoded);
        buffer_puts(&out, "\"text\":");
        json_write_string(&out, buffer_text(&decoded), decoded.size, true);
        buffer_putc(&out, '}');
    }
    printf("[%s]\n", buffer_text(&out));
    free(ids.items);
    buffer_free(&out);
    buffer_free(&decoded);
    json_decref(texts);
    tokenizer_free(tok);
    return 0;
}
