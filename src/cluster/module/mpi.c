#include <limits.h>
#include <mpi.h>

#include "cluster/mpi_module.h"

_Static_assert(sizeof(MPI_Request) <= sizeof(transfer), "a transfer holds a request");

static bool check(int status, error *err) {
    if (status == MPI_SUCCESS)
        return true;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(status, text, &length);
    return fail(err, "MPI failed: %s", text);
}

static bool start(int *rank, int *size, error *err) {
    int level;
    if (!check(MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &level), err))
        return false;
    if (level < MPI_THREAD_SERIALIZED)
        return fail(err, "this MPI library lacks MPI_THREAD_SERIALIZED; use one built for threads");
    return check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), err) &&
           check(MPI_Comm_rank(MPI_COMM_WORLD, rank), err) && check(MPI_Comm_size(MPI_COMM_WORLD, size), err);
}

static bool probe(envelope *out, error *err) {
    MPI_Status status;
    int found = 0, size;
    /* Open MPI reads the network only after it has looked, so the first look can miss what has arrived. */
    for (int look = 0; look < 2 && !found; look++)
        if (!check(MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, &status), err))
            return false;
    out->peer = -1;
    if (!found)
        return true;
    if (!check(MPI_Get_count(&status, MPI_BYTE, &size), err))
        return false;
    *out = (envelope){status.MPI_SOURCE, status.MPI_TAG, (size_t)size};
    return true;
}

static bool begin_send(envelope label, const void *data, transfer *out, error *err) {
    if (label.size > INT_MAX)
        return fail(err, "a message of %zu bytes is too large for MPI; lower --batch-size", label.size);
    return check(
        MPI_Isend(data, (int)label.size, MPI_BYTE, label.peer, label.tag, MPI_COMM_WORLD, (MPI_Request *)out),
        err);
}

static bool begin_receive(envelope label, void *data, transfer *out, error *err) {
    return check(
        MPI_Irecv(data, (int)label.size, MPI_BYTE, label.peer, label.tag, MPI_COMM_WORLD, (MPI_Request *)out),
        err);
}

static bool test(transfer *begun, bool *done, error *err) {
    int flag = 0;
    bool ok = check(MPI_Test((MPI_Request *)begun, &flag, MPI_STATUS_IGNORE), err);
    *done = flag;
    return ok;
}

static void finish(void) {
    MPI_Finalize();
}

static void abort_job(void) {
    MPI_Abort(MPI_COMM_WORLD, 1);
}

__attribute__((visibility("default"))) const mpi_module ingot_mpi_module = {
    INGOT_VERSION, start, probe, begin_send, begin_receive, test, finish, abort_job,
};
