/* The matrices that a GPU has no room for. The host holds one copy, which the CPU multiplies by and the GPU
 * streams from. */
#pragma once

#include "backend/backend.h"
#include "backend/offload/band_code.h"

enum {
    HOST_PANEL_ROWS = 2 * BAND_ROWS,
};

/* One matrix, or one expert's. If it has a code, `data` is the first band of each panel of HOST_PANEL_ROWS
 * rows, and then the second band of each. Else it is the rows as the file holds them. */
typedef struct host_matrix {
    const uint8_t *data;
    const band_code *code;
    tensor_type type;
    size_t row_bytes;
} host_matrix;

typedef struct host_route {
    int32_t expert;
    float weight;
} host_route;

typedef struct host_job {
    int op; /* its index in the GPU's program */
    int rows;
    const float *in;
    float *out; /* the op's result, which is never added to anything */
    /* For experts: */
    const host_route *routes; /* rows x used */
    const int32_t *places;    /* one an expert; only those with a negative place are run */
    /* For other ops: NULL, or each row's adapter among the program's, or -1. */
    const int32_t *adapters;
} host_job;

/* Bytes of weights a second. */
typedef struct offload_rates {
    double read;     /* the CPU, with one row */
    double multiply; /* the CPU with many rows, counted once for each row */
    double bus;      /* from host memory to the GPU */
} offload_rates;

typedef struct host_weights host_weights;

/* One thread at a time may multiply. */
struct host_weights {
    void (*multiply)(host_weights *self, const host_job *job);
    /* Parts are a matmul's in order, or else the gate if there is one, up and down. */
    host_matrix (*matrix)(const host_weights *self, int op, int part, int expert);
    void (*destroy)(host_weights *self);
    void *memory; /* that holds every packed matrix, for a driver to pin */
    size_t memory_bytes, weight_bytes;
    int max_rows;        /* of a job */
    offload_rates rates; /* the GPU's backend measures the bus, unless that is set */
    int threads;
};
