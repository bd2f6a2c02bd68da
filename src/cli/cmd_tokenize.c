/* ingot tokenize: the token ids of a text. */
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "cli/command.h"
#include "format/gguf.h"
#include "hub/hub.h"
#include "tokenizer/tokenizer.h"

enum {
    INPUT_LIMIT = 1 << 30,
};

typedef struct tokenize_arguments {
    const char *prompt, *file;
    bool plain, no_bos, no_parse_special, pieces, json;
} tokenize_arguments;

#define FIELD(name) .offset = offsetof(tokenize_arguments, name)

static const option options[] = {
    {"-p --prompt", "TEXT", "the text, instead of standard input", OPTION_TEXT, FIELD(prompt)},
    {"-f --file", "FILE", "read the text from a file", OPTION_TEXT, FIELD(file)},
    {"--plain", NULL, "short for --no-bos --no-parse-special", OPTION_FLAG, FIELD(plain)},
    {"--no-bos", NULL, "add no BOS or EOS", OPTION_FLAG, FIELD(no_bos)},
    {"--no-parse-special", NULL, "keep control tokens spelled in the text as text", OPTION_FLAG,
     FIELD(no_parse_special)},
    {"--pieces", NULL, "give each token's text beside its id", OPTION_FLAG, FIELD(pieces)},
    {"--json --ids", NULL, "print JSON, as is the default", OPTION_FLAG, FIELD(json)},
    {0},
};

/* No weights are read, so a folder of tokenizer files or a vocabulary-only GGUF will do. */
static tokenizer *open_tokenizer(const model_source *source, error *err) {
    metadata imported = {0};
    gguf *file = NULL;
    bool found = source->kind == SOURCE_FOLDER ? tokenizer_import(&imported, source->path, 0, err)
                                               : (file = gguf_open(source->path, err)) != NULL;
    tokenizer *tok = found ? tokenizer_load(file ? &file->meta : &imported, err) : NULL;
    if (found && !tok)
        fail_in(err, "%s", source->path);
    gguf_close(file);
    meta_free(&imported);
    return tok;
}

static bool read_text(buffer *text, const tokenize_arguments *args, error *err) {
    if (!args->prompt)
        return file_read(text, args->file ? args->file : "-", INPUT_LIMIT, err);
    buffer_puts(text, args->prompt);
    return buffer_ok(text, err);
}

static bool print_tokens(const tokenizer *tok, const token_list *tokens, bool pieces, error *err) {
    buffer out = {0};
    buffer_putc(&out, '[');
    for (size_t i = 0; i < tokens->count; i++) {
        buffer_puts(&out, !i ? "" : pieces ? ",\n " : ", ");
        buffer_printf(&out, pieces ? "{\"id\": %d, \"piece\": " : "%d", tokens->items[i]);
        if (pieces) {
            meta_string bytes = tokenizer_bytes(tok, tokens->items[i]);
            json_write_string(&out, bytes.data, bytes.size, false);
            buffer_putc(&out, '}');
        }
    }
    buffer_putc(&out, ']');
    bool ok = buffer_ok(&out, err);
    if (ok)
        puts(out.data);
    buffer_free(&out);
    return ok;
}

static bool tokenize(const tokenizer *tok, const tokenize_arguments *args, error *err) {
    encode_options how = {
        .add_special = !args->plain && !args->no_bos,
        .parse_special = !args->plain && !args->no_parse_special,
    };
    buffer text = {0};
    token_list tokens = {0};
    bool ok = read_text(&text, args, err) && tokenizer_encode(tok, text.data, text.size, how, &tokens, err) &&
              print_tokens(tok, &tokens, args->pieces, err);
    free(tokens.items);
    buffer_free(&text);
    return ok;
}

static int run(void *arguments, word_list operands, error *err) {
    const tokenize_arguments *args = arguments;
    if (args->prompt && args->file) {
        fail_as(err, ERROR_USAGE, "give the text with --prompt or with --file, not both");
        return EXIT_USAGE;
    }
    arena mem = {0};
    model_source source;
    tokenizer *tok = NULL;
    bool ok = hub_resolve(&source, operands.items[0], HUB_NO_WEIGHTS, &mem, err) &&
              (tok = open_tokenizer(&source, err)) && tokenize(tok, args, err);
    tokenizer_free(tok);
    arena_free(&mem);
    return ok ? EXIT_DONE : EXIT_FAILED;
}

const command tokenize_command = {
    .name = "tokenize",
    .operands = "MODEL",
    .summary = "Print the token ids of a text as a JSON array",
    .example = "ingot tokenize HuggingFaceTB/SmolLM2-135M-Instruct < prompt.txt",
    .min_operands = 1,
    .max_operands = 1,
    .options = options,
    .defaults = &(const tokenize_arguments){0},
    .size = sizeof(tokenize_arguments),
    .run = run,
};
