#include "cluster/mpi_transport.h"

#include <stdlib.h>

void packets_append(packet **list, packet *more) {
    while (*list)
        list = &(*list)->next;
    *list = more;
}

bool packets_add(packet **list, envelope label, buffer *bytes, error *err) {
    packet *fresh = bytes->failed ? NULL : malloc(sizeof *fresh);
    if (!fresh) {
        buffer_free(bytes);
        return fail_memory(err);
    }
    *fresh = (packet){.label = label, .bytes = *bytes};
    *bytes = (buffer){0};
    packets_append(list, fresh);
    return true;
}

static packet *unlink_packet(packet **link) {
    packet *taken = *link;
    *link = taken->next;
    taken->next = NULL;
    return taken;
}

void packets_drop(packet **link) {
    packet *old = unlink_packet(link);
    buffer_free(&old->bytes);
    free(old);
}

/* A message that cannot be sent does not hold back the others, which may report the failure. */
static bool begin_sends(mpi_transport *self, packet *list, error *err) {
    bool ok = true;
    while (list) {
        list->outgoing = true;
        if (self->mpi->send(list->label, list->bytes.data, &list->moving, err)) {
            packets_append(&self->under_way, unlink_packet(&list));
        } else {
            packets_drop(&list);
            ok = false;
        }
    }
    return ok;
}

static bool begin_receives(mpi_transport *self, error *err) {
    for (envelope label; self->mpi->probe(&label, err);) {
        if (label.peer < 0)
            return true;
        packet *fresh = NULL;
        buffer bytes = {0};
        buffer_extend(&bytes, label.size);
        if (!packets_add(&fresh, label, &bytes, err))
            break;
        if (!self->mpi->receive(label, fresh->bytes.data, &fresh->moving, err)) {
            packets_drop(&fresh);
            break;
        }
        packets_append(&self->under_way, fresh);
    }
    return false;
}

static bool waits_its_turn(const mpi_transport *self, const packet *incoming) {
    for (const packet *earlier = self->under_way; earlier != incoming; earlier = earlier->next)
        if (!earlier->outgoing && earlier->label.peer == incoming->label.peer)
            return incoming->label.tag != TAG_HEARTBEAT;
    return false;
}

bool mpi_transport_progress(mpi_transport *self, packet *outgoing, packet **arrived, error *err) {
    if (!begin_sends(self, outgoing, err) || !begin_receives(self, err))
        return false;
    for (packet **link = &self->under_way, *p; (p = *link);) {
        if (!p->done && !self->mpi->test(&p->moving, &p->done, err))
            return false;
        if (p->done && p->outgoing)
            packets_drop(link);
        else if (p->done && !waits_its_turn(self, p))
            packets_append(arrived, unlink_packet(link));
        else
            link = &p->next;
    }
    return true;
}

bool mpi_transport_is_busy(const mpi_transport *self) {
    for (const packet *p = self->under_way; p; p = p->next)
        if (p->label.tag != TAG_HEARTBEAT)
            return true;
    return false;
}
