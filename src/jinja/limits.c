/* The memory, limits and errors of one rendering. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

#include "base/account.h"

void interpreter_free(interpreter *interp) {
    while (interp->blocks) {
        block *next = interp->blocks->next;
        free(interp->blocks);
        interp->blocks = next;
    }
    free(interp->held.items);
    buffer_free(&interp->scratch);
}

void interpreter_fail(interpreter *interp, const char *format, ...) {
    char message[800];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (interp->line)
        error_set(interp->err, ERROR_USAGE, "line %d: %s", interp->line, message);
    else
        error_set(interp->err, ERROR_USAGE, "%s", message);
    longjmp(interp->escape, 1);
}

void interpreter_fail_memory(interpreter *interp) {
    (void)fail_memory(interp->err);
    longjmp(interp->escape, 1);
}

void interpreter_spend(interpreter *interp, size_t steps) {
    if (steps > interp->step_limit - interp->steps)
        interpreter_fail(interp,
                         "rendering takes more than %zu steps; shorten the conversation or fix the template",
                         interp->step_limit);
    interp->steps += steps;
}

void interpreter_enter(interpreter *interp) {
    interpreter_spend(interp, 1);
    if (++interp->depth > TEMPLATE_DEPTH_LIMIT)
        interpreter_fail(interp, "calls or values nest more than %d deep; look for endless recursion",
                         TEMPLATE_DEPTH_LIMIT);
}

void interpreter_leave(interpreter *interp) {
    interp->depth--;
}

static size_t block_bytes(size_t capacity, bool is_text) {
    return sizeof(block) + capacity * (is_text ? 2 : sizeof(value));
}

static void hold(interpreter *interp, block *b) {
    if (!array_push(&interp->held, b))
        interpreter_fail_memory(interp);
    b->references++;
}

block *interpreter_allocate(interpreter *interp, size_t capacity, bool is_text) {
    size_t bytes = block_bytes(capacity, is_text);
    if (capacity > TEMPLATE_MEMORY_LIMIT ||
        interp->memory + interp->held.count * sizeof(block *) + bytes > TEMPLATE_MEMORY_LIMIT)
        interpreter_fail(
            interp,
            "rendering takes more than %d MiB of memory; shorten the conversation or fix the template",
            TEMPLATE_MEMORY_LIMIT >> 20);
    interpreter_spend(interp, 1);
    if (interp->memory + bytes > interp->charged) {
        if (!account_charge(interp->memory + bytes - interp->charged, interp->err))
            longjmp(interp->escape, 1);
        interp->charged = interp->memory + bytes;
    }
    block *b = malloc(bytes);
    if (!b)
        interpreter_fail_memory(interp);
    *b = (block){.next = interp->blocks, .capacity = capacity, .is_text = is_text};
    if (b->next)
        b->next->previous = b;
    interp->blocks = b;
    interp->memory += bytes;
    hold(interp, b);
    return b;
}

/* Drops a reference, and moves the block to the `dead` list if that was the last. */
static void drop(interpreter *interp, block *b, block **dead) {
    if (!b || --b->references)
        return;
    *(b->previous ? &b->previous->next : &interp->blocks) = b->next;
    if (b->next)
        b->next->previous = b->previous;
    b->next = *dead;
    *dead = b;
}

/* Without recursion, since a loop can nest lists a million deep. */
static void release(interpreter *interp, block *first) {
    block *dead = NULL;
    drop(interp, first, &dead);
    while (dead) {
        block *b = dead;
        dead = b->next;
        for (size_t i = 0; !b->is_text && i < b->used; i++)
            drop(interp, b->slots[i].owner, &dead);
        interp->memory -= block_bytes(b->capacity, b->is_text);
        free(b);
    }
}

void interpreter_release(interpreter *interp, size_t mark) {
    while (interp->held.count > mark)
        release(interp, interp->held.items[--interp->held.count]);
}

value value_hold(interpreter *interp, value v) {
    if (v.owner)
        hold(interp, v.owner);
    return v;
}

void value_store(interpreter *interp, value *slot, value v) {
    block *old = slot->owner;
    if (v.owner)
        v.owner->references++;
    *slot = v;
    release(interp, old);
}

value value_with_slots(interpreter *interp, value_kind kind, size_t count) {
    block *b = interpreter_allocate(interp, count, false);
    memset(b->slots, 0, count * sizeof(value));
    b->used = count;
    return (value){.kind = kind, .owner = b, .count = count, .items = b->slots};
}
