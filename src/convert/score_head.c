#include "convert/score_head.h"

#include <string.h>

#define SCORE_NAME "cls.output.weight"

/* Without a false token the second row stays zero, so the score is the true token's logit. */
static bool read_token_rows(const source *src, const source_tensor *head, const json_t *settings, float *rows,
                            read_scratch *scratch, error *err) {
    static const char *const keys[] = {"true_token_id", "false_token_id"};
    for (size_t i = 0; i < 2; i++) {
        const json_t *id = json_member(settings, keys[i]);
        if (i && !id)
            break;
        if (!json_is_integer(id) || (size_t)json_integer_value(id) >= src->vocabulary)
            return fail(err, "%s: the LogitScore module's %s must be the id of a token", src->origin.path,
                        keys[i]);
        if (head && !source_read_rows(head, (size_t)json_integer_value(id), 1, rows + i * head->info.dims[0],
                                      scratch, err))
            return false;
    }
    return true;
}

static void drop_tensor(source *src, const char *name) {
    const source_tensor *t = source_find(src, name);
    if (!t)
        return;
    size_t index = (size_t)(t - src->tensors.items);
    memmove(src->tensors.items + index, t + 1, (--src->tensors.count - index) * sizeof *t);
}

bool score_head_build(source *src, const json_t *logit_score, error *err) {
    const source_tensor *head = source_find(src, logit_score ? "output.weight" : SCORE_NAME);
    head = head ? head : source_find(src, "token_embd.weight");
    /* A source whose weights are not downloaded yet has no tensors, and only its settings are checked. */
    if (!head)
        return !logit_score || read_token_rows(src, NULL, logit_score, NULL, NULL, err);
    size_t width = head->info.dims[0];
    float *rows = ARENA_NEW(&src->mem, float, 2 * width);
    if (!rows)
        return fail_memory(err);
    read_scratch scratch = {0};
    bool ok = logit_score ? read_token_rows(src, head, logit_score, rows, &scratch, err)
                          : source_read_rows(head, 0, 1, rows, &scratch, err);
    read_scratch_free(&scratch);
    drop_tensor(src, SCORE_NAME);
    drop_tensor(src, "output.weight");
    source_tensor score = {.info = {SCORE_NAME, TYPE_F32, 2, {width, 2, 1, 1}, .data = rows}};
    return ok && (array_push(&src->tensors, score) || fail_memory(err));
}
