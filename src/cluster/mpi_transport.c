#include "cluster/mpi_transport.h"

#include <stdlib.h>

void parcels_append(parcel **list, parcel *more) {
    while (*list)
        list = &(*list)->next;
    *list = more;
}

bool parcels_add(parcel **list, envelope label, buffer *bytes, error *err) {
    parcel *fresh = bytes->failed ? NULL : malloc(sizeof *fresh);
    if (!fresh) {
        buffer_free(bytes);
        return fail_memory(err);
    }
    *fresh = (parcel){.label = label, .bytes = *bytes};
    *bytes = (buffer){0};
    parcels_append(list, fresh);
    return true;
}

static parcel *unlink_parcel(parcel **link) {
    parcel *taken = *link;
    *link = taken->next;
    taken->next = NULL;
    return taken;
}

void parcels_drop(parcel **link) {
    parcel *old = unlink_parcel(link);
    buffer_free(&old->bytes);
    free(old);
}

/* One that cannot be sent does not keep the others back: they may tell of the failure. */
static bool begin_sends(mpi_transport *self, parcel *list, error *err) {
    bool ok = true;
    while (list) {
        list->outgoing = true;
        if (self->mpi->send(list->label, list->bytes.data, &list->moving, err)) {
            parcels_append(&self->under_way, unlink_parcel(&list));
        } else {
            parcels_drop(&list);
            ok = false;
        }
    }
    return ok;
}

static bool begin_receives(mpi_transport *self, error *err) {
    for (envelope label; self->mpi->probe(&label, err);) {
        if (label.peer < 0)
            return true;
        parcel *fresh = NULL;
        buffer bytes = {0};
        buffer_extend(&bytes, label.size);
        if (!parcels_add(&fresh, label, &bytes, err))
            break;
        if (!self->mpi->receive(label, fresh->bytes.data, &fresh->moving, err)) {
            parcels_drop(&fresh);
            break;
        }
        parcels_append(&self->under_way, fresh);
    }
    return false;
}

static bool waits_its_turn(const mpi_transport *self, const parcel *incoming) {
    for (const parcel *earlier = self->under_way; earlier != incoming; earlier = earlier->next)
        if (!earlier->outgoing && earlier->label.peer == incoming->label.peer)
            return incoming->label.tag != TAG_PULSE;
    return false;
}

bool mpi_transport_progress(mpi_transport *self, parcel *outgoing, parcel **arrived, error *err) {
    if (!begin_sends(self, outgoing, err) || !begin_receives(self, err))
        return false;
    for (parcel **link = &self->under_way, *p; (p = *link);) {
        if (!p->done && !self->mpi->test(&p->moving, &p->done, err))
            return false;
        if (p->done && p->outgoing)
            parcels_drop(link);
        else if (p->done && !waits_its_turn(self, p))
            parcels_append(arrived, unlink_parcel(link));
        else
            link = &p->next;
    }
    return true;
}

bool mpi_transport_is_busy(const mpi_transport *self) {
    for (const parcel *p = self->under_way; p; p = p->next)
        if (p->label.tag != TAG_PULSE)
            return true;
    return false;
}
