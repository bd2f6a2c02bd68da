/* quantize_speed LIBGGML_BASE
 * Prints each encoder's nanoseconds a value on one thread, beside those of llama.cpp's library. */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <time.h>

#include "base/cpu.h"
#include "base/util.h"
#include "quant/quant.h"

enum {
    ROWS = 32,
    COLUMNS = 2048,
    COUNT = ROWS * COLUMNS,
    TRIES = 5
};

typedef size_t peer_encoder(int type, const float *values, void *blocks, int64_t start, int64_t rows,
                            int64_t columns, const float *importance);

static float values[COUNT], importance[COLUMNS], blocks[COUNT];

static double thread_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

/* Times ours if `peer` is NULL. */
static double best_time(peer_encoder *peer, tensor_type type, const float *weights) {
    double best = INFINITY;
    for (int i = 0; i < TRIES; i++) {
        double start = thread_nanoseconds();
        if (peer)
            peer(type, values, blocks, 0, ROWS, COLUMNS, weights);
        else
            quant_encode(type, values, blocks, ROWS, COLUMNS, weights);
        best = fmin(best, thread_nanoseconds() - start);
    }
    return best / COUNT;
}

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    peer_encoder *peer = library ? (peer_encoder *)dlsym(library, "ggml_quantize_chunk") : NULL;
    if (!peer) {
        fprintf(stderr, "give the path of llama.cpp's libggml-base\n");
        return 2;
    }
    uint64_t seed = 1;
    for (int i = 0; i < 6 * COUNT; i++) /* a sum of six is close to normal */
        values[i / 6] += (random_unit(&seed) - 0.5f) * 0.03f;
    for (int i = 0; i < COLUMNS; i++)
        importance[i] = 0.1f + random_unit(&seed);

    printf("%-10s%26s%26s\n", isa_name(isa_active()), "plain: ours, peer, ratio", "with importance");
    for (int type = TYPE_F16; type < TYPE_LIMIT; type++) {
        if (!quant_can_encode(type) || (type == TYPE_Q2_0 && !dlsym(library, "quantize_q2_0")))
            continue;
        printf("%-10s", type_name(type));
        for (int weighted = 0; weighted < 2; weighted++) {
            if (!weighted && quant_needs_importance(type)) {
                printf("%26s", "");
                continue;
            }
            const float *weights = weighted ? importance : NULL;
            double ours = best_time(NULL, type, weights), theirs = best_time(peer, type, weights);
            printf("%10.2f%8.1f%7.1fx", ours, theirs, theirs / ours);
        }
        printf("\n");
    }
    return 0;
}
