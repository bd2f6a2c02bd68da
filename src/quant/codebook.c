#include "quant/codebook.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>

#include "base/util.h"
#include "quant/grids.h"

enum {
    MOST_POINTS = 2048,
    LONGEST_LIST = 292,   /* a multiple of the four members that are read at once */
    MOST_PATTERNS = 6561, /* 3^8 */
};

typedef struct stored_codebook {
    codebook book;
    size_t candidate_count; /* in all its lists: a constant of the format */
    bool built;
} stored_codebook;

/* The lists have static storage, so encoding cannot run out of memory. Only a used codebook's pages are
 * touched. */
#define CODEBOOK(grid, cell, levels, shells, count)                                                          \
    static uint32_t grid##_starts[MOST_PATTERNS], grid##_candidates[(count) + LONGEST_LIST];                 \
    static stored_codebook grid##_book = {                                                                   \
        {grid, COUNT_OF(grid), cell, levels, shells, grid##_starts, grid##_candidates}, count, false}

CODEBOOK(iq1_grid, 8, 3, 3, 329769);
CODEBOOK(iq2_xxs_grid, 8, 3, 2, 113413);
CODEBOOK(iq2_xs_grid, 8, 3, 2, 182233);
CODEBOOK(iq2_s_grid, 8, 3, 1, 45740);
CODEBOOK(iq3_xxs_grid, 4, 8, 2, 19241);
CODEBOOK(iq3_s_grid, 4, 8, 3, 25245);

/* A byte for each point of a codebook. */
typedef uint8_t point_bytes[MOST_POINTS];

/* Sets the squared distance from a pattern to every point. `levels[i]` holds each point's level number i. */
static void measure_distances(const codebook *book, point_bytes *restrict levels, int pattern,
                              uint8_t *restrict distances) {
    memset(distances, 0, MOST_POINTS);
    for (int i = 0; i < book->cell; i++, pattern /= book->levels) {
        int level = pattern % book->levels;
        for (int p = 0; p < MOST_POINTS; p++)
            distances[p] += (uint8_t)((levels[i][p] - level) * (levels[i][p] - level));
    }
}

/* Writes one list, and returns its end. A pattern that is a point lists only itself. */
static uint32_t *list_nearest(const codebook *book, const uint8_t *distances, uint32_t *out) {
    for (int distance = 0, shells = 0; shells < book->shells; distance++) {
        const uint32_t *shell = out;
        const uint8_t *end = distances + book->size;
        for (const uint8_t *at = distances; (at = memchr(at, distance, (size_t)(end - at))); at++)
            *out++ = book->points[at - distances] | (uint32_t)(at - distances) << CANDIDATE_INDEX_SHIFT |
                     (distance ? CANDIDATE_INEXACT : 0) | CANDIDATE_NOT_LAST;
        if (out > shell)
            shells = distance ? shells + 1 : book->shells;
    }
    out[-1] ^= CANDIDATE_NOT_LAST;
    return out;
}

static void build_lists(stored_codebook *stored) {
    const codebook *book = &stored->book;
    point_bytes levels[8] = {0}, distances;
    int bits = 16 / book->cell, patterns = 1;
    for (int i = 0; i < book->cell; i++) {
        patterns *= book->levels;
        for (int p = 0; p < book->size; p++)
            levels[i][p] = book->points[p] >> bits * i & ((1 << bits) - 1);
    }
    uint32_t *next = book->candidates;
    for (int pattern = 0; pattern < patterns; pattern++) {
        book->starts[pattern] = (uint32_t)(next - book->candidates);
        measure_distances(book, levels, pattern, distances);
        next = list_nearest(book, distances, next);
    }
    assert(next == book->candidates + stored->candidate_count);
    stored->built = true;
}

const codebook *codebook_of(tensor_type type) {
    static stored_codebook *const books[TYPE_LIMIT] = {
        [TYPE_IQ1_S] = &iq1_grid_book,       [TYPE_IQ1_M] = &iq1_grid_book,
        [TYPE_IQ2_XXS] = &iq2_xxs_grid_book, [TYPE_IQ2_XS] = &iq2_xs_grid_book,
        [TYPE_IQ2_S] = &iq2_s_grid_book,     [TYPE_IQ3_XXS] = &iq3_xxs_grid_book,
        [TYPE_IQ3_S] = &iq3_s_grid_book,
    };
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!books[type]->built)
        build_lists(books[type]);
    pthread_mutex_unlock(&lock);
    return &books[type]->book;
}
