/* The few MPI calls that stages use. They live in a module that is loaded on first use, so the program also
 * runs without MPI. None of them waits for another rank, but for `start` and `finish`. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

#define MPI_MODULE_FILE "libingot-mpi.so"
#define MPI_MODULE_SYMBOL "ingot_mpi_module"

typedef struct envelope {
    int peer, tag;
    size_t size;
} envelope;

/* Room for an MPI_Request: a send or receive that has begun. */
typedef struct transfer {
    uint64_t opaque[2];
} transfer;

/* One thread at a time may call these. */
typedef struct mpi_module {
    char version[32];
    bool (*start)(int *rank, int *size, error *err);
    /* Sets out->peer to -1 if no message is waiting. */
    bool (*probe)(envelope *out, error *err);
    /* The data must stay in place until `test` says that the transfer is done. */
    bool (*send)(envelope label, const void *data, transfer *out, error *err);
    bool (*receive)(envelope label, void *data, transfer *out, error *err);
    bool (*test)(transfer *begun, bool *done, error *err);
    void (*finish)(void);
    /* Ends every rank's process, with status 1. */
    void (*abort)(void);
} mpi_module;

/* Loads the module, without starting MPI. NULL if there is no fitting one. It stays loaded. */
const mpi_module *mpi_module_load(error *err);
