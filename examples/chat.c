/* Answers one question with libingot.
 *
 *   cc chat.c $(pkg-config --cflags --libs ingot) -o chat
 *   ./chat HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" */
#include <ingot.h>
#include <stdio.h>

static bool print(void *stream, const char *text, size_t size) {
    return fwrite(text, 1, size, stream) == size && fflush(stream) == 0;
}

static bool answer(ingot_model *model, const char *question, ingot_error *err) {
    ingot_message message = {.role = "user", .content = question};
    ingot_settings settings = ingot_default_settings(model);
    settings.max_tokens = 200;
    settings.on_text = print;
    settings.user = stdout;
    return ingot_chat(model, &message, 1, &settings, NULL, err);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    ingot_error err;
    ingot_model *model = ingot_open(argv[1], NULL, &err);
    bool ok = model && answer(model, argv[2], &err);
    ingot_close(model);
    if (ok)
        putchar('\n');
    else
        fprintf(stderr, "%s\n", err.message);
    return !ok;
}
