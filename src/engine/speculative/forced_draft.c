#include "engine/speculative/forced_draft.h"

#include "base/util.h"

static const float priors[] = {0.5f, 0.85f};

static void score_last_guess(forced_draft *self, const int32_t *tokens, int size) {
    bool hit = true;
    for (int i = 0; hit && i < MIN(self->count, size - self->start); i++) {
        hit = self->guessed[i] == tokens[self->start + i];
        acceptance_rate_add(&self->rates[i + 1 < self->count], hit);
    }
}

int forced_draft_propose(forced_draft *self, grammar_sampler *grammar, const int32_t *tokens, int size,
                         int most, int32_t *draft, float *chances) {
    if (size > self->start) {
        score_last_guess(self, tokens, size);
        self->start = size;
        self->count = grammar_sampler_forced_tokens(grammar, self->guessed, (int)COUNT_OF(self->guessed));
    }
    int count = MIN(self->count, most);
    for (int i = 0; i < count; i++) {
        bool is_inner = i + 1 < self->count;
        draft[i] = self->guessed[i];
        chances[i] = acceptance_rate_estimate(&self->rates[is_inner], priors[is_inner]);
    }
    return count;
}
