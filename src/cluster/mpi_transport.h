/* Carries messages over MPI, for one thread. */
#pragma once

#include "base/buffer.h"
#include "cluster/mpi_module.h"

enum {
    TAG_PULSE = 100, /* only these may overtake other messages from their sender */
};

typedef struct parcel {
    envelope label;
    buffer bytes;
    struct parcel *next;
    transfer moving;
    bool outgoing, done;
} parcel;

/* Takes the bytes over, even on failure, and puts the parcel at the end of the list. */
bool parcels_add(parcel **list, envelope label, buffer *bytes, error *err);
void parcels_append(parcel **list, parcel *more);
/* Frees the one that `link` points to, and closes the gap. */
void parcels_drop(parcel **link);

typedef struct mpi_transport {
    const mpi_module *mpi;
    parcel *under_way; /* in the order in which they began */
} mpi_transport;

/* Begins to send a list of parcels, which it takes over, moves all transfers on, and appends the messages
 * that have come in whole. MPI may hold it up for long once a rank has died. */
bool mpi_transport_progress(mpi_transport *self, parcel *outgoing, parcel **arrived, error *err);
/* Whether anything but pulses is under way. */
bool mpi_transport_is_busy(const mpi_transport *self);
