/* Charges memory to the request that uses it. A server opens an account for each request and makes it current
 * on that request's thread. Code that allocates in proportion to its input charges the current account first.
 * A thread without an account, as in every other command, is never refused. */
#pragma once

#include <pthread.h>
#include <stdint.h>

#include "base/cancel_token.h"
#include "base/error.h"

enum {
    /* An account holds its budget in multiples of this, and the first is free: a small request never waits.
     */
    ACCOUNT_UNIT = 256 << 10,
};

/* What all accounts may hold together. */
typedef struct memory_budget {
    uint64_t limit;
    double wait_seconds; /* the longest that one charge waits for room */
    pthread_mutex_t lock;
    pthread_cond_t refunded;
    uint64_t held, held_by_waiters;
} memory_budget;

void memory_budget_init(memory_budget *self, uint64_t limit, double wait_seconds);
void memory_budget_destroy(memory_budget *self);
uint64_t memory_budget_held(memory_budget *self);

typedef enum account_status {
    ACCOUNT_OPEN,
    ACCOUNT_TOO_LARGE, /* a charge was more than the whole budget has */
    ACCOUNT_BUSY,      /* the others did not make room in time */
    ACCOUNT_CANCELLED,
} account_status;

/* Set the first two fields and zero the rest. Used by one thread at a time. */
typedef struct account {
    memory_budget *budget;
    cancel_token cancel;
    uint64_t used, held;
    /* The first refusal stands. Check it before trusting a result: code with a fallback may have taken that.
     */
    account_status status;
} account;

/* Waits for room if need be. Fails with ERROR_BUSY, or ERROR_CANCELLED. */
bool account_charge_to(account *self, uint64_t bytes, error *err);
/* Says what is really in use, once it has been allocated or freed. It neither waits nor fails. */
void account_settle(account *self, uint64_t used);

/* Makes an account, or NULL, the current one of this thread. Returns the one before. */
account *account_switch(account *next);

/* The rest act on the current account. */
bool account_charge(uint64_t bytes, error *err);
/* For scratch memory: take a mark, charge, work, free, and refund all that was charged since the mark. */
uint64_t account_mark(void);
void account_refund_to(uint64_t mark);
/* For long work: false, with ERROR_CANCELLED, once nobody wants the result. */
bool account_continue(error *err);
