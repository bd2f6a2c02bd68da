#include "eval/teacher/leakage.h"

#include <stdlib.h>

static bool add_corpus(window_list *out, const metadata *meta, const char *path, error *err) {
    corpus text = {0};
    tokenizer *tok = tokenizer_load(meta, err);
    bool ok = tok && corpus_read(&text, &path, 1, tok, meta, false, err) &&
              windows_add(out, text.tokens.items, text.tokens.count, err);
    corpus_free(&text);
    tokenizer_free(tok);
    return ok;
}

static bool add_known(window_list *out, const metadata *meta, const known_text *known, error *err) {
    for (size_t i = 0; known->windows && i < known->windows->count; i++)
        if (!array_push(out, known->windows->items[i]))
            return fail_memory(err);
    for (const char *const *path = known->paths; known->path_count && path < known->paths + known->path_count;
         path++)
        if (!(text_record_has_magic(*path) ? text_record_read(out, *path, err)
                                           : add_corpus(out, meta, *path, err)))
            return false;
    return true;
}

json_t *leakage_measure(const model *m, const teacher *t, const known_text *known, overlap *points,
                        arena *mem, error *err) {
    static const char *const words[] = {
        [TEXT_NONE] = "none", [TEXT_RECORDED] = "recorded", [TEXT_UNKNOWN] = "unknown"};
    const metadata *meta = &m->file->meta;
    window_list windows = {0};
    text_knowledge knowledge;
    bool ok = text_record_find(&windows, meta, &knowledge, err) && add_known(&windows, meta, known, err);
    windows_sort(&windows);
    ok = ok && overlap_find(points, t->plan.passages, t->plan.count, &windows, mem, err);
    free(windows.items);
    if (!ok)
        return NULL;
    knowledge = known->windows ? TEXT_RECORDED : knowledge;
    if (knowledge == TEXT_UNKNOWN && !known->path_count && meta_find(meta, TEXT_RECORDS_KEY))
        log_line(LOG_WARN,
                 "%s: this machine has no record of its calibration text, so that text cannot be left out; "
                 "name it with --calibration",
                 m->file->path);
    text_record_warn_if_embedded(m->file);
    size_t leaked = 0;
    for (size_t i = 0; i < t->plan.count; i++)
        leaked += points->leaked[i];
    json_t *leakage = json_pack("{ss sI}", "calibration", known->path_count ? "given" : words[knowledge],
                                "leaked_tokens", (json_int_t)leaked);
    if (!leakage)
        fail_memory(err);
    return leakage;
}
