#include "chat/options.h"

#include <limits.h>
#include <string.h>

static const struct {
    const char *word;
    int tokens;
} efforts[EFFORT_COUNT] = {{"none", 0},       {"minimal", 128},   {"low", 1024},   {"medium", 8192},
                           {"high", INT_MAX}, {"xhigh", INT_MAX}, {"max", INT_MAX}};

const char *effort_word(int rank) {
    return efforts[rank].word;
}

int effort_rank(const char *word) {
    int rank = EFFORT_COUNT - 1;
    while (rank >= 0 && strcmp(word, efforts[rank].word) != 0)
        rank--;
    return rank;
}

int reply_effort_tokens(const char *effort) {
    int rank = effort_rank(effort);
    return rank < 0 ? -1 : efforts[rank].tokens;
}
