/* logits MODEL.gguf OUT THREADS CHUNK CACHE TOKEN...: writes every token's logits as raw f32. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "device_named.h"
#include "model/model.h"

enum {
    FIRST_TOKEN = 6,
    MOST_TOKENS = 4096,
};

static bool write_logits(backend *runner, int vocabulary, char **words, int count, FILE *out, error *err) {
    int32_t tokens[MOST_TOKENS], numbers[MOST_TOKENS];
    for (int i = 0; i < count; i++) {
        tokens[i] = (int32_t)strtol(words[i], NULL, 10);
        numbers[i] = i;
    }
    for (int at = 0; at < count; at += runner->max_outputs) {
        int rows = MIN(runner->max_outputs, count - at);
        segment part = {.rows = rows, .position = at, .pages = numbers, .length = count};
        batch work = {.segments = &part,
                      .segment_count = 1,
                      .rows = rows,
                      .tokens = tokens + at,
                      .outputs = numbers,
                      .output_count = rows};
        batch_result result;
        if (!runner->calls->run(runner, &work, &result, err))
            return false;
        if (fwrite(result.logits, sizeof(float) * vocabulary, rows, out) != (size_t)rows)
            return fail_errno(err, "cannot write the logits");
    }
    return true;
}

int main(int argc, char **argv) {
    if (argc <= FIRST_TOKEN || argc - FIRST_TOKEN > MOST_TOKENS)
        return 2;
    const char *device_name = getenv("INGOT_TEST_DEVICE"), *gpu_layers = getenv("INGOT_TEST_GPU_LAYERS");
    backend_options options = {
        .device = device_named(device_name),
        .threads = (int)strtol(argv[3], NULL, 10),
        .max_rows = (int)strtol(argv[4], NULL, 10),
        .max_outputs = (int)strtol(argv[4], NULL, 10),
        .cache = !strcmp(argv[5], "f32")    ? CACHE_F32
                 : !strcmp(argv[5], "q8_0") ? CACHE_Q8_0
                 : !strcmp(argv[5], "q4_0") ? CACHE_Q4_0
                                            : CACHE_F16,
        .gpu_layers = gpu_layers ? (int)strtol(gpu_layers, NULL, 10) : 0,
        .cpu_moe = getenv("INGOT_TEST_CPU_MOE") != NULL,
        .exact = getenv("INGOT_TEST_EXACT") != NULL,
        .gpu_memory = getenv("INGOT_TEST_EXPERT_CACHE") ? UINT64_MAX : 0,
        .cache_tokens = argc - FIRST_TOKEN,
    };
    error err = {.message = "cannot create the output"};
    FILE *out = fopen(argv[2], "wb");
    model *m = out ? model_open(argv[1], &err) : NULL;
    backend *runner = m ? model_start(m, &options, &err) : NULL;
    bool ok = runner &&
              write_logits(runner, m->shape.vocabulary, argv + FIRST_TOKEN, argc - FIRST_TOKEN, out, &err);
    if (!ok)
        fprintf(stderr, "%s\n", err.message);
    backend_destroy(runner);
    model_close(m);
    return out && fclose(out) == 0 && ok ? 0 : 1;
}
