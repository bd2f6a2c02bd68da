#include "backend/gpu/readers.h"

static bool reads_values(const op *o, slot which) {
    return (o->in == which && !reads_operand(o) && o->kind != OP_EMBED) || (o->out == which && o->add);
}

readers readers_of(const program *prog, const op *o) {
    readers found = {.of_values = o->out == SLOT_RESIDUAL || o->out == SLOT_SIDE || o->add};
    for (const op *later = o + 1; later < prog->ops + prog->op_count; later++) {
        found.of_operand = found.of_operand || (reads_operand(later) && later->in == o->out);
        found.of_values = found.of_values || reads_values(later, o->out);
        if (later->out == o->out)
            return found;
    }
    found.of_values = found.of_values || o->kind == OP_NORM; /* a batch may want the hidden states */
    return found;
}

bool kv_is_shared_later(const program *prog, const op *o) {
    for (const op *later = o + 1; later < prog->ops + prog->op_count; later++)
        if (later->kind == OP_ATTENTION && later - later->attention.shared_kv == o - o->attention.shared_kv)
            return true;
    return false;
}
