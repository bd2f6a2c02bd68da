/* Kernels that are one expression for each value of each row. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr int VALUE_THREADS = 256;

template <class Change> __global__ void change_values(int width, Change change) {
    await_earlier_kernels();
    int k = blockIdx.y * VALUE_THREADS + threadIdx.x;
    if (k < width)
        change((size_t)blockIdx.x, k);
}

/* Calls change(row, k) on the device, for each value. */
template <class Change> void each_value(const gpu *on, int rows, int width, Change change) {
    launch<change_values<Change>>(on, dim3(rows, CEIL_DIV(width, VALUE_THREADS)), VALUE_THREADS, 0, width,
                                  change);
}
