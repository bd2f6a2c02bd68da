#include "server/body_budget.h"

#include "base/system.h"
#include "base/util.h"

enum {
    SMALL_BODY = 64 << 10,
    DENSEST_VALUE = 3, /* the bytes of "{},", which cost the most memory for their number */
};

/* An upper bound: marks inside strings count too. */
static uint64_t count_values(const buffer *body) {
    uint64_t count = 0;
    for (size_t i = 0; i < body->size; i++)
        count += body->data[i] == ',' || body->data[i] == '[' || body->data[i] == '{';
    return count;
}

bool body_budget_take(body_budget *self, const buffer *body, body_budget_share *share) {
    if (body->size <= SMALL_BODY)
        return true;
    uint64_t taken = self->taken;
    do {
        if (body->size > self->limit - taken)
            return false;
    } while (!atomic_compare_exchange_weak(&self->taken, &taken, taken + body->size));
    uint64_t lasting = count_values(body) * DENSEST_VALUE;
    *share = (body_budget_share){body->size, MIN(lasting, body->size)};
    return true;
}

void body_budget_return(body_budget *self, body_budget_share *share, uint64_t kept) {
    if (share->held == kept)
        return;
    system_trim_heap(); /* or each thread's heap would stay at its peak, and the peaks would add up */
    self->taken -= share->held - kept;
    share->held = kept;
}
