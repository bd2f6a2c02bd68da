/* The memory, limits and errors of one rendering. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "jinja/value.h"

void runtime_free(runtime *rt) {
    while (rt->blocks) {
        block *next = rt->blocks->next;
        free(rt->blocks);
        rt->blocks = next;
    }
    free(rt->held.items);
    buffer_free(&rt->scratch);
}

void runtime_fail(runtime *rt, const char *format, ...) {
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

void runtime_fail_memory(runtime *rt) {
    (void)fail_memory(rt->err);
    longjmp(rt->escape, 1);
}

void runtime_spend(runtime *rt, size_t steps) {
    if (steps > rt->step_limit - rt->steps)
        runtime_fail(rt, "rendering takes more than %zu steps; shorten the conversation or fix the template",
                     rt->step_limit);
    rt->steps += steps;
}

void runtime_enter(runtime *rt) {
    runtime_spend(rt, 1);
    if (++rt->depth > TEMPLATE_DEPTH_LIMIT)
        runtime_fail(rt, "calls or values nest more than %d deep; look for endless recursion",
                     TEMPLATE_DEPTH_LIMIT);
}

void runtime_leave(runtime *rt) {
    rt->depth--;
}

static size_t block_bytes(size_t capacity, bool is_text) {
    return sizeof(block) + capacity * (is_text ? 2 : sizeof(value));
}

static void hold(runtime *rt, block *b) {
    if (!array_push(&rt->held, b))
        runtime_fail_memory(rt);
    b->references++;
}

block *runtime_allocate(runtime *rt, size_t capacity, bool is_text) {
    size_t bytes = block_bytes(capacity, is_text);
    if (capacity > TEMPLATE_MEMORY_LIMIT ||
        rt->memory + rt->held.count * sizeof(block *) + bytes > TEMPLATE_MEMORY_LIMIT)
        runtime_fail(
            rt, "rendering takes more than %d MiB of memory; shorten the conversation or fix the template",
            TEMPLATE_MEMORY_LIMIT >> 20);
    runtime_spend(rt, 1);
    block *b = malloc(bytes);
    if (!b)
        runtime_fail_memory(rt);
    *b = (block){.next = rt->blocks, .capacity = capacity, .is_text = is_text};
    if (b->next)
        b->next->previous = b;
    rt->blocks = b;
    rt->memory += bytes;
    hold(rt, b);
    return b;
}

/* Drops a reference, and moves the block to the `dead` list if that was the last. */
static void drop(runtime *rt, block *b, block **dead) {
    if (!b || --b->references)
        return;
    *(b->previous ? &b->previous->next : &rt->blocks) = b->next;
    if (b->next)
        b->next->previous = b->previous;
    b->next = *dead;
    *dead = b;
}

/* Without recursion, since a loop can nest lists a million deep. */
static void release(runtime *rt, block *first) {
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

void runtime_release(runtime *rt, size_t mark) {
    while (rt->held.count > mark)
        release(rt, rt->held.items[--rt->held.count]);
}

value value_hold(runtime *rt, value v) {
    if (v.owner)
        hold(rt, v.owner);
    return v;
}

void value_store(runtime *rt, value *slot, value v) {
    block *old = slot->owner;
    if (v.owner)
        v.owner->references++;
    *slot = v;
    release(rt, old);
}

value value_with_slots(runtime *rt, value_kind kind, size_t count) {
    block *b = runtime_allocate(rt, count, false);
    memset(b->slots, 0, count * sizeof(value));
    b->used = count;
    return (value){.kind = kind, .owner = b, .count = count, .items = b->slots};
}
