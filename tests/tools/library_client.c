/* Uses only the public header: library_client MODEL PROMPT [DRAFT [plain]]. Prints the prompt's token count,
 * then one line for each way of generating. */
#include <ingot.h>
#include <stdio.h>
#include <stdlib.h>

/* `user` counts the pieces that are still wanted. */
static bool print_piece(void *user, const char *text, size_t size) {
    for (size_t i = 0; i < size; i++)
        putchar(text[i] == '\n' ? ' ' : text[i]);
    return --*(int *)user > 0;
}

static bool print_result(const ingot_result *result) {
    const char *const endings[] = {"stop", "length", "callback"};
    return printf("\t%s\t%d\t%d\t%d\t%d\n", endings[result->finish], result->cached_tokens,
                  result->reply_tokens, result->drafted_tokens, result->accepted_tokens) > 0;
}

static bool exercise(ingot_model *model, const char *prompt, ingot_error *err) {
    int32_t *tokens;
    size_t count;
    if (!ingot_tokenize(model, prompt, &tokens, &count, err))
        return false;
    free(tokens);
    printf("%zu of %d\n", count, ingot_context(model));

    int pieces = 100;
    ingot_settings settings = ingot_default_settings(model);
    settings.temperature = 0;
    settings.max_tokens = 8;
    settings.on_text = print_piece;
    settings.user = &pieces;
    ingot_result result;
    ingot_message question = {"user", prompt};
    if (!ingot_chat(model, &question, 1, &settings, &result, err) || !print_result(&result) ||
        !ingot_generate(model, prompt, &settings, &result, err) || !print_result(&result))
        return false;
    pieces = 2;
    return ingot_generate(model, prompt, &settings, &result, err) && print_result(&result);
}

int main(int argc, char **argv) {
    ingot_error err = {"usage: library_client MODEL PROMPT [DRAFT [plain]]"};
    ingot_options options = {.context = 512, .draft = argc > 3 ? argv[3] : NULL, .no_speculation = argc > 4};
    ingot_model *model = argc >= 3 ? ingot_open(argv[1], &options, &err) : NULL;
    bool ok = model && exercise(model, argv[2], &err);
    ingot_close(model);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    return !ok;
}
