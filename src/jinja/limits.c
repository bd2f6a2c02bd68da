/* The memory, limits and errors of one rendering. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

#include "base/account.h"

void interpreter_free(interpreter *rt) {
    while (rt->blocks) {
        block *next = rt->blocks->next;
        free(rt->blocks);
        rt->blocks = next;
    }
    free(rt->held.items);
    buffer_free(&rt->scratch);
}

void interpreter_fail(interpreter *rt, const char *format, ...) {
    char message[800];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    if (rt->line)
        error_set(rt->err, ERROR_USAGE, "line %d: %s", rt->line, message);
    else
        error_set(rt->err, ERROR_USAGE, "%s", message);
    longjmp(rt->escape, 1);
}

void interpreter_fail_memory(interpreter *rt) {
    (void)fail_memory(rt->err);
    longjmp(rt->escape, 1);
}

void interpreter_spend(interpreter *rt, size_t steps) {
    if (steps > rt->step_limit - rt->steps)
        interpreter_fail(rt,
                         "rendering takes more than %zu steps; shorten the conversation or fix the template",
                         rt->step_limit);
    rt->steps += steps;
}

void interpreter_enter(interpreter *rt) {
    interpreter_spend(rt, 1);
    if (++rt->depth > TEMPLATE_DEPTH_LIMIT)
        interpreter_fail(rt, "calls or values nest more than %d deep; look for endless recursion",
                         TEMPLATE_DEPTH_LIMIT);
}

void interpreter_leave(interpreter *rt) {
    rt->depth--;
}

static size_t block_bytes(size_t capacity, bool is_text) {
    return sizeof(block) + capacity * (is_text ? 2 : sizeof(value));
}

static void hold(interpreter *rt, block *b) {
    if (!array_push(&rt->held, b))
        interpreter_fail_memory(rt);
    b->references++;
}

block *interpreter_allocate(interpreter *rt, size_t capacity, bool is_text) {
    size_t bytes = block_bytes(capacity, is_text);
    if (capacity > TEMPLATE_MEMORY_LIMIT ||
        rt->memory + rt->held.count * sizeof(block *) + bytes > TEMPLATE_MEMORY_LIMIT)
        interpreter_fail(
            rt, "rendering takes more than %d MiB of memory; shorten the conversation or fix the template",
            TEMPLATE_MEMORY_LIMIT >> 20);
    interpreter_spend(rt, 1);
    if (rt->memory + bytes > rt->charged) {
        if (!account_charge(rt->memory + bytes - rt->charged, rt->err))
            longjmp(rt->escape, 1);
        rt->charged = rt->memory + bytes;
    }
    block *b = malloc(bytes);
    if (!b)
        interpreter_fail_memory(rt);
    *b = (block){.next = rt->blocks, .capacity = capacity, .is_text = is_text};
    if (b->next)
        b->next->previous = b;
    rt->blocks = b;
    rt->memory += bytes;
    hold(rt, b);
    return b;
}

/* Drops a reference, and moves the block to the `dead` list if that was the last. */
static void drop(interpreter *rt, block *b, block **dead) {
    if (!b || --b->references)
        return;
    *(b->previous ? &b->previous->next : &rt->blocks) = b->next;
    if (b->next)
        b->next->previous = b->previous;
    b->next = *dead;
    *dead = b;
}

/* Without recursion, since a loop can nest lists a million deep. */
static void release(interpreter *rt, block *first) {
    block *dead = NULL;
    drop(rt, first, &dead);
    while (dead) {
        block *b = dead;
        dead = b->next;
        for (size_t i = 0; !b->is_text && i < b->used; i++)
            drop(rt, b->slots[i].owner, &dead);
        rt->memory -= block_bytes(b->capacity, b->is_text);
        free(b);
    }
}

void interpreter_release(interpreter *rt, size_t mark) {
    while (rt->held.count > mark)
        release(rt, rt->held.items[--rt->held.count]);
}

value value_hold(interpreter *rt, value v) {
    if (v.owner)
        hold(rt, v.owner);
    return v;
}

void value_store(interpreter *rt, value *slot, value v) {
    block *old = slot->owner;
    if (v.owner)
        v.owner->references++;
    *slot = v;
    release(rt, old);
}

value value_with_slots(interpreter *rt, value_kind kind, size_t count) {
    block *b = interpreter_allocate(rt, count, false);
    memset(b->slots, 0, count * sizeof(value));
    b->used = count;
    return (value){.kind = kind, .owner = b, .count = count, .items = b->slots};
}
