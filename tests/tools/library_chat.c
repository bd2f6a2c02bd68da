/* Uses only the public header: library_chat MODEL SEEDS MAX_TOKENS [ROLE CONTENT]... Answers the conversation
 * once for each seed, and prints a line of tab-separated fields: the reasoning and the text in hex, the
 * ingot_finish, and the prompt's and the reply's tokens. The role "raw" continues the content as it is. */
#include <ingot.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_MESSAGES = 16,
    MAX_HEX = 1 << 16,
};

typedef struct reply {
    char reasoning[MAX_HEX], text[MAX_HEX];
} reply;

static bool append_hex(char *out, const char *text, size_t size) {
    size_t at = strlen(out);
    for (size_t i = 0; i < size && at + 2 < MAX_HEX; i++)
        at += (size_t)snprintf(out + at, 3, "%02x", (unsigned char)text[i]);
    return true;
}

static bool keep_reasoning(void *user, const char *text, size_t size) {
    return append_hex(((reply *)user)->reasoning, text, size);
}

static bool keep_text(void *user, const char *text, size_t size) {
    return append_hex(((reply *)user)->text, text, size);
}

static bool answer(ingot_model *model, const ingot_message *messages, size_t count, ingot_settings settings,
                   ingot_error *err) {
    static reply got;
    got.reasoning[0] = got.text[0] = 0;
    settings.on_text = keep_text;
    settings.user = &got;
    ingot_result result;
    bool ok =
        count && strcmp(messages[0].role, "raw") == 0
            ? ingot_generate(model, messages[0].content, &settings, &result, err)
            : ingot_chat_with_reasoning(model, messages, count, &settings, keep_reasoning, &result, err);
    if (ok)
        printf("%s\t%s\t%d\t%d\t%d\n", got.reasoning, got.text, result.finish, result.prompt_tokens,
               result.reply_tokens);
    return ok;
}

int main(int argc, char **argv) {
    ingot_message messages[MAX_MESSAGES];
    size_t count = 0;
    for (int i = 4; i + 1 < argc && count < MAX_MESSAGES; i += 2)
        messages[count++] = (ingot_message){argv[i], argv[i + 1]};
    ingot_error err = {"usage: library_chat MODEL SEEDS MAX_TOKENS [ROLE CONTENT]..."};
    ingot_options options = {.threads = 1, .context = 1024};
    ingot_model *model = argc >= 4 ? ingot_open(argv[1], &options, &err) : NULL;
    bool ok = model != NULL;
    for (uint64_t seed = 0; ok && seed < strtoull(argv[2], NULL, 10); seed++) {
        ingot_settings settings = ingot_default_settings(model);
        settings.seed = seed;
        settings.max_tokens = (int)strtol(argv[3], NULL, 10);
        ok = answer(model, messages, count, settings, &err);
    }
    ingot_close(model);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    return !ok;
}
