#include "base/account.h"

#include "base/system.h"
#include "base/util.h"

#define POLL_SECONDS 0.1

enum {
    HEADROOM_FACTOR = 16,
    HEADROOM_SHARE = 8,
    WORTH_TRIMMING = 2 << 20,
};

static _Thread_local account *current;

void memory_budget_init(memory_budget *self, uint64_t limit, double wait_seconds) {
    *self = (memory_budget){.limit = limit,
                            .wait_seconds = wait_seconds,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .refunded = PTHREAD_COND_INITIALIZER};
}

void memory_budget_destroy(memory_budget *self) {
    pthread_cond_destroy(&self->refunded);
    pthread_mutex_destroy(&self->lock);
}

uint64_t memory_budget_held(memory_budget *self) {
    pthread_mutex_lock(&self->lock);
    uint64_t held = self->held;
    pthread_mutex_unlock(&self->lock);
    return held;
}

static uint64_t held_for(uint64_t used) {
    return used ? (used - 1) / ACCOUNT_UNIT * ACCOUNT_UNIT : 0;
}

/* The more an account holds, the more it must leave free, so large requests can't shut out smaller ones. */
static bool fits(const memory_budget *budget, uint64_t wanted, uint64_t held_by_others) {
    uint64_t headroom = MIN(wanted, budget->limit / HEADROOM_SHARE / HEADROOM_FACTOR) * HEADROOM_FACTOR;
    uint64_t room = budget->limit - headroom;
    return wanted <= room && held_by_others <= room - wanted;
}

/* With the lock held. An account waits only if it would fit once all but the other waiters have finished.
 * So the latest waiter can always go on, and accounts never wait for each other in a circle. */
static account_status wait_for_room(account *self, uint64_t wanted) {
    memory_budget *budget = self->budget;
    if (!fits(budget, wanted, 0))
        return ACCOUNT_TOO_LARGE;
    if (!fits(budget, wanted, budget->held_by_waiters))
        return ACCOUNT_BUSY;
    account_status status = ACCOUNT_OPEN;
    double deadline = system_seconds() + budget->wait_seconds;
    budget->held_by_waiters += self->held;
    while (status == ACCOUNT_OPEN && !fits(budget, wanted, budget->held - self->held)) {
        struct timespec until = system_deadline(POLL_SECONDS);
        pthread_cond_timedwait(&budget->refunded, &budget->lock, &until);
        pthread_mutex_unlock(&budget->lock); /* the callback may settle other accounts */
        if (self->cancel.is_cancelled(self->cancel.context))
            status = ACCOUNT_CANCELLED;
        else if (system_seconds() > deadline)
            status = ACCOUNT_BUSY;
        pthread_mutex_lock(&budget->lock);
    }
    budget->held_by_waiters -= self->held;
    return status;
}

static bool check_status(const account *self, error *err) {
    if (self->status == ACCOUNT_CANCELLED)
        return fail_as(err, ERROR_CANCELLED, "cancelled");
    return self->status == ACCOUNT_OPEN || fail_as(err, ERROR_BUSY, "there is no memory for the request");
}

bool account_charge_to(account *self, uint64_t bytes, error *err) {
    uint64_t used = self->used + MIN(bytes, UINT64_MAX - self->used), wanted = held_for(used);
    if (self->status == ACCOUNT_OPEN && wanted > self->held) {
        pthread_mutex_lock(&self->budget->lock);
        self->status = wait_for_room(self, wanted);
        if (self->status == ACCOUNT_OPEN) {
            self->budget->held += wanted - self->held;
            self->held = wanted;
        }
        pthread_mutex_unlock(&self->budget->lock);
    }
    if (self->status == ACCOUNT_OPEN)
        self->used = used;
    return check_status(self, err);
}

void account_settle(account *self, uint64_t used) {
    uint64_t held = held_for(used);
    self->used = used;
    if (held == self->held)
        return;
    /* Otherwise each thread's heap would stay at its peak, and the peaks would add up. */
    if (self->held >= held + WORTH_TRIMMING)
        system_trim_heap();
    pthread_mutex_lock(&self->budget->lock);
    self->budget->held = self->budget->held - self->held + held;
    pthread_cond_broadcast(&self->budget->refunded);
    pthread_mutex_unlock(&self->budget->lock);
    self->held = held;
}

account *account_switch(account *next) {
    account *before = current;
    current = next;
    return before;
}

bool account_charge(uint64_t bytes, error *err) {
    return !current || account_charge_to(current, bytes, err);
}

uint64_t account_mark(void) {
    return current ? current->used : 0;
}

void account_refund_to(uint64_t mark) {
    if (current && mark < current->used)
        account_settle(current, mark);
}

bool account_continue(error *err) {
    if (!current)
        return true;
    if (current->status == ACCOUNT_OPEN && current->cancel.is_cancelled(current->cancel.context))
        current->status = ACCOUNT_CANCELLED;
    return check_status(current, err);
}
