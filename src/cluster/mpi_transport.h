/* Carries messages over MPI, for one thread. */
#pragma once

#include "base/buffer.h"
#include "cluster/mpi_module.h"

enum {
    TAG_HEARTBEAT = 100, /* only these may overtake other messages from their sender */
};

typedef struct packet {
    envelope label;
    buffer bytes;
    struct packet *next;
    transfer moving;
    bool outgoing, done;
} packet;

/* Takes the bytes over, even on failure, and puts the packet at the end of the list. */
bool packets_add(packet **list, envelope label, buffer *bytes, error *err);
void packets_append(packet **list, packet *more);
/* Frees the one that `link` points to, and closes the gap. */
void packets_drop(packet **link);

typedef struct mpi_transport {
    const mpi_module *mpi;
    packet *under_way; /* in the order in which they began */
} mpi_transport;

/* Begins to send a list of packets, which it takes over, moves all transfers on, and appends the messages
 * that have come in whole. MPI may hold it up for long once a rank has died. */
bool mpi_transport_progress(mpi_transport *self, packet *outgoing, packet **arrived, error *err);
/* Whether anything but heartbeats is under way. */
bool mpi_transport_is_busy(const mpi_transport *self);
