/* mtp MODEL.gguf OUT TOKEN...: writes, as raw f32, the MTP head's logits for each token after the
 * first. */
#include <stdio.h>
#include <stdlib.h>

#include "model/model.h"

enum {
    FIRST_TOKEN = 3,
    MOST_TOKENS = 256,
};

static bool predict(backend *whole, backend *mtp, char **words, int rows, batch_result *result, error *err) {
    int32_t tokens[MOST_TOKENS + 1], numbers[MOST_TOKENS + 1];
    for (int i = 0; i <= rows; i++) {
        tokens[i] = (int32_t)strtol(words[i], NULL, 10);
        numbers[i] = i;
    }
    segment part = {.rows = rows, .pages = numbers};
    batch work = {.segments = &part,
                  .segment_count = 1,
                  .rows = rows,
                  .tokens = tokens,
                  .outputs = numbers,
                  .wants_hidden = true};
    if (!whole->calls->run(whole, &work, result, err))
        return false;
    work.residual = result->hidden;
    work.tokens++;
    work.output_count = rows;
    return mtp->calls->run(mtp, &work, result, err);
}

int main(int argc, char **argv) {
    int rows = argc - FIRST_TOKEN - 1;
    if (rows < 1 || rows > MOST_TOKENS)
        return 2;
    backend_options options = {.device = DEVICE_CPU,
                               .threads = 1,
                               .max_rows = rows,
                               .max_outputs = rows,
                               .cache = CACHE_F32,
                               .cache_tokens = rows};
    error err = {.message = "cannot write the output"};
    FILE *out = fopen(argv[2], "wb");
    model *m = out ? model_open(argv[1], &err) : NULL;
    backend *whole = m ? model_start_keeping_hidden(m, &options, &err) : NULL;
    backend *mtp = whole ? model_start_mtp(m, &options, &err) : NULL;
    batch_result result;
    bool ok = mtp && predict(whole, mtp, argv + FIRST_TOKEN, rows, &result, &err) &&
              fwrite(result.logits, sizeof(float) * m->shape.vocabulary, rows, out) == (size_t)rows;
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    backend_destroy(mtp);
    backend_destroy(whole);
    model_close(m);
    return out && fclose(out) == 0 && ok ? 0 : 1;
}
